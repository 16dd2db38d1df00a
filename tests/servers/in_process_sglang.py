"""Runs in SGLang's environment: scores a prompt with each model of a JSON file of cases, importing SGLang once."""

import gc
import importlib
import json
import multiprocessing
import pkgutil
import sys
import tempfile
import traceback
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch
from sglang.benchmark import model_batch
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.environ import envs
from sglang.srt.managers.io_struct import EmbeddingReqInput
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import PortArgs, ServerArgs
from transformers.models.auto import image_processing_auto

from qx.sglang import register

SETTINGS = {
    "quantization": "qx",
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "device": "cpu",
    "attention_backend": "intel_amx",
    "max_running_requests": 32,
    "disable_radix_cache": True,
    "max_total_tokens": 2048,
}
GPU_BRANCHES = {
    "sglang.srt.layers.moe.fused_moe_triton.layer._is_cpu": False,
    "sglang.srt.layers.linear._is_cpu": False,
    "qx.sglang.methods.is_cuda": lambda: True,
}


def start(model, options=None, **settings):
    arguments = ServerArgs(model_path=model, **SETTINGS | settings | (options or {}))
    arguments.resolve_once()
    arguments.check_server_args()
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    return model_batch.load_model(arguments, PortArgs.init_new(arguments), 0, 0)[0]


def prompt_logprobs(runner, ids, is_adapted=False):
    """Each prefix is a request. Decoding its next token, which goes through the caches, must agree with the next."""
    requests = model_batch.prepare_synthetic_inputs_for_latency_test(0, 0, [ids[:end] for end in range(1, len(ids))])
    for request in requests if is_adapted else ():
        (request.lora_id,) = runner.torch_runner.lora_manager.lora_refs
    following = torch.tensor(ids[1:])
    _, logits, batch = runner.extend(requests)
    logprobs = logits.float().log_softmax(-1)
    if runner.torch_runner.dtype == torch.float32:  # no other is exact enough
        decoded = runner.decode(following, batch)[1].float().log_softmax(-1)
        assert (decoded[:-1] - logprobs[1:]).abs().max() < 1e-3, "decoding differs from the prompt"
    runner.clear()
    return logprobs.gather(1, following[:, None])[:, 0].tolist()


def score(model, ids, adapter=None, options=None):
    lora = {"enable_lora": True, "lora_paths": [adapter], "lora_backend": "torch_native"} if adapter else {}
    return prompt_logprobs(start(model, options, **lora), ids, bool(adapter))


def score_without(without, **case):
    """As in a release of SGLang that has dropped this name."""
    owner, _, attribute = without.rpartition(".")
    delattr(pkgutil.resolve_name(owner), attribute)
    return score(**case)


def score_as_on_a_gpu(model, ids):
    """There SGLang cuts weights by other code, and GLM leaves its experts' scaling factor to the kernel."""
    with ExitStack() as patches:
        for name, value in GPU_BRANCHES.items():
            patches.enter_context(mock.patch(name, value))
        runner = start(model)
    with mock.patch("sglang.srt.models.glm4_moe._is_cuda", True):
        return prompt_logprobs(runner, ids)


@contextmanager
def whole_engine(model, options=None, **settings):
    """With its scheduler and tokenizer. Its processes are forks, which need not import SGLang again."""
    with mock.patch("multiprocessing.set_start_method"):
        engine = Engine(model_path=model, **SETTINGS | {"log_level": "warning"} | settings | (options or {}))
    try:
        yield engine
    finally:
        engine.shutdown()


def served_logprobs(engine, **prompt):
    answer = engine.generate(**prompt, sampling_params={"max_new_tokens": 1}, return_logprob=True, logprob_start_len=0)
    return [entry[0] for entry in answer["meta_info"]["input_token_logprobs"][1:]]


def score_served(model, ids, options=None):
    with whole_engine(model, options) as engine:
        return served_logprobs(engine, input_ids=ids)


def score_picture(model, text, picture, count, options=None):
    """Of the last `count` tokens."""
    with whole_engine(model, options, skip_tokenizer_init=False) as engine:
        return served_logprobs(engine, prompt=text, image_data=picture)[-count:]


def embed(model, ids, options=None):
    """Of a prompt that SGLang would split, and whose start it would have cached from the request before."""
    sharing = {"disable_radix_cache": False, "page_size": 1, "chunked_prefill_size": 4}
    with whole_engine(model, options, is_embedding=True, **sharing) as engine:
        for prompt in ids[:-2], ids:
            answers = engine.tokenizer_manager.generate_request(EmbeddingReqInput(input_ids=prompt), None)
            answer = engine.loop.run_until_complete(anext(answers))
    return answer["embedding"]


def classify(**case):
    """The logits."""
    return torch.tensor(embed(**case)).flatten().tolist()


def reload(model, ids, other, unfit, options=None):
    """Scores after a refused update, and after an update."""
    found = []
    with whole_engine(model, options) as engine:
        for path in unfit, other:
            assert engine.update_weights_from_disk(path)[0] == (path == other)
            found.append(served_logprobs(engine, input_ids=ids))
    return found


def speculate(model, ids, count, options):
    """The greedy tokens of two requests at once, and the steps that the first took."""
    with whole_engine(model, options) as engine:
        sampling = {"max_new_tokens": count, "temperature": 0, "ignore_eos": True}
        for _ in range(2):  # the n-grams come from earlier answers
            answers = engine.generate(input_ids=[ids, ids[:5]], sampling_params=sampling)
    return [*(answer["output_ids"] for answer in answers), answers[0]["meta_info"]["spec_verify_ct"]]


TASKS = {
    task.__name__: task
    for task in (
        score,
        score_without,
        score_as_on_a_gpu,
        score_served,
        score_picture,
        embed,
        classify,
        reload,
        speculate,
    )
}


def outcome(case):
    with tempfile.TemporaryDirectory() as folder:
        envs.SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE.set(f"file://{folder}/store")
        try:
            return TASKS[case.pop("task", "score")](**case)
        except Exception as error:
            traceback.print_exc()
            return f"{type(error).__name__}: {error}"


def outcome_in_fork(case):
    """SGLang keeps its settings in globals, so each case gets a fresh process."""
    with tempfile.NamedTemporaryFile() as file:
        fork = multiprocessing.Process(target=lambda: Path(file.name).write_text(json.dumps(outcome(case))))
        fork.start()
        fork.join()
        return json.loads(file.read() or json.dumps(f"the engine ended with {fork.exitcode}"))


def prepare():
    """All that the forks share."""
    multiprocessing.set_start_method("fork", force=True)
    register()  # and SGLang then does so again
    load_plugins()
    for name in "sglang.srt.models.registry", "qx.sglang.attach":  # slow to import
        importlib.import_module(name)
    gc.freeze()
    image_processing_auto.is_torchvision_available = lambda: False  # which resizes a little otherwise than Pillow
    envs.SGLANG_MAMBA_CONV_DTYPE.set("float32")
    model_batch.get_tokenizer = lambda *args, **kwargs: None  # prompts are ids, and some models have no tokenizer


if __name__ == "__main__":
    prepare()
    cases = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps({name: outcome_in_fork(case) for name, case in cases.items()}))
