"""Older import paths, which keep working. The code is in `dense` and `checkpoint.writing`."""
