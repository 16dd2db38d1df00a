VENV := .venv
PYTHON := $(VENV)/bin/python
INSTALLED := $(VENV)/installed
# The release that the tests are run on. Another supported one can be named: make test TORCH=torch==2.11.0
TORCH := torch==2.13.0
NATIVE_SOURCES := $(shell find quant_methods -name '*.cpp' -o -name '*.h')
PYTEST := OMP_WAIT_POLICY=passive $(PYTHON) -m pytest -q

.PHONY: test test-slow test-corpus lint install

test: $(INSTALLED)
	$(PYTEST) -n 2 --dist worksteal

test-slow: $(INSTALLED)
	$(PYTEST) -n 2 --dist worksteal -m slow

# Needs QX_CORPUS, the folder that holds the whole corpus.
test-corpus: $(INSTALLED)
	test -d "$(QX_CORPUS)"
	$(PYTEST) -n 2 --dist worksteal -m corpus

lint: $(INSTALLED)
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy

install: $(INSTALLED)

$(PYTHON):
	python3 -m venv $(VENV)

$(INSTALLED): pyproject.toml setup.py $(NATIVE_SOURCES) | $(PYTHON)
	$(PYTHON) -m pip install -q $(TORCH) -e ".[dev]"
	touch $@

include $(wildcard make/*.mk)
