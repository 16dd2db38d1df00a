# The GPU kernels. See docs/gpu.md.
# --confcutdir leaves out tests/conftest.py, which needs the C++ extension.
GPU_TESTS := -m pytest -q -m triton --confcutdir tests/gpu
GPU_PYTHON := PYTHONPATH=.:integrations PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1 python3

.PHONY: test-triton test-triton-interpreted test-triton-compiled gpu-check

# Triton either interprets or compiles, for the whole of a process.
test-triton: $(INSTALLED)
	$(MAKE) -j 2 --output-sync test-triton-interpreted test-triton-compiled

test-triton-interpreted:
	TRITON_INTERPRET=1 OMP_NUM_THREADS=1 $(PYTHON) $(GPU_TESTS) tests/gpu --ignore tests/gpu/test_compiled.py

test-triton-compiled:
	OMP_NUM_THREADS=1 $(PYTHON) $(GPU_TESTS) tests/gpu/test_compiled.py

# On a GPU host, with the packages that it has. Nothing is built or installed, and a failed test does not stop the benchmark.
gpu-check:
	$(GPU_PYTHON) -c "import torch; torch.cuda.init()"
	$(GPU_PYTHON) $(GPU_TESTS) -n 8 --dist worksteal --tb short tests/gpu --ignore tests/gpu/test_compiled.py; \
	status=$$?; $(GPU_PYTHON) -m benchmarks.gpu && exit $$status
