"""Writing checkpoints, and reading any checkpoint as dense tensors."""
