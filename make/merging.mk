.PHONY: fine-tune-gguf test-fine-tune-gguf bench-merging

# From SmolLM2 in Q4_K_M to a fine-tuned GGUF file that llama.cpp answers from. The first run compiles llama.cpp.
fine-tune-gguf: $(INSTALLED)
	$(PYTHON) examples/fine_tune_gguf.py $(ARGS) \
		"$$($(PYTHON) -c 'from benchmarks.llama_cpp import smollm2_gguf; print(smollm2_gguf("Q4_K_M"))')" \
		--program "$$($(PYTHON) -c 'from benchmarks.llama_cpp import tool; print(tool("llama-completion"))')"

test-fine-tune-gguf: $(INSTALLED)
	$(PYTEST) -m models tests/quantize/test_merging_example.py

bench-merging: $(INSTALLED)
	$(PYTHON) -m benchmarks.merging $(ARGS)
