"""One commit of a Hub repository. Each file is fetched once, whole or in ranges."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

from quant_methods.checkpoint.remote import RemoteFile
from quant_methods.errors import CheckpointError

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

_REFUSALS = (errors.HFValidationError, errors.RepositoryNotFoundError, errors.RevisionNotFoundError)
_OUTAGES = (errors.HTTPError, errors.LocalEntryNotFoundError, errors.RevisionResolutionError)


def in_parallel(function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> list[Result]:
    # Unlike those of concurrent.futures, these threads do not keep a process waiting for its downloads after Ctrl-C.
    with ThreadPool(threads) as pool:
        return list(pool.imap(function, items))


class Repository:
    """A file that the commit lacks is None. One that the Hub fails to serve is a ConnectionError."""

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self.name = name
        self.is_offline = bool(options.get("local_files_only") or constants.HF_HUB_OFFLINE)
        self._token, self._force = options.get("token"), bool(options.get("force_download"))
        self._cache = Path(options.get("cache_dir") or constants.HF_HUB_CACHE).expanduser().resolve()
        self._files: dict[str, Path | None] = {}
        self._remote_files: dict[str, RemoteFile] = {}
        self._names: list[str] | None = None
        with self._asking_for("its latest commit"):
            self.commit = self._resolve(options.get("revision"))
        self.folder = self._cache / repo_folder_name(repo_id=name, repo_type="model") / "snapshots" / self.commit
        with suppress(errors.CachedRepoTreeNotFoundError):  # `hf download` leaves one
            tree = hub.get_cached_repo_tree(name, revision=self.commit, cache_dir=self._cache)
            self._names = [file.path for file in tree]
        self._is_list_cached = self._names is not None

    @property
    def has_remote_files(self) -> bool:
        return not self._remote_files.keys() <= self._files.keys()

    def download(self, name: str) -> Path | None:
        if not self._is_settled(name):
            self._files[name] = self._download(name)
        return self._files[name]

    def remote(self, name: str, larger_than: float) -> RemoteFile | Path | None:
        """A file to read in ranges, unless it is in the cache or small enough to download."""
        if self._is_settled(name):
            return self._files[name]
        if name not in self._remote_files:
            if self._lacks(name):
                return self.download(name)
            url = hub.hf_hub_url(self.name, name, revision=self.commit)
            try:
                with self._asking_for(name):
                    size = hub.get_hf_file_metadata(url, token=self._token, retry_on_errors=True).size
            except ConnectionError as error:
                if isinstance(error.__cause__, errors.RemoteEntryNotFoundError):
                    return None
                raise
            if size is None:
                return self.download(name)
            self._remote_files[name] = RemoteFile(f"{self.name}/{name}", size, partial(self._read_range, name))
        file = self._remote_files[name]
        return file if file.size > larger_than else self.download(name)

    def list_files(self) -> list[str]:
        if self.is_offline:
            return self.list_cached_files()
        if self._names is None:
            try:
                with self._asking_for("the list of its files"):
                    self._names = hub.list_repo_files(self.name, revision=self.commit, token=self._token)
            except ConnectionError as error:
                if not self._runs_without_network(error):
                    raise
                logger.warning("qx: warning: no connection to the Hub, so only cached files of %s are used", self.name)
                self.is_offline = True
                return self.list_cached_files()
        return self._names

    def list_cached_files(self) -> list[str]:
        return [path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file()]

    def _runs_without_network(self, error: ConnectionError) -> bool:
        """A machine that has the weights, and cannot even connect, is offline. A Hub that is slow or fails is not."""
        cannot_connect = type(error.__cause__).__name__ == "ConnectError"  # of whichever httpx huggingface_hub uses
        has_weights = any(name.endswith((".safetensors", ".gguf")) for name in self.list_cached_files())
        return cannot_connect and has_weights and not self._force

    def _resolve(self, revision: str | None) -> str:
        options: dict[str, Any] = {"revision": revision, "cache_dir": self._cache, "token": self._token}
        try:
            return hub.resolve_revision(self.name, local_files_only=self.is_offline, **options).resolved
        except _REFUSALS:
            raise
        except _OUTAGES as error:
            if self.is_offline:
                raise CheckpointError(
                    f"{self.name} is neither a local folder nor in the Hub's local cache, and downloads are turned off"
                ) from error
        # The Hub limits calls to its API long before downloads, and a download notes the commit in the cache too.
        with suppress(errors.RevisionResolutionError):
            return hub.resolve_revision(self.name, local_files_only=True, **options).resolved
        with suppress(errors.RemoteEntryNotFoundError):
            hub.hf_hub_download(self.name, "config.json", **options)
        return hub.resolve_revision(self.name, local_files_only=True, **options).resolved

    def _is_settled(self, name: str) -> bool:
        """Whether the file, or its absence, is known without a request."""
        if name not in self._files and (self.is_offline or not self._force):
            cached = hub.try_to_load_from_cache(self.name, name, self._cache, self.commit)
            if cached is not None or self.is_offline:
                self._files[name] = Path(cached) if isinstance(cached, str) else None
        return name in self._files

    def _download(self, name: str) -> Path | None:
        # Otherwise a file that the list lacks is asked for too, so that the cache knows of that in the next outage.
        if self._lacks(name) and (self._is_list_cached or self.is_offline):
            return None
        options: dict[str, Any] = {"revision": self.commit, "cache_dir": self._cache, "token": self._token}
        try:
            with self._asking_for(name):
                return Path(hub.hf_hub_download(self.name, name, force_download=self._force, **options))
        except ConnectionError as error:
            if isinstance(error.__cause__, errors.RemoteEntryNotFoundError) or self._lacks(name):
                return None
            raise

    def _lacks(self, name: str) -> bool:
        try:
            return name not in self.list_files()
        except ConnectionError:
            return False

    def _read_range(self, name: str, start: int, stop: int) -> bytes:
        url = hub.hf_hub_url(self.name, name, revision=self.commit)
        headers = build_hf_headers(token=self._token) | {"Range": f"bytes={start}-{stop - 1}"}
        headers["Accept-Encoding"] = "identity"
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        data = bytearray()
        with self._asking_for(name), http_stream_backoff("GET", url, headers=headers, timeout=timeout) as response:
            hf_raise_for_status(response)
            position = start if response.status_code == 206 else 0  # a mirror may ignore the range
            for chunk in response.iter_bytes():
                data += chunk[max(start - position, 0) : stop - position]
                position += len(chunk)
                if position > stop:
                    break
        if len(data) != stop - start:
            raise ConnectionError(f"{self.name}: the Hub sent {len(data)} of {stop - start} bytes asked of {name}")
        return bytes(data)

    @contextmanager
    def _asking_for(self, subject: str) -> Iterator[None]:
        try:
            yield
        except _REFUSALS as error:
            raise CheckpointError(
                f"{self.name} is neither a local folder nor a Hub repository within reach: {error}"
            ) from error
        except (*_OUTAGES, ValueError) as error:  # the last is an outage under force_download
            cause = str(error.__cause__ or error).partition("\n")[0].rstrip(".")
            raise ConnectionError(
                f"{self.name}: the Hub did not serve {subject}: {cause}. "
                "Try again, or set HF_HUB_OFFLINE=1 to use only what is in the cache"
            ) from error
