.PHONY: test-packaging test-packaging-torch dist

# PyPI's builds of torch are several GB, so the wheel meets a second release only on request.
SECOND_TORCH := torch==2.14.1

test-packaging: $(INSTALLED)
	$(PYTEST) -m packaging -k "not second_torch"

test-packaging-torch: $(INSTALLED)
	QX_SECOND_TORCH="$(SECOND_TORCH)" $(PYTEST) -m packaging -k second_torch

dist: $(INSTALLED)
	$(PYTHON) -m build
