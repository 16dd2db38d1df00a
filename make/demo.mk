.PHONY: demo

demo: $(INSTALLED)
	$(PYTHON) examples/demo.py
