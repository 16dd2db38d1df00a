"""Runs vLLM's PyPI wheel, which has only CUDA kernels, on a CPU: its CPU code with plain torch in place of C++."""
