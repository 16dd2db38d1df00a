"""Runs in SGLang's environment: scores a prompt with each model of a JSON file of cases, importing SGLang once."""

import json
import multiprocessing
import pkgutil
import sys
import tempfile
import traceback
from pathlib import Path

import torch
from sglang.benchmark import model_batch
from sglang.srt.environ import envs
from sglang.srt.models.registry import ModelRegistry  # noqa: F401  (slow to import, so shared by the forks)
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import PortArgs, ServerArgs

from qx.sglang import register

SETTINGS = {
    "quantization": "qx",
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "device": "cpu",
    "attention_backend": "torch_native",
    "max_total_tokens": 2048,
}


def score(model, ids, adapter=None, options=None, without=None):
    if without:  # as in a release of SGLang that has dropped this name
        owner, _, attribute = without.rpartition(".")
        delattr(pkgutil.resolve_name(owner), attribute)
    lora = {"enable_lora": True, "lora_paths": [adapter], "lora_backend": "torch_native"} if adapter else {}
    arguments = ServerArgs(model_path=model, **SETTINGS | lora | (options or {}))
    arguments.resolve_once()
    arguments.check_server_args()
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    runner, _ = model_batch.load_model(arguments, PortArgs.init_new(arguments), 0, 0)
    prefixes = [ids[:length] for length in range(1, len(ids))]
    requests = model_batch.prepare_synthetic_inputs_for_latency_test(0, 0, prefixes)
    for request in requests if adapter else ():
        (request.lora_id,) = runner.torch_runner.lora_manager.lora_refs
    _, logits, _ = runner.extend(requests)
    return logits.float().log_softmax(-1).gather(1, torch.tensor(ids[1:])[:, None])[:, 0].tolist()


def outcome(case):
    with tempfile.TemporaryDirectory() as folder:
        envs.SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE.set(f"file://{folder}/store")
        try:
            return score(**case)
        except Exception as error:
            traceback.print_exc()
            return f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    register()  # and SGLang then does so again
    load_plugins()
    model_batch.get_tokenizer = lambda *args, **kwargs: None  # prompts are ids, and some models have no tokenizer
    cases = json.loads(Path(sys.argv[1]).read_text())
    # SGLang keeps its settings in globals, so each case gets a fresh fork.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        results = dict(zip(cases, pool.map(outcome, cases.values(), chunksize=1), strict=True))
    Path(sys.argv[2]).write_text(json.dumps(results))
