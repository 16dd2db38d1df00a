.PHONY: bench-dequantize

bench-dequantize: $(INSTALLED) gptqmodel
	$(PYTHON) -m benchmarks.dequantize
