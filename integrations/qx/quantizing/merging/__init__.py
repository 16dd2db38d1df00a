"""Merges an adapter into a quantized checkpoint, which keeps its format."""
