.PHONY: test-families test-cases test-models

# Needs QX_FAMILIES, a folder of samples like those in tests/data/families.
test-families: $(INSTALLED)
	test -d "$(QX_FAMILIES)"
	$(PYTEST) -n 2 --dist worksteal -m families

# Needs QX_CORPUS, and QX_CASES: a folder of scripts, each of which exits with 1 if one of its cases fails.
test-cases: $(INSTALLED)
	test -d "$(QX_CASES)" -a -d "$(QX_CORPUS)"
	ls "$(QX_CASES)"/*.py | OMP_NUM_THREADS=1 xargs -d '\n' -n 1 -P 2 $(PYTHON)

# Every model type of the installed transformers, and every check on every GGUF family.
test-models: $(INSTALLED)
	$(PYTEST) -n 2 --dist worksteal -m models
