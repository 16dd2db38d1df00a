import io
import os
import pty
import random
import signal
import subprocess
import threading

import pytest
import torch
from PIL import Image
from transformers import AutoModelForCausalLM

from qx import load_tokenizer
from qx.cli.conversation import NOTHING, Conversation
from qx.cli.generating import Generator
from qx.cli.prompt import Message, PromptEncoder
from qx.cli.streaming import THINKING_MARKS, ChatStreamer, ThinkingSplitter
from tests.cli.support import QX, edited_copy, error_line, model_path, qx
from tests.corpus import about, corpus_folder, relative_error
from tests.families.conftest import FOLDERS
from tests.models.tiny import randomize, shrunk

GPTQ = corpus_folder("gptq-4bit-g32-asym-descact")
DECODERS = [folder for folder in FOLDERS if about(folder).get("output", "logits") == "logits"]
DECODERS = [
    folder for folder in DECODERS if about(folder).get("auto_class", "CausalLM").endswith(("CausalLM", "TextToText"))
]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)
# As a template that drops the thinking does, this one shows a reply otherwise than the model wrote it.
REWRITING = (
    "{% for m in messages %}{% if m.role == 'assistant' %}so{% elif m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{{ part.text or IMAGE }}{% endfor %}{% endif %}\n.{% endfor %}"
    "{{ ' a' if add_generation_prompt }}"
)
SHORT = ("--max-new-tokens", 4, "--dtype", "float32")


@pytest.fixture
def model(tmp_path):
    folder = edited_copy(GPTQ, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "generation_config.json").write_text("{}")
    return folder


@pytest.fixture
def chat(monkeypatch, capsys):
    def run(text, *arguments, status=0):
        monkeypatch.setattr("sys.stdin", io.StringIO(text))
        capsys.readouterr()
        assert qx("chat", *arguments) == status
        return capsys.readouterr() if status == 0 else None

    return run


@pytest.fixture
def turns(monkeypatch):
    """For each reply: its prompt, the tokens that the cache had, and the first logits."""
    found, generate, continuing = [], Generator.generate, Conversation._continue

    def with_logits(generator, inputs, **options):
        if not isinstance(options.get("streamer"), ChatStreamer):
            return generate(generator, inputs, **options)
        output = generate(generator, inputs, **options, output_logits=True)
        found[-1] |= {"text": generator.encoder.tokenizer.decode(inputs["input_ids"][0])}
        found[-1] |= {"logits": output.logits[0], "new": len(output.logits)}
        return output

    def with_prefix(conversation, prefix, inputs, **options):
        if "streamer" in options:
            found.append({"cached": len(prefix.tokens)})
        return continuing(conversation, prefix, inputs, **options)

    monkeypatch.setattr(Generator, "generate", with_logits)
    monkeypatch.setattr(Conversation, "_continue", with_prefix)
    return found


def assert_cache_changes_nothing(chat, turns, monkeypatch, lines, *arguments):
    tolerance = 0.05 if "bfloat16" in arguments else 1e-3
    chat(lines, *SHORT, *arguments, "--temperature", 0)
    kept = list(turns)
    turns.clear()
    monkeypatch.setattr(Conversation, "_reusable", lambda *_: NOTHING)
    chat(lines, *SHORT, *arguments, "--temperature", 0)
    for cached, fresh in zip(kept, turns, strict=True):
        assert (cached["text"], fresh["cached"]) == (fresh["text"], 0)
        assert relative_error(cached["logits"], fresh["logits"]) < tolerance
    return [turn["cached"] for turn in kept]


def use_rewriting_template(monkeypatch, image=""):
    load_encoder = Generator.load_encoder

    def with_template(generator):
        encoder = load_encoder(generator)
        (encoder.processor or encoder.tokenizer).chat_template = REWRITING.replace("IMAGE", repr(image))
        return encoder

    monkeypatch.setattr(Generator, "load_encoder", with_template)


