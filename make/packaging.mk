.PHONY: test-packaging test-packaging-torch test-platforms dist

# PyPI's builds of torch are several GB, so the wheel meets a second release only on request.
SECOND_TORCH := torch==2.14.1

test-packaging: $(INSTALLED)
	$(PYTEST) -m packaging -k "not second_torch"

test-packaging-torch: $(INSTALLED)
	QX_SECOND_TORCH="$(SECOND_TORCH)" $(PYTEST) -m packaging -k second_torch

# Needs micromamba and Debian's wine.
test-platforms: $(INSTALLED)
	$(PYTHON) -m pip install -q setuptools ziglang==0.17.1
	$(PYTEST) -m platforms tests/packaging

dist: $(INSTALLED)
	$(PYTHON) -m build
