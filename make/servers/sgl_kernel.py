"""Stands in for SGLang's CUDA kernels, which it imports even when it runs on plain torch."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} is not part of this CPU-only environment")

    return missing
