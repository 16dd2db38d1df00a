.PHONY: docs test-docs

# The manual as a site, in build/site. A broken link, or a page that mkdocs.yml does not list, is an error.
docs: $(INSTALLED)
	mkdir -p build/manual
	ln -sf ../../README.md ../../LICENSE ../../docs ../../examples build/manual
	$(PYTHON) -m mkdocs build

test-docs: $(INSTALLED)
	$(PYTEST) -n 2 --dist worksteal -m docs
