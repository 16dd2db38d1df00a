"""The folder `OUT.partial`, in which a GGUF file's tensors gather until it can be put together."""

from __future__ import annotations

import errno
import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from quant_methods.checkpoint.gguf.writing.model import Plan, write_plan
from quant_methods.checkpoint.gguf.writing.planned import CHUNK_BYTES
from quant_methods.checkpoint.staging import Stage, refuse_full_disk


def check_output(out: Path, force: bool) -> None:
    if out.suffix.lower() != ".gguf" or out.is_dir():
        raise ValueError(f"{out} must be the name of a file that ends in .gguf")
    if out.exists() and not force:
        raise FileExistsError(f"{out} exists: pass --force to replace it")


class Staging:
    """A later run resumes if `sources`, the files that are read, are unchanged and `job` is the same."""

    def __init__(self, out: Path, sources: list[Path], job: Mapping[str, Any]) -> None:
        if out.exists() and any(map(out.samefile, sources)):
            raise FileExistsError(f"{out} is a source, which is never overwritten: name another file")
        stamps = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(sources)]
        self._job = hashlib.sha256(json.dumps([job, stamps], sort_keys=True).encode()).hexdigest()
        self._stage = Stage(out, beside=True)
        self.folder = self._stage.files

    @contextmanager
    def claimed(self) -> Iterator[None]:
        stage = self._stage
        stage.claim()
        try:
            if stage.mark.read_text() != self._job:
                stage.mark.write_text("")
                shutil.rmtree(self.folder)
                self.folder.mkdir()
                stage.mark.write_text(self._job)
            yield
            stage.remove()
        except Exception as error:
            refuse_full_disk(error, f"while writing {stage.folder}: make room, and the same command resumes")
            if isinstance(error, ValueError):  # another run would meet it again
                stage.remove()
            raise
        finally:
            stage.release()

    def check_space(self, nbytes: int, copies: int = 2) -> None:
        """Tensors that gather apart are there twice while the file is put together."""
        written = [*self.folder.glob("*.bytes"), *self.folder.glob("*.gguf")]
        needed = copies * nbytes - sum(path.stat().st_size for path in written)
        free = shutil.disk_usage(self.folder).free
        if needed > free:
            raise OSError(errno.ENOSPC, f"{needed / 1e9:,.2f} GB more are needed, and {free / 1e9:,.2f} GB are free")

    def open(self, tensor: str) -> BinaryIO:
        return (self.folder / f"{tensor}.bytes").open("wb")

    def assemble(self, plan: Plan, types: Mapping[str, str], out: Path) -> None:
        def chunks(name: str) -> Iterator[bytes]:
            with (self.folder / f"{name}.bytes").open("rb") as file:
                yield from iter(partial(file.read, CHUNK_BYTES), b"")

        write_plan(plan, self.folder / out.name, lambda tensor: tensor.encoded(types[tensor.name], chunks(tensor.name)))

    def move_into_place(self, paths: list[Path]) -> None:
        """The first goes last, so that it is never there without the others."""
        for path in reversed(paths):
            (self.folder / path.name).replace(path)
