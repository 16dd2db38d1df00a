"""Runs in vLLM's environment: scores a prompt with each model of a JSON list of cases, in one process."""

import gc
import json
import pkgutil
import sys
import traceback
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.lora.request import LoRARequest

from qx.vllm import register

SETTINGS = {
    "quantization": "qx",
    "dtype": "float32",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "max_model_len": 64,
    "max_num_seqs": 2,
    "kv_cache_memory_bytes": 20_000_000,
}


def score_without(name, **case):
    """As in a release of vLLM that has dropped `name`."""
    owner, _, attribute = name.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    original = getattr(owner, attribute)
    delattr(owner, attribute)
    hooks = {name: sys.modules.pop(name) for name in ("qx.vllm.arguments", "qx.vllm.loader", "qx.vllm.lora")}
    if attribute != "_load_adapter":  # the one name that importing them wraps
        sys.modules.update(hooks)
    try:
        return score(**case)
    finally:
        setattr(owner, attribute, original)
        sys.modules.update(hooks)


def score(model, ids, adapter=None, options=None):
    engine = LLM(model, **SETTINGS | (options or {}), enable_lora=bool(adapter))
    sampling = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    request = adapter and LoRARequest("adapter", 1, adapter)
    (output,) = engine.generate({"prompt_token_ids": ids}, sampling, lora_request=request, use_tqdm=False)
    return [entry[token].logprob for entry, token in zip(output.prompt_logprobs[1:], ids[1:], strict=True)]


if __name__ == "__main__":
    gc.collect = lambda *_: 0  # vLLM collects many times a start, which takes longer than these models do
    register()  # and vLLM then does so again
    results = {}
    for name, case in json.loads(Path(sys.argv[1]).read_text()).items():
        try:
            results[name] = score_without(case.pop("without"), **case) if "without" in case else score(**case)
        except Exception as error:
            traceback.print_exc()
            results[name] = f"{type(error).__name__}: {error}"
        cleanup_dist_env_and_memory()
        Path(sys.argv[2]).write_text(json.dumps(results))
