"""The folder in which a checkpoint is put together, and its move into place.

A new folder appears by one rename. In one that exists, the new files go by three names:

    files   being written. The old checkpoint is untouched.
    ready   whole, and on the disk. The old checkpoint is being deleted, config.json first.
    moving  being moved into place, config.json last.

So a folder with a config.json holds one checkpoint, and the next writer finishes what a killed one left.
"""

from __future__ import annotations

import errno
import filecmp
import logging
import os
import re
import shutil
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from quant_methods.checkpoint.ownership import companion_files, likely_weights, model_files

logger = logging.getLogger(__name__)

MAX_SHARD_SIZE = 5 * 10**9
INSIDE = "qx.partial"
RECEIPT = "qx-finished.json"  # lies in a finished checkpoint until its stage is gone
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Stage:
    """`<out>.partial`, or `qx.partial` inside `out` if that exists. What is put in `files` is published."""

    def __init__(self, out: Path, beside: bool = False) -> None:
        self.out = out
        self.folder = out / INSIDE if out.is_dir() and not beside else out.with_name(f"{out.name}.partial")
        self.mark, self.files = self.folder / "qx-job.json", self.folder / "files"
        self._ready, self._moving = self.folder / "ready", self.folder / "moving"
        self._keeps_companions = self.folder / "keeps-companions"
        self._lock = FileLock(self.folder / "lock", blocking=False)

    @property
    def is_sealed(self) -> bool:
        return self._ready.is_dir() or self._moving.is_dir()

    def claim(self) -> None:
        """Lock it, and finish a move that was cut short. `files` may hold what a killed run left."""
        if self.folder.is_symlink() or (not self.mark.exists() and any(self.folder.glob("*"))):
            raise FileExistsError(f"{self.folder} is in the way, and qx did not make it")
        self.folder.mkdir(parents=True, exist_ok=True)
        self.mark.touch()
        try:
            self._lock.acquire()
        except Timeout:
            raise FileExistsError(f"another run is writing {self.out}") from None
        try:
            self._move()
            self.files.mkdir(exist_ok=True)
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        self._lock.release()

    def publish(self, keep_companions: bool = False) -> None:
        """Replace the checkpoint in `out`. `keep_companions` spares its tokenizer and the like."""
        if self.folder.parent != self.out:
            self.files.rename(self.out)
            return
        for path in _files_under(self.files):
            target = self.out / path.relative_to(self.files)
            if target.is_dir() or target.parent.is_file():
                raise FileExistsError(f"{target if target.is_dir() else target.parent} is in the way of {path.name}")
            with path.open("r+b") as file:  # on the disk before the only other copy goes
                os.fsync(file.fileno())
        if keep_companions:
            self._keeps_companions.touch()
        else:
            self._keeps_companions.unlink(missing_ok=True)
        try:
            self.files.rename(self._ready)
            self._move()
        except KeyboardInterrupt:  # it takes a moment, and half-way the folder holds no checkpoint
            self._move()
            raise

    def remove(self) -> None:
        """The mark goes last, or what a kill left would not be known for qx's."""
        for path in self.folder.iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
        self.release()
        for path in sorted(self.folder.iterdir(), key=lambda path: path == self.mark):
            path.unlink()
        self.folder.rmdir()

    def _move(self) -> None:
        if self._ready.is_symlink() or self._moving.is_symlink():
            raise FileExistsError(f"{self.folder} is in the way, and qx did not make it")
        if self._ready.is_dir():
            self._make_room()
            self._ready.rename(self._moving)
        if self._moving.is_dir():
            for path in sorted(_files_under(self._moving), key=lambda path: path.name == "config.json"):
                target = self.out / path.relative_to(self._moving)
                target.parent.mkdir(exist_ok=True)
                path.replace(target)
            shutil.rmtree(self._moving)

    def _make_room(self) -> None:
        companions, doubtful = companion_files(self.out), likely_weights(self.out)
        stale = [*model_files(self.out), *([] if self._keeps_companions.exists() else companions)]
        for path in [self.out / "config.json", self.out / RECEIPT, *stale]:
            path.unlink(missing_ok=True)
        for path in doubtful:
            _set_aside(path, "some tools would read it in place of the new weights")
        for path in _files_under(self._ready):
            target = self.out / path.relative_to(self._ready)
            if target.is_file() and target not in companions and not filecmp.cmp(path, target, shallow=False):
                _set_aside(target, "the new checkpoint has a file of that name")
        adapter = self.out / "adapter_config.json"
        if adapter.is_file():
            _set_aside(adapter, "transformers would apply that adapter to the new checkpoint")


def _files_under(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _set_aside(path: Path, reason: str) -> None:
    names = (path.with_name(f"{path.name}.old{number or ''}") for number in count())
    free = next(name for name in names if not os.path.lexists(name))
    path.rename(free)
    logger.warning("qx: warning: %s is now %s: %s", path, free.name, reason)


def unfinished_move(folder: Path) -> str | None:
    """Why a folder has no config.json, and the remedy, if its writer was killed at the last moment."""
    problem = f"{folder} was being replaced when its writer stopped. Run the same command again"
    ready = folder / INSIDE / "ready"
    if ready.is_dir():
        return f"{problem}, or take the new checkpoint from {ready}"
    moving = folder / INSIDE / "moving"
    if moving.is_dir():
        return f"{problem}, or move the files of {moving} into it"
    return None


def refuse_full_disk(error: BaseException | None, advice: str) -> None:
    """Raise an OSError with `advice` if a full disk caused `error`.

    torch.save raises an error of its own on top of the system's, and libraries in Rust give only its number, as text.
    """
    cause = error
    while isinstance(cause, Exception):
        quoted = re.search(r"\(os error (\d+)\)", str(cause))
        number = int(quoted[1]) if quoted else getattr(cause, "errno", None)
        if number in _NO_ROOM:
            raise OSError(number, f"{os.strerror(number)} {advice}") from error
        cause = cause.__context__
