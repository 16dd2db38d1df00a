"""Write a sharded safetensors checkpoint: streaming, resumable, and absent until it is complete.

with CheckpointWriter(out, sources=[source_folder], job={"bits": 4}, nbytes=estimate, force=False) as writer:
    if writer.is_finished:  # an earlier run was stopped while it tidied up
        return writer.result
    for name in names:
        if name not in writer:  # an earlier run may have written it
            writer.add({name: tensor, ...})
    copy_side_files(location, writer.side_folder)
    writer.commit(config)
"""

from __future__ import annotations

import errno
import hashlib
import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import torch

from quant_methods.checkpoint.documents import read_json, write_json
from quant_methods.checkpoint.staging import INSIDE, MAX_SHARD_SIZE, RECEIPT, Stage, refuse_full_disk
from quant_methods.checkpoint.writing.shards import Blocks, Shards

__all__ = ["MAX_SHARD_SIZE", "Blocks", "CheckpointWriter", "check_output"]

_SIDE_FILE_ROOM = 32 * 2**20


class CheckpointWriter:
    """Work goes to `<out>.partial`, or to `qx.partial` inside `out` if that exists, and moves into place on `commit`.

    `sources` are the folders and files that are read: they are never written to. A later run resumes if they are
    unchanged and `job`, its settings as JSON values, is the same. `nbytes` is about the size of all the tensors.
    `force` replaces a checkpoint in `out`, and leaves other files there alone.
    """

    is_finished = False  # the checkpoint is in place
    result: Any = None  # JSON values. Set before `commit`, they come back to a run that finds its job finished.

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
        check_output(out, force)
        stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        described = json.dumps([job, stamps, nbytes, max_shard_size], sort_keys=True, default=str)
        self._job = hashlib.sha256(described.encode()).hexdigest()

        self._stage = Stage(self.out)
        self.work_folder = self._stage.folder / "work"  # for what a caller needs to resume; it is not published
        self.side_folder = self._stage.files  # what is put here is published
        if self._stage.is_sealed:  # an earlier run was killed while it moved its result into place
            self._stage.claim()
            self._stage.release()
        receipt = read_json(self.out / RECEIPT) if (self.out / RECEIPT).is_file() else {}
        if receipt.get("job") == self._job:
            self.is_finished, self.result = True, receipt.get("result")
        elif not force:
            _refuse_unless_empty(out)

        self._stage.claim()
        try:
            header_room = max(2**16, min(nbytes, max_shard_size, 10**10) // 2**14 * 8)
            self._resume_or_clear(max_shard_size, header_room)
            if not self.is_finished:
                self._check_space(nbytes - self._shards.nbytes + _SIDE_FILE_ROOM)
        except BaseException:
            self._stage.release()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            refuse_full_disk(error, f"while writing {self._stage.folder}: make room, and the same command resumes")
            if error is None and self.is_finished:
                self._tidy_up()
            elif isinstance(error, ValueError) and not self._stage.is_sealed:  # another run would meet it again
                self._stage.remove()
        finally:
            self._stage.release()

    def __contains__(self, name: str) -> bool:
        return name in self._shards.entries

    def add(self, tensors: Mapping[str, torch.Tensor | Blocks]) -> None:
        """Append tensors. After a kill, either all of them are there or none is."""
        self._shards.add({name: _as_blocks(tensor) for name, tensor in tensors.items()})

    def write_json(self, name: str, value: Mapping[str, Any]) -> None:
        write_json(self.side_folder / name, value)

    def commit(self, config: Mapping[str, Any]) -> None:
        """Publish the tensors, the side files and `config`."""
        self.write_json("config.json", config)
        self.write_json(RECEIPT, {"job": self._job, "result": self.result})
        self._shards.finish(self.side_folder)
        self._stage.publish()
        self.is_finished = True

    def _tidy_up(self) -> None:
        """Until the receipt goes, the same command knows that it has nothing left to do."""
        self._stage.remove()
        beside = Stage(self.out, beside=True)  # if a killed run made `out`
        is_ours = beside.mark.is_file() and beside.mark.read_text() == self._job
        if is_ours or (beside.folder.is_dir() and not any(beside.folder.iterdir())):
            beside.remove()
        (self.out / RECEIPT).unlink()

    def _resume_or_clear(self, max_shard_size: int, header_room: int) -> None:
        mark, shard_folder = self._stage.mark, self._stage.folder / "shards"
        if mark.read_text() == self._job:
            Shards.take_back(shard_folder, self.side_folder)
            _empty(self.side_folder)
            self.work_folder.mkdir(exist_ok=True)
        else:
            mark.write_text("")
            for folder in self.side_folder, self.work_folder, shard_folder:
                _empty(folder)
            mark.write_text(self._job)
        self._shards = Shards(shard_folder, max_shard_size, header_room)

    def _check_space(self, needed: int) -> None:
        free = shutil.disk_usage(self._stage.folder).free
        if needed > free:
            if not self._shards.entries:
                self._stage.remove()
            problem = f"{self.out} needs {needed / 1e9:,.2f} GB more, and its disk has {free / 1e9:,.2f} GB free"
            raise OSError(errno.ENOSPC, problem)


def check_output(out: str | Path, force: bool) -> None:
    """The refusals that need no source, for a command to make before it downloads one."""
    if Path(out).is_file():
        raise FileExistsError(f"{out} is a file: name a folder")
    may_be_ours = Stage(Path(out).resolve()).is_sealed or Path(out, RECEIPT).is_file()
    if not force and not may_be_ours:
        _refuse_unless_empty(out)


def _refuse_unless_empty(out: str | Path) -> None:
    if any(path.name != INSIDE for path in Path(out).glob("*")):
        raise FileExistsError(f"{out} is not empty: pass --force to replace the checkpoint in it")


def _empty(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir()


def _source_files(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source]
    return [path for path in source.iterdir() if path.suffix in (".safetensors", ".gguf", ".json") and path.is_file()]


def _as_blocks(tensor: torch.Tensor | Blocks) -> Blocks:
    if isinstance(tensor, Blocks):
        return tensor
    return Blocks(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), [tensor])
