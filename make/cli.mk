.PHONY: bench-dequantize bench-speculation

bench-dequantize: $(INSTALLED) gptqmodel
	$(PYTHON) -m benchmarks.dequantize

# make bench-speculation ARGS="--model large.gguf --draft small.gguf"
bench-speculation: $(INSTALLED)
	$(PYTHON) -m benchmarks.speculation $(ARGS)
