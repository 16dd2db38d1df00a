"""Where a checkpoint's files are: a local folder, or one commit of a Hub repository."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, TypeVar

from quant_methods.checkpoint.gguf_names import choose_gguf
from quant_methods.checkpoint.remote import File
from quant_methods.errors import CheckpointError

if TYPE_CHECKING:
    from quant_methods.checkpoint.hub import Repository

Item = TypeVar("Item")
Result = TypeVar("Result")

HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "force_download")
SMALL_FILE_BYTES = 2**23  # arrives whole about as soon as its header would in ranges
_DOWNLOADS, _SMALL_REQUESTS = 8, 32  # at a time
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class Location:
    """Hand this on in place of the model's name. All who get it read one commit, and share what has been read."""

    root: str
    subfolder: str = ""
    hub_options: Mapping[str, Any] = field(default_factory=dict, repr=False)  # the revision is the commit
    repository: Repository | None = field(default=None, repr=False)
    largest_download: float = math.inf  # a larger file of weights is read in ranges
    _results: dict[Hashable, Any] = field(default_factory=dict, repr=False, compare=False)

    @property
    def is_local(self) -> bool:
        return self.repository is None

    @property
    def folder(self) -> Path:
        """Where the files lie, once they are fetched."""
        return Path(self.repository.folder if self.repository else self.root, self.subfolder).absolute()

    @property
    def has_remote_weights(self) -> bool:
        """Whether a file that was opened is still on the Hub."""
        return self.repository is not None and self.repository.has_remote_files

    def in_ranges(self, largest_download: float = SMALL_FILE_BYTES) -> Location:
        """The same place, for reading headers without downloading the weights."""
        return self if self.is_local else replace(self, largest_download=largest_download)

    def find(self, name: str) -> Path | None:
        """The local path of a file, downloaded if need be, or None if the checkpoint has no such file."""
        inner = self._inner_name(name)
        if self.repository:
            return self.repository.download(inner)
        path = self.folder / name
        if path.is_symlink() and not path.exists():  # as after copying a snapshot out of the Hub cache
            raise CheckpointError(f"{path} is a link to {path.readlink()}, which does not exist")
        return path if path.is_file() else None

    def require(self, name: str) -> Path:
        path = self.find(name)
        if path is None:
            raise self._missing(name)
        return path

    def find_weights(self, name: str) -> File | None:
        """Like `find`, but under `in_ranges` the file may stay on the Hub."""
        if self.repository and self.largest_download < math.inf:
            return self.repository.remote(self._inner_name(name), self.largest_download)
        return self.find(name)

    def require_weights(self, name: str) -> File:
        file = self.find_weights(name)
        if file is None:
            raise self._missing(name)
        return file

    def list_files(self, or_cached: bool = False) -> list[str]:
        """Names of the checkpoint's files. In an outage, `or_cached` settles for those in the cache."""
        if self.repository is None:
            return sorted(path.name for path in self.folder.glob("*") if not path.is_dir())
        try:
            names = self.repository.list_files()
        except ConnectionError:
            if not or_cached:
                raise
            names = self.repository.list_cached_files()
        prefix = f"{self.subfolder.strip('/')}/" if self.subfolder else ""
        return sorted(name.removeprefix(prefix) for name in names if name.startswith(prefix))

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Calls that fetch files. For the Hub they run in parallel."""
        if self.is_local:
            return [function(item) for item in items]
        from quant_methods.checkpoint.hub import in_parallel

        return in_parallel(function, items, _DOWNLOADS if self.largest_download == math.inf else _SMALL_REQUESTS)

    def once(self, function: Callable[..., Result], *arguments: Hashable) -> Result:
        """The result of a call that parses files, kept for as long as this location is."""
        key = function, *arguments
        if key not in self._results:
            self._results[key] = function(*arguments)
        return self._results[key]

    def _inner_name(self, name: str) -> str:
        if Path(name).anchor or ".." in Path(name).parts:
            raise CheckpointError(f"{self}: the file name {name!r} points outside the checkpoint")
        return str(PurePosixPath(self.subfolder, name))

    def _missing(self, name: str) -> CheckpointError:
        is_offline = self.repository is not None and self.repository.is_offline
        return CheckpointError(f"{self} has no file {name}{' in the local cache' if is_offline else ''}")

    def __str__(self) -> str:
        return str(PurePosixPath(self.root, self.subfolder))


def split_tag(path: str | Path) -> tuple[str, str | None]:
    """`owner/name:Q4_K_M` or `folder:file.gguf` as its two halves. A path that exists has no tag."""
    root, _, tag = str(path).rpartition(":")
    if Path(path).drive == f"{root}:":  # as in C:\models on Windows
        return str(path), None
    is_tagged = root and tag and not Path(path).exists() and (Path(root).is_dir() or _HUB_ID.fullmatch(root))
    return (root, tag) if is_tagged else (str(path), None)


def locate(
    path: str | Path | Location, gguf_file: str | Path | None = None, **options: Any
) -> tuple[Location, str | None]:
    """Resolve `from_pretrained`'s ways to name a checkpoint into a location and the GGUF file in it, if any."""
    named = None if gguf_file is None else str(gguf_file)
    if isinstance(path, Location):
        return path, named
    root, tag = split_tag(path)
    if tag is not None:
        location = _location(root, options)
        tagged = tag if tag.lower().endswith(".gguf") else _tagged_file(location, tag)
        if named not in (None, tagged):
            raise CheckpointError(f"{path} names {tagged}, but gguf_file is {named}")
        return location, tagged
    if named is None and Path(root).is_file():
        named = str(Path(root).absolute())
    if named is not None:
        for file in Path(root, options.get("subfolder") or "", named), Path(named):
            if file.is_file():
                return Location(str(file.absolute().parent)), file.name
        if Path(named).is_absolute():
            raise CheckpointError(f"{named} does not exist")
    return _location(root, options), named


def _location(root: str, options: Mapping[str, Any]) -> Location:
    subfolder = options.get("subfolder") or ""
    if Path(root).is_dir():
        return Location(root, subfolder)
    if not _HUB_ID.fullmatch(root) or _is_mistyped_file(root):
        raise CheckpointError(f"{root} does not exist")
    from quant_methods.checkpoint.hub import Repository

    repository = Repository(root, options)
    # Whoever else is given these options must not fetch the files again.
    kept = {key: options[key] for key in HUB_OPTIONS if key != "force_download" and options.get(key) is not None}
    return Location(root, subfolder, kept | {"revision": repository.commit}, repository)


def _is_mistyped_file(name: str) -> bool:
    """A repository's name may end in .gguf too, but then it has an owner, who is not a local folder."""
    return name.endswith(".gguf") and Path(name).parent.is_dir()


def _tagged_file(location: Location, tag: str) -> str | None:
    if location.is_local:
        files = (*location.folder.glob("*"), *location.folder.glob("*/*"))
        names = [file.relative_to(location.folder).as_posix() for file in files]
    else:
        names = location.list_files(or_cached=True)
    try:
        return choose_gguf(names, str(location), tag)
    except CheckpointError:
        location.list_files()  # if the list was only the cache's, the cause is the outage
        raise
