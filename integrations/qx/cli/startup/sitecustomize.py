"""`qx run` puts this folder on PYTHONPATH, so that each Python process of its command starts with `qx.enable()`."""

import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path


def _run_hidden_sitecustomize() -> None:
    """Python runs only the first module of this name, and the environment may have its own."""
    others = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(module_from_spec(spec))


_run_hidden_sitecustomize()
if find_spec("qx"):
    import qx

    qx.enable()
elif find_spec("transformers"):
    print(f"qx: warning: {sys.executable} lacks qx, so it loads models as usual", file=sys.stderr)