def test_the_first_reply_is_that_of_generate_and_the_next_sees_it(model, chat, turns, capsys):
    out, errors = chat("the sea\nand the \\\nsky\n", model, *SHORT, "--system", "be brief")
    assert errors.count("a second") == 2
    assert qx("generate", model, "--prompt", "the sea", *SHORT, "--system", "be brief") == 0
    assert out.startswith(capsys.readouterr().out.lstrip())
    assert "system: be brief\nuser: the sea\nassistant: " in turns[1]["text"]
    assert turns[1]["text"].endswith("user: and the \nsky\nassistant:")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_cache_is_kept_and_changes_nothing(dtype, model, chat, turns, monkeypatch):
    use_rewriting_template(monkeypatch)
    lines = "the sea and the sky\nthe river\nthe end\n"
    cached = assert_cache_changes_nothing(chat, turns, monkeypatch, lines, model, "--dtype", dtype)
    assert cached[0] == 0 < cached[1] < cached[2]


def test_commands_change_the_conversation(model, chat, turns, monkeypatch):
    lines = "the sea\nthe sky\n/system be brief\nthe end\n/clear\n/etc is a folder\n/exit\nunread\n"
    cached = assert_cache_changes_nothing(chat, turns, monkeypatch, lines, model)
    assert cached[1] >= len(load_tokenizer(model).tokenize(turns[0]["text"])) - 1
    assert cached[0] == cached[3] == 0
    assert turns[3]["text"].endswith("system: be brief\nuser: /etc is a folder\nassistant:")


@pytest.mark.families
@pytest.mark.parametrize("folder", DECODERS, ids=lambda folder: folder.name)
def test_every_kind_of_cache_is_kept_under_a_template_that_rewrites_replies(folder, chat, turns, monkeypatch):
    use_rewriting_template(monkeypatch)
    lines = "the sea and the sky\nthe river\nthe end\n"
    assert assert_cache_changes_nothing(chat, turns, monkeypatch, lines, model_path(folder))[2] > 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_recurrent_state_that_the_model_would_ignore_is_not_kept(dtype, tmp_path, chat, turns, monkeypatch):
    mamba = AutoModelForCausalLM.from_config(shrunk("mamba", vocab_size=len(load_tokenizer(GPTQ))))
    randomize(mamba)
    mamba.save_pretrained(tmp_path)
    load_tokenizer(GPTQ).save_pretrained(tmp_path)
    use_rewriting_template(monkeypatch)
    assert_cache_changes_nothing(chat, turns, monkeypatch, "the sea\nthe river\nthe end\n", tmp_path, "--dtype", dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mark"),
    [("gemma3", "<start_of_image>"), ("qwen3vl-moe", "<|vision_start|><|image_pad|><|vision_end|>")],
)
def test_pictures_join_a_conversation_at_any_turn(name, mark, tmp_path, chat, turns, monkeypatch):
    from tests.images.test_finding import converted

    use_rewriting_template(monkeypatch, mark)
    for colour in "red", "blue":
        Image.new("RGB", (40, 28), colour).save(tmp_path / f"{colour}.png")
    lines = f"ab\n/image {tmp_path}/red.png\ncd\nef\ngh\n/image '{tmp_path}/blue.png'\nij\nkl\n"
    cached = assert_cache_changes_nothing(chat, turns, monkeypatch, lines, converted(name).file)
    assert cached[3] > 0
    assert cached[5] > cached[3]
    assert [turn["text"].count(mark[: mark.index(">") + 1]) for turn in turns] == [0, 1, 1, 1, 2, 2]


@pytest.mark.parametrize("guesser", [("--prompt-lookup",), ("--draft", GPTQ)], ids=["lookup", "draft"])
def test_speculative_decoding_changes_no_reply(model, chat, guesser):
    lines = "the sea the sky the sea\nthe sea\n"
    assert chat(lines, model, *SHORT, *guesser).out == chat(lines, model, *SHORT).out


def test_the_models_own_sampling_is_the_default(model, chat):
    greedy = chat("the sea", model, *SHORT).out
    hot = chat("the sea", model, *SHORT, "--temperature", 9, "--seed", 1).out
    (model / "generation_config.json").write_text('{"do_sample": true, "temperature": 9.0}')
    assert chat("the sea", model, *SHORT, "--seed", 1).out == hot != greedy
    assert chat("the sea", model, *SHORT, "--temperature", 0).out == greedy


