# gptqmodel, the peer for speed, for quality and for reading what qx writes, in an environment of its own.
GPTQMODEL := .venv-gptqmodel/installed

.PHONY: gptqmodel
gptqmodel: $(GPTQMODEL)

$(GPTQMODEL): make/peers/gptqmodel.txt
	python3 -m venv $(@D)
	$(@D)/bin/python -m pip install -q --no-compile torch==2.13.0 -r $<
	$(@D)/bin/python -m pip install -q --no-compile --no-deps gptqmodel==7.7.0
	touch $@

test-slow: $(GPTQMODEL)
