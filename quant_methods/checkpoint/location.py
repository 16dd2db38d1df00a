"""Where a checkpoint's files are: a local folder or a Hub repository."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from quant_methods.errors import CheckpointError

HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "force_download")


@dataclass(frozen=True)
class Location:
    root: str
    subfolder: str = ""
    hub_options: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @property
    def is_local(self) -> bool:
        return Path(self.root).is_dir()

    def find(self, name: str) -> Path | None:
        """The local path of a file, downloaded if need be, or None if the checkpoint has no such file."""
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise CheckpointError(f"{self}: the file name {name!r} points outside the checkpoint")
        if self.is_local:
            path = Path(self.root, self.subfolder, name).absolute()
            if path.is_symlink() and not path.exists():  # as after copying a snapshot out of the Hub cache
                raise CheckpointError(f"{path} is a link to {path.readlink()}, which does not exist")
            return path if path.is_file() else None
        return self._download(name)

    def require(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            reason = "" if self.is_local else " on the Hub or in the local cache"
            raise CheckpointError(f"{self} has no file {name}{reason}")
        return path

    def list_files(self) -> list[str]:
        """Names of the checkpoint's files. A Hub repository that cannot be listed gives those in the cache."""
        if not self.is_local:
            return self._list_hub_files()
        return sorted(path.name for path in Path(self.root, self.subfolder).glob("*") if not path.is_dir())

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.root, name, subfolder=self.subfolder or None, **self.hub_options))
        except errors.EntryNotFoundError:
            return None
        except (errors.HFValidationError, errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
            raise CheckpointError(
                f"{self.root} is neither a local folder nor a Hub repository within reach: {error}"
            ) from error

    def _list_hub_files(self) -> list[str]:
        from huggingface_hub import list_repo_files, snapshot_download

        options = {key: value for key, value in self.hub_options.items() if key in ("revision", "token")}
        try:
            if self.hub_options.get("local_files_only"):
                raise ConnectionError
            names = list_repo_files(self.root, **options)
        except Exception:  # each huggingface_hub release has its own network errors
            try:
                cache_dir = self.hub_options.get("cache_dir")
                cached = Path(snapshot_download(self.root, cache_dir=cache_dir, local_files_only=True, **options))
            except (OSError, ValueError):
                return []
            names = [path.relative_to(cached).as_posix() for path in cached.rglob("*") if path.is_file()]
        prefix = f"{self.subfolder.strip('/')}/" if self.subfolder else ""
        return sorted(name.removeprefix(prefix) for name in names if name.startswith(prefix))

    def __str__(self) -> str:
        return str(PurePosixPath(self.root, self.subfolder))


def locate(path: str | Path, gguf_file: str | Path | None = None, **options: Any) -> tuple[Location, str | None]:
    """Resolve `from_pretrained`'s ways to name a checkpoint into a location and the GGUF file in it, if any."""
    subfolder = options.get("subfolder") or ""
    if gguf_file is None and Path(path).is_file():
        gguf_file = Path(path).absolute()
    if gguf_file is not None:
        inside = Path(path, subfolder, gguf_file)
        for file in (inside, Path(gguf_file)):
            if file.is_file():
                return Location(str(file.absolute().parent)), file.name
        if Path(gguf_file).is_absolute():
            raise CheckpointError(f"{gguf_file} does not exist")
    if not Path(path).is_dir() and (Path(path).is_absolute() or str(path)[0] == "." or Path(path).suffix == ".gguf"):
        raise CheckpointError(f"{path} does not exist")
    hub_options = {key: options[key] for key in HUB_OPTIONS if options.get(key) is not None}
    return Location(str(path), subfolder, hub_options), None if gguf_file is None else str(gguf_file)
