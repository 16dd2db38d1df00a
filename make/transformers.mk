# The oldest supported transformers, with the huggingface_hub that it needs. It shadows the environment's own.
OLD_TRANSFORMERS := .cache/transformers-5.17.0

.PHONY: fine-tune bench-lora test-old-transformers

# make fine-tune ARGS="--serve vllm" also serves the adapter.
fine-tune: $(INSTALLED)
	$(PYTHON) examples/fine_tune.py $(ARGS)

bench-lora: $(INSTALLED)
	$(PYTHON) -m benchmarks.lora_step $(ARGS)

test-old-transformers: $(INSTALLED) $(OLD_TRANSFORMERS)/installed
	PYTHONPATH=$(abspath $(OLD_TRANSFORMERS)) $(PYTEST) -p no:huggingface_hub -n 2 --dist worksteal $(ARGS)

$(OLD_TRANSFORMERS)/installed: | $(INSTALLED)
	$(PYTHON) -m pip install -q --upgrade --no-deps --target $(@D) transformers==5.17.0
	$(PYTHON) -m pip install -q --upgrade --target $(@D) "huggingface_hub<2"
	touch $@
