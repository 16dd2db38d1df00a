"""Write a sharded safetensors checkpoint: streaming, resumable, and absent until it is complete.

with CheckpointWriter(out, sources=[source_folder], job={"bits": 4}, nbytes=estimate, force=False) as writer:
    for name in names:
        if name not in writer:  # an earlier run may have written it
            writer.add({name: tensor, ...})
    copy_side_files(location, writer.side_folder)
    writer.commit(config)
"""

from __future__ import annotations

import errno
import json
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from filelock import FileLock, Timeout

from quant_methods.export.shards import Blocks, Shards
from quant_methods.export.side_files import MODEL_FILES

__all__ = ["MAX_SHARD_SIZE", "Blocks", "CheckpointWriter"]

MAX_SHARD_SIZE = 5 * 10**9
_STAGE_INSIDE = "qx.partial"
_MARK = "qx-job.json"
_SIDE_FILE_ROOM = 32 * 2**20
# What would be mistaken for part of the new checkpoint. config.json goes first, so that no mixture looks complete.
_STALE = (
    *("config.json", "model*.safetensors", "model.safetensors.index.json", "adapter_config.json"),
    *("quant*_config.json", "hf_quant_config.json", *MODEL_FILES),
)


class CheckpointWriter:
    """Work goes to `<out>.partial`, or to `qx.partial` inside `out` if that exists, and moves into place on `commit`.

    `sources` are the folders and files that are read: they are never written to. A later run resumes if they are
    unchanged and `job`, its settings as JSON values, is the same. `nbytes` is about the size of all the tensors.
    `force` replaces a checkpoint in `out`, and leaves other files there alone.
    """

    def __init__(
        self,
        out: str | Path,
        *,
        sources: Iterable[Path],
        job: Mapping[str, Any],
        nbytes: int,
        force: bool = False,
        max_shard_size: int = MAX_SHARD_SIZE,
    ) -> None:
        self.out = Path(out).resolve()
        files = sorted(file for source in sources for file in _source_files(source))
        if any(self.out in (file.parent.resolve(), file.resolve().parent) for file in files):
            raise FileExistsError(f"{out} holds the source, which is never overwritten: name another folder")
        if self.out.is_file():
            raise FileExistsError(f"{out} is a file: name a folder")
        if self.out.is_dir() and not force and any(path.name != _STAGE_INSIDE for path in self.out.iterdir()):
            raise FileExistsError(f"{out} is not empty: pass --force to replace the checkpoint in it")

        self._stage = self.out / _STAGE_INSIDE if self.out.is_dir() else self.out.with_name(f"{self.out.name}.partial")
        self.work_folder = self._stage / "work"  # for what a caller needs to resume; it is not published
        self.side_folder = self._stage / "files"  # what is put here is published
        self._claim_stage()
        try:
            stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
            self._resume_or_clear(json.dumps([job, stamps, nbytes, max_shard_size], sort_keys=True, default=str))
            header_room = max(2**16, min(nbytes, max_shard_size, 10**10) // 2**14 * 8)
            self._shards = Shards(self._stage / "shards", max_shard_size, header_room)
            self._check_space(nbytes - self._shards.nbytes + _SIDE_FILE_ROOM)
        except BaseException:
            self._lock.release()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._lock.release()
        if isinstance(error, ValueError):  # bad input, which another run would meet again
            shutil.rmtree(self._stage, ignore_errors=True)
        elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            advice = f"while writing {self._stage}: make room, and the same command resumes"
            raise OSError(error.errno, f"{error.strerror} {advice}") from error

    def __contains__(self, name: str) -> bool:
        return name in self._shards.entries

    def add(self, tensors: Mapping[str, torch.Tensor | Blocks]) -> None:
        """Append tensors. After a kill, either all of them are there or none is."""
        self._shards.add({name: _as_blocks(tensor) for name, tensor in tensors.items()})

    def write_json(self, name: str, value: Mapping[str, Any]) -> None:
        (self.side_folder / name).write_text(json.dumps(value, indent=2) + "\n")

    def commit(self, config: Mapping[str, Any]) -> None:
        """Publish the tensors, the side files and `config`."""
        (self._stage / "config").write_text(json.dumps(config, indent=2) + "\n")
        # Every write comes before the first rename, so a full disk loses nothing.
        for name, path in {**self._shards.finish(), "config.json": self._stage / "config"}.items():
            path.replace(self.side_folder / name)
        if self._stage.parent == self.out:
            self._replace_in_place()
        else:
            self.side_folder.rename(self.out)
        self._lock.release()
        shutil.rmtree(self._stage)

    def _replace_in_place(self) -> None:
        for path in self.side_folder.glob("*.safetensors"):  # on the disk before the only other copy goes
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        for pattern in _STALE:
            for path in self.out.glob(pattern):
                if not path.is_dir():
                    path.unlink()
        files = [path for path in self.side_folder.rglob("*") if path.is_file()]
        for path in sorted(files, key=lambda path: path.name == "config.json"):
            target = self.out / path.relative_to(self.side_folder)
            target.parent.mkdir(exist_ok=True)
            path.replace(target)

    def _claim_stage(self) -> None:
        mark = self._stage / _MARK
        if self._stage.exists() and not mark.exists() and any(self._stage.iterdir()):
            raise FileExistsError(f"{self._stage} is in the way, and qx did not make it")
        self._stage.mkdir(parents=True, exist_ok=True)
        mark.touch()
        self._lock = FileLock(self._stage / "lock", blocking=False)
        try:
            self._lock.acquire()
        except Timeout:
            raise FileExistsError(f"another run is writing {self.out}") from None

    def _resume_or_clear(self, job: str) -> None:
        folders = [self.side_folder, self.work_folder, self._stage / "shards"]
        resumes = (self._stage / _MARK).read_text() == job
        for folder in folders[:1] if resumes else folders:
            if folder.exists():
                shutil.rmtree(folder)
        for folder in folders:
            folder.mkdir(exist_ok=True)
        if not resumes:
            (self._stage / _MARK).write_text(job)

    def _check_space(self, needed: int) -> None:
        free = shutil.disk_usage(self._stage).free
        if needed > free:
            if not self._shards.entries:
                shutil.rmtree(self._stage)
            problem = f"{self.out} needs {needed / 1e9:,.2f} GB more, and its disk has {free / 1e9:,.2f} GB free"
            raise OSError(errno.ENOSPC, problem)


def _source_files(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source]
    return [path for path in source.iterdir() if path.suffix in (".safetensors", ".gguf", ".json") and path.is_file()]


def _as_blocks(tensor: torch.Tensor | Blocks) -> Blocks:
    if isinstance(tensor, Blocks):
        return tensor
    return Blocks(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), [tensor])
