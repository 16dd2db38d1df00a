"""Runs in vLLM's environment: scores a prompt with each model of a JSON list of cases, in one process."""

import gc
import json
import multiprocessing
import os
import pkgutil
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch
from PIL import Image
from transformers.models.auto import image_processing_auto
from vllm import LLM, EngineArgs, PoolingParams, SamplingParams
from vllm.config import VllmConfig, replace, set_current_vllm_config
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.utils import get_draft_load_config
from vllm.model_executor.models import registry
from vllm.utils.network_utils import get_open_port

from quant_methods.errors import CheckpointError
from qx.cpu_setup.vllm.worker import _install
from qx.vllm import lora, register

SETTINGS = {
    "quantization": "qx",
    "dtype": "float32",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "max_model_len": 64,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 64,
    "kernel_config": {"enable_jit_warmup": False},
    "kv_cache_memory_bytes": 20_000_000,
}


def score_without(without, **case):
    """As in a release of vLLM that has dropped this name."""
    owner, _, attribute = without.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    original = getattr(owner, attribute)
    delattr(owner, attribute)
    _install.cache_clear()
    lora.check_adapters.cache_clear()
    try:
        return score(**case)
    finally:
        setattr(owner, attribute, original)


def start(model, options=None, **settings):
    return LLM(model, **SETTINGS | settings | (options or {}))


def prompt_logprobs(engine, prompt, adapter=None):
    sampling = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    sampling.detokenize = False
    (output,) = engine.generate(prompt, sampling, lora_request=adapter, use_tqdm=False)
    given = zip(output.prompt_logprobs[1:], output.prompt_token_ids[1:], strict=True)
    made = zip(output.outputs[0].logprobs, output.outputs[0].token_ids, strict=True)
    return [entry[token].logprob for entry, token in given], [(token, entry[token].logprob) for entry, token in made]


def score(model, ids, adapter=None, options=None):
    """The prompt's log-probabilities. Decoding, which goes through the caches, must agree with them."""
    engine = start(model, options, enable_lora=bool(adapter))
    request = adapter and LoRARequest("adapter", 1, adapter)
    logprobs, made = prompt_logprobs(engine, {"prompt_token_ids": ids}, request)
    if options and "dtype" in options:  # only float32 is exact enough
        return logprobs
    tokens, decoded = zip(*made, strict=True)
    again, _ = prompt_logprobs(engine, {"prompt_token_ids": [*ids, *tokens]}, request)
    assert max(abs(a - b) for a, b in zip(again[-3:], decoded, strict=True)) < 1e-3, "decoding differs from the prompt"
    return logprobs


def score_by_prefix(model, ids, adapter, options):
    """vLLM scores no prompt while the head is open to adapters."""
    engine = start(model, options, enable_lora=True, max_logprobs=-1)
    prefixes = [{"prompt_token_ids": ids[:end]} for end in range(1, len(ids))]
    sampling = SamplingParams(max_tokens=1, logprobs=-1, detokenize=False)
    outputs = engine.generate(prefixes, sampling, lora_request=LoRARequest("adapter", 1, adapter), use_tqdm=False)
    return [output.outputs[0].logprobs[0][token].logprob for output, token in zip(outputs, ids[1:], strict=True)]


def score_on_two_ranks(model, ids, options):
    """Under data parallelism, where each rank has its own prompt and the experts take the tokens of both."""
    port = get_open_port()
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        ranks = [pool.submit(score_on_rank, rank, port, model, ids[: len(ids) - 3 * rank], options) for rank in (0, 1)]
    return [rank.result() for rank in ranks]


