"""The one error that bad input raises."""


class CheckpointError(ValueError):
    """A checkpoint is damaged, ambiguous or unsupported. The message names the file, tensor or key, and the cause."""
