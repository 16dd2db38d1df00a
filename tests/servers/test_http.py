"""Real servers, driven over HTTP. A start costs up to a minute, so each one answers several questions."""

import subprocess
import sys
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import pytest
from transformers import AutoTokenizer

from benchmarks.engines import MODEL_NAME, ROOT, serve
from benchmarks.llama_cpp import SMOLLM2, smollm2_gguf
from tests.corpus import corpus_folder
from tests.images.test_smolvlm import converted as smolvlm_pair
from tests.images.test_smolvlm import red_circle
from tests.servers.checkpoints import GPTQ, MOE
from tests.servers.client import ONE_THREAD, openai_client, served_logprobs, start
from tests.servers.reference import ATTENTION, EACH_ENGINE, TOLERANCE, distance, logprobs, write_adapter

# The client calls plain completions deprecated, but both servers offer them.
pytestmark = [pytest.mark.servers, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]


@pytest.fixture(scope="module", params=EACH_ENGINE)
def engine(request):
    return request.param


def test_act_order_gptq_on_two_ranks_with_two_adapters_at_once(engine, tmp_path):
    adapters = {
        "everywhere": corpus_folder("lora-r8-all-linear"),
        "attention": write_adapter(GPTQ, tmp_path, ATTENTION, use_rslora=True),
    }
    wanted = {name: logprobs(GPTQ, adapter=path) for name, path in {None: None, **adapters}.items()}
    assert min(distance(wanted[name], wanted[None]) for name in adapters) > 50 * TOLERANCE
    names = [*wanted] * 4
    with start(engine, GPTQ, ranks=2, adapters=adapters) as server, ThreadPoolExecutor(len(names)) as pool:
        answers = list(pool.map(lambda name: served_logprobs(server, adapter=name), names))
    for name, answer in zip(names, answers, strict=True):
        assert distance(answer, wanted[name]) < TOLERANCE, name


def test_experts_without_enforce_eager(engine):
    with start(engine, MOE, compiled=True) as server:
        assert distance(served_logprobs(server), logprobs(MOE)) < TOLERANCE


class TestBareGguf:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, engine):
        with start(engine, smollm2_gguf("Q4_K_M")) as server:
            yield server

    def test_logprobs(self, server):
        ids = AutoTokenizer.from_pretrained(SMOLLM2).encode("A lighthouse is a tower that guides ships at sea.")
        assert distance(served_logprobs(server, ids), logprobs(smollm2_gguf("Q4_K_M"), ids)) < TOLERANCE

    def test_streamed_chat_of_the_example(self, server):
        command = [sys.executable, ROOT / "examples/chat_with_server.py", "--url", server.url, "--temperature", "0"]
        assert "Paris" in subprocess.check_output([*command, "What is the capital of France?"], text=True)

    def test_concurrent_requests_agree_with_lone_ones(self, server):
        client = openai_client(server)

        def complete(number):
            prompt = "Count: " + ", ".join(str(number + step) for step in range(2 + number % 5))
            return (
                client.completions.create(model=MODEL_NAME, prompt=prompt, max_tokens=4, temperature=0).choices[0].text
            )

        with ThreadPoolExecutor(32) as pool:
            together = list(pool.map(complete, range(32)))
        assert together == [complete(number) for number in range(32)]
        assert len(set(together)) > 16

    def test_sampling_varies_and_obeys_a_logit_bias(self, server):
        def complete(**options):
            request = {"model": MODEL_NAME, "prompt": "Once upon a time", "max_tokens": 4, "temperature": 1.0}
            return [choice.text for choice in openai_client(server).completions.create(**request, **options).choices]

        assert len(set(complete(n=6, top_p=0.95, frequency_penalty=0.1))) > 1
        (token,) = AutoTokenizer.from_pretrained(SMOLLM2).encode(" cat")
        assert complete(logit_bias={str(token): 100}) == [" cat" * 4]


@pytest.mark.xdist_group("vllm")
def test_a_question_about_a_picture_to_smolvlm_from_its_gguf_pair():
    """With the defaults that users get: bfloat16, and the mmproj file found beside the model."""
    file = BytesIO()
    red_circle().save(file, "png")
    picture = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{b64encode(file.getvalue()).decode()}"},
    }
    chat = [{"role": "user", "content": [picture, {"type": "text", "text": "What colour is the circle?"}]}]
    flags = ("--max-model-len", 1024, "--enforce-eager", "--mm-processor-kwargs", '{"do_image_splitting": false}')
    with serve("vllm", smolvlm_pair(), *flags, env=ONE_THREAD) as server:
        answer = openai_client(server).chat.completions.create(
            model=MODEL_NAME, messages=chat, max_tokens=12, temperature=0
        )
    assert "red" in answer.choices[0].message.content.lower()