def score_on_rank(rank, port, model, ids, options):
    settings = {"RANK": rank, "RANK_LOCAL": rank, "SIZE": 2, "MASTER_IP": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({f"VLLM_DP_{name}": str(value) for name, value in settings.items()})
    return score(model, ids, options=options | {"distributed_executor_backend": "uni"})


def score_picture(model, text, picture, count, options=None):
    """Of the last `count` tokens."""
    limits = {
        "max_model_len": 400,
        "max_num_batched_tokens": 400,
        "limit_mm_per_prompt": {"image": 1, "video": 0, "audio": 0},
    }
    engine = start(model, options, skip_tokenizer_init=False, skip_mm_profiling=True, **limits)
    return prompt_logprobs(engine, {"prompt": text, "multi_modal_data": {"image": Image.open(picture)}})[0][-count:]


def embed(model, ids, options=None):
    engine = start(model, options, runner="pooling", skip_tokenizer_init=False)
    return engine.embed({"prompt_token_ids": ids}, use_tqdm=False)[0].outputs.embedding


def classify(model, ids, options=None):
    """The logits."""
    engine, raw = start(model, options, skip_tokenizer_init=False), PoolingParams(use_activation=False)
    return engine.classify({"prompt_token_ids": ids}, pooling_params=raw, use_tqdm=False)[0].outputs.probs


def reload(model, ids, other, unfit, adapter=None, options=None):
    """Scores after a refused update, after an update, and after losing the weights as in a deep sleep."""
    engine = start(model, options, enable_lora=bool(adapter))
    request = adapter and LoRARequest("adapter", 1, adapter)
    worker = engine.llm_engine.model_executor.driver_worker

    def scores():
        return prompt_logprobs(engine, {"prompt_token_ids": ids}, request)[0]

    try:
        worker.reload_weights(weights_path=unfit)
    except CheckpointError:
        found = [scores()]
    addresses = [parameter.data_ptr() for parameter in worker.get_model().parameters()]
    worker.reload_weights(weights_path=other)
    found.append(scores())
    for parameter in worker.get_model().parameters():
        parameter.data.zero_()
    worker.reload_weights()
    assert addresses == [parameter.data_ptr() for parameter in worker.get_model().parameters()]
    return [*found, scores()]


@torch.no_grad()
def load_draft(model, ids, options, modules):
    """vLLM cannot speculate on a CPU, so this loads the draft as it would, and gives its layers' row sums."""
    engine = start(model)
    target = engine.llm_engine.model_executor.driver_worker.get_model()
    with mock.patch.object(VllmConfig, "_validate_model_runner"):
        config = EngineArgs(model, **SETTINGS | options).create_engine_config()
        settings = config.speculative_config
        if settings.method == "ngram":
            return [settings.num_speculative_tokens]
        if settings.method == "draft_model":
            config = replace(config, model_config=settings.draft_model_config, quant_config=None)
            with set_current_vllm_config(config):
                draft = get_model(vllm_config=config, prefix="draft_model", load_config=get_draft_load_config(config))
        else:
            from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

            draft = load_eagle_model(target, config)
    layers = [next(module for name, module in draft.named_modules() if name.endswith(each)) for each in modules]
    return [layer(torch.ones(1, layer.input_size))[0].flatten().tolist() for layer in layers]


TASKS = {
    task.__name__: task
    for task in (
        score,
        score_without,
        score_by_prefix,
        score_on_two_ranks,
        score_picture,
        embed,
        classify,
        reload,
        load_draft,
    )
}

if __name__ == "__main__":
    gc.collect = lambda *_: 0  # vLLM collects many times a start, which takes longer than these models do
    registry._run_in_subprocess = lambda inspect: inspect()  # which would import vLLM again for each architecture
    image_processing_auto.is_torchvision_available = lambda: False  # which resizes a little otherwise than Pillow
    register()  # and vLLM then does so again
    results = {}
    for name, case in json.loads(Path(sys.argv[1]).read_text()).items():
        try:
            results[name] = TASKS[case.pop("task", "score")](**case)
        except Exception as error:
            traceback.print_exc()
            results[name] = f"{type(error).__name__}: {error}"
        cleanup_dist_env_and_memory()
        Path(sys.argv[2]).write_text(json.dumps(results))
