"""Stopping a writer at each of its steps in turn, and filling its disk."""

import contextlib
import os
import resource
import sys

STEPS = ("os.rename", "os.remove", "os.rmdir")
_hooks = []
sys.addaudithook(lambda event, arguments: event in STEPS and [hook(arguments) for hook in _hooks])


class Killed(BaseException):
    pass


@contextlib.contextmanager
def stopped_at(step, how, first=""):
    """Raise `how` in place of that rename or deletion. After `Killed`, no later one happens either.

    Steps count from the one whose path has `first` in it. Gives a list, which is empty if the block finished first.
    """
    taken, stops = 0, []

    def hook(paths):
        nonlocal taken
        if sys._getframe(2).f_globals["__name__"].startswith("filelock"):  # the system frees a dead process's lock
            return
        if not taken and first not in str(paths):
            return
        taken += 1
        if taken == step + 1 or (stops and how is Killed):
            stops.append(taken)
            raise how

    _hooks.append(hook)
    try:
        with contextlib.suppress(how):
            yield stops
    finally:
        _hooks.clear()


@contextlib.contextmanager
def full_disk(size):
    """No file may grow past `size` bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents(folder):
    """Everything under it, with each file's bytes."""
    return {os.fspath(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}
