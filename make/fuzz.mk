.PHONY: fuzz

FUZZ_CASES := 10000

fuzz: $(INSTALLED)
	$(PYTHON) -m tests.fuzz gguf config tokenizer adapter --cases $(FUZZ_CASES)
