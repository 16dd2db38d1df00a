"""qx as a transformers quantizer. Importing this package registers it."""

from qx.seams import engine_seams

__all__ = ["QxConfig"]

with engine_seams("transformers"):
    import transformers  # noqa: F401  (first, as under `qx.enable()` its import leads back to this package)

    from qx.transformers import patches
    from qx.transformers.config import QxConfig

patches.install(patches.ON_IMPORT)
patches.install_for_auto_peft()
