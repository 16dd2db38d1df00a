.PHONY: bench-gguf

# For one table's worth: make bench-gguf ARGS="--only 'SmolLM2 Q4_0 *'"
bench-gguf: $(INSTALLED)
	$(PYTHON) -m benchmarks.gguf_quality $(ARGS)
