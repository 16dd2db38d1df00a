# Real vLLM and SGLang servers on a CPU, each in an environment of its own. See docs/serving.md.
VLLM := vllm==0.35.0
SGLANG := sglang==1.0.1
SERVER_TORCH := torch==2.13.0
TORCHVISION := torchvision==0.29.1
QX_REQUIREMENTS := filelock gguf regex rich safetensors
PIP_INSTALL := -m pip install -q --no-compile

.venv-vllm/engine: make/servers/vllm.txt make/servers/torchvision_without_cuda.pth
	python3 -m venv $(@D)
	$(@D)/bin/python $(PIP_INSTALL) $(SERVER_TORCH) $(QX_REQUIREMENTS) -r $<
	$(@D)/bin/python $(PIP_INSTALL) --no-deps $(VLLM) $(TORCHVISION)
	cp $(filter-out $<,$^) $(@D)/lib/python*/site-packages/
	$(@D)/bin/python -m pip uninstall -q -y triton
	touch $@

.venv-sglang/engine: make/servers/sglang.txt make/servers/sgl_kernel.py make/servers/torchvision_without_cuda.pth
	python3 -m venv $(@D)
	$(@D)/bin/python $(PIP_INSTALL) $(SERVER_TORCH) $(QX_REQUIREMENTS) -r $<
	$(@D)/bin/python $(PIP_INSTALL) --no-deps $(SGLANG) $(TORCHVISION) xgrammar==0.2.9
	cp $(filter-out $<,$^) $(@D)/lib/python*/site-packages/
	touch $@

# qx's extension does not depend on torch, so every environment can use the one in the source tree.
.venv-%/installed: .venv-%/engine pyproject.toml setup.py $(NATIVE_SOURCES)
	$(@D)/bin/python $(PIP_INSTALL) --no-deps -e .
	touch $@

DEMO_MODEL := .cache/demo
MODEL := $(DEMO_MODEL)
PORT := 8000
QUANTIZATION := --quantization qx
# Everything stays on loopback and nothing is reported. Without cached bytecode, each process takes a minute to start.
SERVER_ENV := env -u PYTHONDONTWRITEBYTECODE GLOO_SOCKET_IFNAME=lo QX_CPU_SETUP=1 DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1
# A lone vLLM worker then runs inside the engine's process, which saves a third of the start.
VLLM_ENV := $(SERVER_ENV) VLLM_HOST_IP=127.0.0.1 VLLM_NO_USAGE_STATS=1 VLLM_ENABLE_V1_MULTIPROCESSING=0
# SGLang wants cores named for each rank, though without its own kernels it binds none.
SGLANG_ENV := $(SERVER_ENV) SGLANG_HOST_IP=127.0.0.1 SGLANG_USE_CPU_ENGINE=1 TORCHDYNAMO_DISABLE=1 \
	SGLANG_CPU_OMP_THREADS_BIND='0|0|0|0|0|0|0|0'
SERVER_ENVIRONMENTS := .venv-vllm/installed .venv-sglang/installed

.PHONY: serve-vllm serve-sglang run-vllm run-sglang test-servers test-servers-sweep

serve-vllm: .venv-vllm/installed | $(if $(filter $(DEMO_MODEL),$(MODEL)),$(DEMO_MODEL)/config.json)
	$(VLLM_ENV) .venv-vllm/bin/vllm serve "$(MODEL)" $(QUANTIZATION) --host 127.0.0.1 --port $(PORT) \
		--kv-cache-memory-bytes 1000000000 $(ARGS)

# Without a file to meet at, SGLang's ranks would listen on every interface.
serve-sglang: .venv-sglang/installed | $(if $(filter $(DEMO_MODEL),$(MODEL)),$(DEMO_MODEL)/config.json)
	$(SGLANG_ENV) SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=file://$$(mktemp -u) \
		.venv-sglang/bin/python -m sglang.launch_server --model-path "$(MODEL)" $(QUANTIZATION) \
		--host 127.0.0.1 --port $(PORT) --device cpu --attention-backend intel_amx --lora-backend torch_native \
		--max-total-tokens 16384 --chunked-prefill-size 512 --sleep-on-idle $(ARGS)

# A Python script in an engine's environment: make run-vllm ARGS="script.py ..."
run-vllm: .venv-vllm/installed
	$(VLLM_ENV) .venv-vllm/bin/python $(ARGS)

run-sglang: .venv-sglang/installed
	$(SGLANG_ENV) .venv-sglang/bin/python $(ARGS)

$(DEMO_MODEL)/config.json:
	$(MAKE) demo

test-servers: $(INSTALLED) $(SERVER_ENVIRONMENTS)
	$(PYTEST) -n 2 --dist loadgroup -m servers tests/servers

test-servers-sweep: $(INSTALLED) $(SERVER_ENVIRONMENTS)
	$(PYTEST) -n 2 --dist loadgroup -m sweep tests/servers
