# The GPU kernels. See docs/gpu.md.
# --confcutdir leaves out tests/conftest.py, which needs the C++ extension.
GPU_TESTS := -m pytest -q -m triton --confcutdir tests/gpu
GPU_PYTHON := PYTHONPATH=.:integrations PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1 python3
NOT_COMPILED := --ignore tests/gpu/test_compiled.py --ignore tests/gpu/test_targets.py
# What the torch of vLLM 0.35.0 and that of SGLang 1.0.1 require.
ENGINE_TRITONS := 3.8.0 3.9.0

.PHONY: test-triton test-triton-interpreted test-triton-compiled test-triton-targets test-handover gpu-check

# Triton either interprets or compiles, for the whole of a process.
test-triton: $(INSTALLED)
	$(MAKE) -j 2 --output-sync test-triton-interpreted test-triton-compiled

test-triton-interpreted:
	TRITON_INTERPRET=1 OMP_NUM_THREADS=1 $(PYTHON) $(GPU_TESTS) tests/gpu $(NOT_COMPILED)

test-triton-compiled:
	OMP_NUM_THREADS=1 $(PYTHON) $(GPU_TESTS) tests/gpu/test_compiled.py

test-triton-targets: $(ENGINE_TRITONS:%=test-triton-release-%)

test-triton-release-%: $(INSTALLED) .cache/triton-%/triton
	PYTHONPATH=.cache/triton-$*:$$PYTHONPATH OMP_NUM_THREADS=1 $(PYTHON) $(GPU_TESTS) -s tests/gpu/test_targets.py
	PYTHONPATH=.cache/triton-$*:$$PYTHONPATH TRITON_INTERPRET=1 OMP_NUM_THREADS=1 $(PYTHON) $(GPU_TESTS) tests/gpu/test_ops.py

.PRECIOUS: .cache/triton-%/triton
.cache/triton-%/triton: | $(PYTHON)
	$(PYTHON) -m pip install -q --no-compile --no-deps --target $(@D) triton==$*

# Needs QX_CORPUS, the folder that holds the whole corpus.
test-handover: $(INSTALLED) .venv-vllm/installed .venv-sglang/installed
	test -d "$(QX_CORPUS)"
	$(PYTEST) -n 2 --dist loadgroup -m sweep tests/servers/test_handover.py

# On a GPU host, with the packages that it has. Nothing is built or installed, and a failed test does not stop the benchmark.
gpu-check:
	$(GPU_PYTHON) -c "import torch; torch.cuda.init()"
	$(GPU_PYTHON) $(GPU_TESTS) -n 8 --dist worksteal --tb short tests/gpu $(NOT_COMPILED); \
	status=$$?; $(GPU_PYTHON) -m benchmarks.gpu && exit $$status
