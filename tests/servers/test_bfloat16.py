"""A real model over HTTP in bfloat16, as users get it, against transformers with qx in float32."""

import pytest
import torch
from transformers import AutoTokenizer

from benchmarks.engines import MODEL_NAME, serve
from benchmarks.llama_cpp import SMOLLM2, smollm2_gguf
from tests.servers.client import FLAGS, ONE_THREAD, post
from tests.servers.reference import EACH_ENGINE, load

TEXT = (
    "A lighthouse is a tower that guides ships at sea. Its keeper once climbed the stairs each evening to light the "
    "lamp, trim the wick and wind the clockwork that turned the lens. Today nearly all are automatic, and sailors "
    "trust satellites more than any beam. Yet the towers still stand on their rocks, and people travel far to see them."
)
LIKELIEST = 200
# The numerical contract's, and one that only the run without rounded activations meets.
BOUNDS = [pytest.param("0", 0.005, marks=pytest.mark.servers), pytest.param("1", 0.0015, marks=pytest.mark.sweep)]


def likeliest(server, ids):
    """The tokens and log-probabilities that the server ranks first after each prefix."""
    if server.engine == "sglang":
        body = {"input_ids": ids, "return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": LIKELIEST}
        answer = post(server, "generate", body | {"sampling_params": {"max_new_tokens": 1}})
        return [{token: value for value, token, _ in top} for top in answer["meta_info"]["input_top_logprobs"][1:]]
    body = {"model": MODEL_NAME, "prompt": ids, "max_tokens": 1, "prompt_logprobs": LIKELIEST}
    entries = post(server, "v1/completions", body)["choices"][0]["prompt_logprobs"][1:]
    return [{int(token): entry["logprob"] for token, entry in top.items()} for top in entries]


def divergence(wanted, served):
    """Over the served tokens, and all the others as one."""
    pair = wanted[list(served)].double(), torch.tensor(list(served.values())).double().exp()
    p, q = (torch.cat([shares, (1 - shares.sum()).clamp(min=1e-7)[None]]) for shares in pair)
    return (p * (p / q).log()).sum().item()


@pytest.mark.parametrize("engine", EACH_ENGINE)
@pytest.mark.parametrize(("exact", "bound"), BOUNDS)
@torch.no_grad()
def test_the_divergence_is_within_the_contract(engine, exact, bound):
    model, ids = smollm2_gguf("Q4_K_M"), AutoTokenizer.from_pretrained(SMOLLM2).encode(TEXT)
    flags = FLAGS[engine].split() + (["--enforce-eager", "--max-logprobs", LIKELIEST] if engine == "vllm" else [])
    with serve(engine, model, *flags, env=ONE_THREAD | {"QX_EXACT": exact}) as server:
        served = likeliest(server, ids)
    wanted = load(model)(torch.tensor([ids])).logits[0, :-1].softmax(-1)
    mean = sum(map(divergence, wanted, served)) / len(wanted)
    print(f"mean KL divergence: {mean:.4f}")
    assert len(served) == len(wanted) and 1e-5 < mean < bound  # float32 would come closer
