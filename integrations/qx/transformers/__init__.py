"""qx as a transformers quantizer. Importing this package registers it."""

from qx.transformers import routing
from qx.transformers.config import QxConfig

__all__ = ["QxConfig"]

routing.install()
