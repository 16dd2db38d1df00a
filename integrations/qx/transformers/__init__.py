"""qx as a transformers quantizer. Importing this package registers it."""

from qx.seams import engine_seams

__all__ = ["QxConfig"]

with engine_seams("transformers"):
    from qx.transformers import routing
    from qx.transformers.config import QxConfig

    routing.install()
