"""Starting a server in float32 with little memory, and asking it for log-probabilities."""

import json
from urllib.request import Request, urlopen

from openai import OpenAI

from benchmarks.engines import MODEL_NAME, serve
from tests.servers.reference import IDS

FLAGS = {
    "vllm": "--max-model-len 256 --max-num-seqs 32 --max-num-batched-tokens 256 --kv-cache-memory-bytes 250000000",
    "sglang": "--context-length 256 --max-running-requests 32 --max-total-tokens 4096",
}
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


def start(engine, model, *flags, ranks=1, adapters=None, compiled=False, with_qx=True):
    flags = [*FLAGS[engine].split(), "--dtype", "float32", "--tensor-parallel-size", ranks, *flags]
    if engine == "vllm" and not compiled:
        flags.append("--enforce-eager")
    if adapters:
        listing = ["--max-loras", 2, "--lora-modules"] if engine == "vllm" else ["--lora-paths"]
        flags += ["--enable-lora", *listing, *(f"{name}={path}" for name, path in adapters.items())]
    return serve(engine, model, *flags, with_qx=with_qx, env=ONE_THREAD)


def openai_client(server):
    return OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


def served_logprobs(server, ids=IDS, adapter=None):
    if server.engine == "sglang":
        body = {"input_ids": ids, "return_logprob": True, "logprob_start_len": 0, "lora_path": adapter}
        answer = post(server, "generate", body | {"sampling_params": {"max_new_tokens": 1}})
        return [entry[0] for entry in answer["meta_info"]["input_token_logprobs"][1:]]
    body = {"model": adapter or MODEL_NAME, "prompt": ids, "max_tokens": 1, "prompt_logprobs": 0}
    entries = post(server, "v1/completions", body)["choices"][0]["prompt_logprobs"]
    return [entry[str(token)]["logprob"] for entry, token in zip(entries[1:], ids[1:], strict=True)]


def post(server, route, body):
    request = Request(f"{server.url}/{route}", json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urlopen(request, timeout=600) as response:
        return json.load(response)