def test_ctrl_c_stops_the_reply_and_not_the_chat(model, chat, turns, monkeypatch):
    put = ChatStreamer.put

    def interrupted(streamer, value):
        put(streamer, value)
        if len(turns) == 1 and len(streamer.times) == 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(ChatStreamer, "put", interrupted)
    chat("the sea\nthe sky\n", model, *SHORT)
    assert turns[0]["new"] < turns[1]["new"] == 4
    assert turns[1]["cached"] > 0
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_old_turns_make_room(model, tmp_path, chat, turns, capsys):
    small = edited_copy(model, tmp_path / "small", max_position_embeddings=48)
    assert "old messages are dropped" in chat("first\n" + "the sea\n" * 3, small, *SHORT, "--system", "hi").err
    assert "system: hi" in turns[-1]["text"]
    assert "first" not in turns[-1]["text"]
    chat("the sea " * 48, small, status=1)
    assert "the model holds 48 in all" in capsys.readouterr().err


def test_a_model_without_a_template_is_refused(model, chat, capsys):
    (model / "chat_template.jinja").unlink()
    chat("the sea", model, status=1)
    assert "has no chat template" in error_line(capsys)


def test_the_choice_to_think_reaches_the_template():
    tokenizer = load_tokenizer(GPTQ)
    tokenizer.chat_template = "{{ enable_thinking | default('unset') }}"
    for think in None, True, False:
        ids = PromptEncoder("a", tokenizer, think=think).encode_chat([Message("user", "a")])["input_ids"]
        assert tokenizer.decode(ids[0]) == str("unset" if think is None else think)


@pytest.mark.parametrize(("start", "end"), [marks for marks in THINKING_MARKS.items() if marks[1]])
def test_thinking_is_parted_from_the_answer_wherever_the_pieces_end(start, end):
    draws, answer = random.Random(0), f"use {start} and {end}"
    cases = [
        ("", f"\n{start}a < b{end}{answer}", ("a < b", answer)),
        (f"assistant\n{start}\n", f"a < b{end}{answer}", ("a < b", answer)),
        (f"{start}{end}\n", answer, ("", answer)),
        ("", f"{start}cut short{end[:2]}", (f"cut short{end[:2]}", "")),
        ("", start[:2], ("", start[:2])),
    ]
    for prompt, reply, wanted in cases * 20:
        splitter, cuts = ThinkingSplitter(prompt), sorted(draws.choices(range(len(reply)), k=6))
        pieces = [reply[a:b] for a, b in zip([0, *cuts], [*cuts, len(reply)], strict=True)]
        parts = [*map(splitter.feed, pieces), splitter.feed("", is_last=True)]
        assert tuple(map("".join, zip(*parts, strict=True))) == wanted


def test_thinking_goes_to_standard_error_and_other_special_tokens_nowhere(capsys):
    tokenizer = load_tokenizer(GPTQ)
    tokenizer.add_tokens(["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|return|>"], special_tokens=True)
    reply = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>so \x1b<|return|>"
    prompt = torch.tensor(tokenizer.encode("a"))
    streamer = ChatStreamer(tokenizer, prompt)
    for tokens in prompt[None], *torch.tensor(tokenizer.encode(reply, add_special_tokens=False))[:, None]:
        streamer.put(tokens)
    streamer.end()
    out, errors = capsys.readouterr()
    assert (out, errors.strip(), streamer.answer) == ("so \\x1b\n", "hm", "so \x1b")


@pytest.mark.slow
def test_a_terminal_has_history_and_survives_mistakes(model):
    ours, theirs = pty.openpty()
    command = [*QX, "chat", model, *map(str, SHORT)]
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
    os.close(theirs)
    watchdog = threading.Timer(180, process.kill)
    watchdog.start()

    def type_in(keys, until):
        """Gives what is shown up to the next prompt, which turns on bracketed paste."""
        os.write(ours, keys)
        shown = b""
        while b"\x1b[?2004h" not in shown.partition(until)[2]:
            shown += os.read(ours, 4096)
        return shown.decode()

    try:
        type_in(b"", b"Type /help")
        assert "(0 cached)" in type_in(b"the sea\r", b"qx: 4 tokens")
        again = type_in(b"\x1b[A\r", b"qx: 4 tokens")
        assert "the sea" in again
        assert "(0 cached)" not in again
        type_in(b"/image absent.png\r", b"absent.png cannot be read")
        type_in(b"oops\x03", b"\x1b[?2004l")
        os.write(ours, b"\x04")
        assert process.wait() == 0
    finally:
        watchdog.cancel()
        process.kill()
        os.close(ours)
