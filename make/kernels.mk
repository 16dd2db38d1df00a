.PHONY: bench test-clang test-cross test-sanitize

# All of it takes half an hour on two cores. For the three main GGUF types alone: make bench ARGS="--only gguf"
bench: $(INSTALLED) gptqmodel
	$(PYTHON) -m benchmarks.cpu $(ARGS)

# The kernels that this CPU may not have: NEON under qemu, and AVX-512 through SIMDe.
# Needs Debian's g++-aarch64-linux-gnu, qemu-user and libsimde-dev.
test-cross: $(INSTALLED)
	$(PYTEST) -n 2 --dist loadgroup -m cross tests/kernels

# Needs Debian's clang. The extension that is installed stays as it is.
test-clang: $(INSTALLED)
	CC=clang CXX=clang++ $(PYTHON) setup.py -q build --build-lib build/clang --build-temp build/clang-temp
	OMP_WAIT_POLICY=passive QX_TESTED_BUILD=build/clang \
		$(PYTHON) -P -m pytest -q -o pythonpath="build/clang ." --import-mode=append tests/kernels

# ASan holds freed memory back, so the test of flat memory is left to `make test`.
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all
test-sanitize: $(INSTALLED)
	CFLAGS="$(SANITIZE)" CXXFLAGS="$(SANITIZE)" LDFLAGS="$(SANITIZE)" $(PYTHON) setup.py -q build --build-lib build/sanitized
	LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
		QX_TESTED_BUILD=build/sanitized $(PYTHON) -P -m pytest -q -s -o pythonpath="build/sanitized ." --import-mode=append tests/kernels \
		-k "not flat_memory"
