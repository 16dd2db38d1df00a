"""Stands in for SGLang's CUDA kernels, which it imports even on a CPU. qx.cpu_setup adds those that it calls there."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def added_later(*args, **kwargs):
        if name not in globals():
            raise NotImplementedError(f"sgl_kernel.{name} is not part of this CPU-only environment")
        return globals()[name](*args, **kwargs)

    return added_later
