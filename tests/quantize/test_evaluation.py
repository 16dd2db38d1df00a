import json
import tracemalloc
from xml.etree import ElementTree

import pytest
import torch
from transformers import AutoModelForCausalLM

from qx import load_tokenizer
from qx.cli import main
from qx.quantizing import evaluate
from qx.quantizing import text as texts
from qx.quantizing.evaluation import load_model
from qx.quantizing.plot import plot_quality
from tests.corpus import corpus_folder

DENSE, GPTQ = corpus_folder("dense-llama"), corpus_folder("gptq-4bit-g32-asym-descact")


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(DENSE)


@torch.no_grad()
def test_scores_equal_those_of_transformers_and_torch(text, tokenizer):
    reference, score = evaluate([GPTQ], DENSE, text, row_length=50, max_tokens=98)
    ids = torch.tensor(list(texts.token_rows(text, tokenizer, 50))[:2])
    dense = AutoModelForCausalLM.from_pretrained(DENSE, dtype=torch.float32)(ids, labels=ids)
    packed = load_model(GPTQ, torch.float32, "cpu")(ids, labels=ids)
    wanted, found = (torch.distributions.Categorical(logits=output.logits[:, :-1]) for output in (dense, packed))
    assert (reference.kl_divergence, reference.top_token_agreement, reference.bits, reference.tokens) == (0, 1, 16, 98)
    assert reference.perplexity == pytest.approx(dense.loss.exp().item(), rel=1e-4)
    assert score.perplexity == pytest.approx(packed.loss.exp().item(), rel=1e-4)
    assert score.kl_divergence == pytest.approx(
        torch.distributions.kl_divergence(wanted, found).mean().item(), rel=1e-3
    )
    assert score.top_token_agreement == pytest.approx((wanted.mode == found.mode).float().mean().item())
    assert 4 + 20 / 32 < score.bits < 4.8  # a scale and a zero point for 32 codes, then g_idx and the norms
    assert score.size == pytest.approx((GPTQ / "model.safetensors").stat().st_size, rel=0.01)


def test_the_command_prints_a_table_or_json_and_plots(text, tmp_path, capsys):
    command = ["eval", str(GPTQ), "--reference", str(DENSE), "--text", str(text), "--max-tokens", "20"]
    assert main([*command, "--json"]) == 0
    _, score = json.loads(capsys.readouterr().out)
    assert main([*command, "--plot", str(tmp_path / "plot.svg")]) == 0
    assert f"{score['kl_divergence']:.4f}" in capsys.readouterr().out
    assert GPTQ.name in (tmp_path / "plot.svg").read_text()


def test_labels_stay_text_in_a_plot(tmp_path):
    label = r"<b>$\frac$ & co"
    plot_quality({"models": [(label, 4.0, 0.0)]}, tmp_path / "plot.svg", "title")
    assert label in "".join(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_encoding_line_ends_and_chunking_change_no_token(text, tokenizer, encoding, newline, monkeypatch):
    wanted = tokenizer(text.read_text(), add_special_tokens=False).input_ids
    text.write_text(text.read_text(), encoding=encoding, newline=newline)
    monkeypatch.setattr(texts, "CHUNK", 100)
    (row,) = texts.token_rows(text, tokenizer, 10**6)
    assert [token for token in row if token != tokenizer.bos_token_id] == wanted


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "holds no text"), (b"caf\xe9 au lait", "is not UTF-8"), ("tea".encode("utf-16"), "is not UTF-8")],
)
def test_a_file_without_usable_text_is_named(text, tokenizer, content, message):
    text.write_bytes(content)
    with pytest.raises(ValueError, match=f"{text.name} {message}"):
        texts.rows_from_file(text, tokenizer, 4, 32, 0)
    with pytest.raises(ValueError, match=f"{text.name} {message}"):
        evaluate([GPTQ], DENSE, text)


def test_memory_does_not_grow_with_the_text(text, tokenizer, monkeypatch):
    monkeypatch.setattr(texts, "CHUNK", 1000)
    peaks, page = [], text.read_text()
    for pages in (10, 100):
        text.write_text(page * pages)
        tracemalloc.start()
        assert sum(1 for _ in texts.token_rows(text, tokenizer, 64)) > pages
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
