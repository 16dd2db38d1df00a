"""`qx quantize` and `qx dequantize` on current families, and on adapters that change more than layers."""

import subprocess
import sys

import peft
import pytest
import torch
import transformers

from quant_methods.errors import CheckpointError
from qx.quantizing import Recipe, quantize
from tests.cli.support import edited_copy, qx, read_tensors
from tests.corpus import about, corpus_folder, expected, relative_error
from tests.images.cases import CASES
from tests.images.converting import pair_folder
from tests.models import checks
from tests.models.conversions import ROWS, Conversions, dequantize, usual_error
from tests.models.tiny import FAMILIES, IDS, Tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TYPES = {**FAMILIES, "llama": Tiny("llama"), "tied llama": Tiny("llama", overrides={"tie_word_embeddings": True})}
# What each family has that the others lack. `test_conversion_sweep.py` puts every type through everything.
EXTRAS = {
    "qwen3_vl_moe": ["fp8"],
    "gemma4": ["awq"],
    "gemma4_shared_kv": ["awq"],
    "gpt_oss": ["adapter_on_dense", "fp8"],
    "deepseek_v4": ["adapter_on_dense"],
    "llama4": ["adapter_on_dense"],
    "nemotron_h": ["adapter_on_dense", "awq"],
    "modernbert": ["exl3"],
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("name", [name if name == "gpt_oss" else slow(name) for name in FAMILIES])
def test_a_family_is_quantized_dequantized_and_merged(name, tmp_path):
    conversions = Conversions(FAMILIES[name], tmp_path)
    for check in "gptq", "adapter_on_packed", *EXTRAS.get(name, ()):
        getattr(conversions, check)()


def train(model, folder, **options):
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, **options)).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
        slow("tied llama", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}),
        slow("tied llama", {"target_modules": ["q_proj"], "trainable_token_indices": [258, 3]}),
        slow("qwen3_5_text", {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}),
        slow("gemma4", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
        slow("t5", {"target_modules": ["q"]}),
        slow("t5", {"target_modules": ["q", "lm_head"]}),
        slow("modernbert", {"target_modules": ["Wqkv"]}),
    ],
)
def test_added_tokens_are_merged(name, options, tmp_path):
    tiny = TYPES[name]
    tiny.build(tmp_path / "dense")
    model = checks.stock(tiny, tmp_path / "dense")
    model.resize_token_embeddings(260, mean_resizing=False)
    train(model, tmp_path / "adapter", **options)
    dequantize(tmp_path / "dense", tmp_path / "out", "--adapter", tmp_path / "adapter")
    inputs = tiny.inputs(model) | {"input_ids": IDS.masked_fill(IDS == 42, 258)}
    assert relative_error(checks.stock(tiny, tmp_path / "out")(**inputs).logits, model(**inputs).logits) < 1e-4


@pytest.mark.parametrize(
    ("name", "task", "options"),
    [
        ("llama", "SequenceClassification", {"task_type": "SEQ_CLS"}),
        slow("tied llama", "SequenceClassification", {"modules_to_save": ["score"]}),
        slow("modernbert", "TokenClassification", {"task_type": "TOKEN_CLS"}),
        slow("bert", "SequenceClassification", {"task_type": "SEQ_CLS", "modules_to_save": ["pooler"]}),
    ],
)
def test_an_adapters_new_head_gives_a_model_for_its_task(name, task, options, tmp_path):
    TYPES[name].build(tmp_path / "dense")
    auto_class = getattr(transformers, f"AutoModelFor{task}")
    model = auto_class.from_pretrained(tmp_path / "dense", num_labels=3)
    train(model, tmp_path / "adapter", target_modules=["q_proj", "Wqkv", "query"], **options)
    dequantize(tmp_path / "dense", tmp_path / "out", "--adapter", tmp_path / "adapter")
    merged, report = auto_class.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert merged.config.architectures == [type(model).__name__]
    assert relative_error(merged(IDS).logits, model(IDS).logits) < 1e-4


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lfm2_moe")
    FAMILIES["lfm2_moe"].build(folder)
    return folder


EXPERT = "model.layers.1.feed_forward.experts.3"


def _without_an_expert(tensors):
    for leaf in "w1", "w2", "w3":
        del tensors[f"{EXPERT}.{leaf}.weight"]


@pytest.mark.parametrize(
    ("edit", "config", "message"),
    [
        (lambda tensors: tensors.pop("model.embedding_norm.weight"), {}, "lacks model.embedding_norm.weight"),
        (_without_an_expert, {}, r"wrong shape: model.layers.1.feed_forward.experts.down_proj"),
        (lambda tensors: tensors.pop(f"{EXPERT}.w3.weight"), {}, "experts.gate_up_proj"),
        (None, {"vocab_size": 300}, "model.embed_tokens.weight .* has the wrong shape"),
        (None, {"hidden_size": "wide"}, "config.json: .*hidden_size"),
    ],
)
def test_what_transformers_would_not_load_is_refused_before_writing(edit, config, message, hybrid, tmp_path):
    source = edited_copy(hybrid, tmp_path / "source", edit, **config)
    with pytest.raises(CheckpointError, match=message):
        dequantize(source, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]


def test_a_tensor_without_a_use_is_left_out_with_a_warning(hybrid, tmp_path, caplog):
    source = edited_copy(hybrid, tmp_path / "source", lambda tensors: tensors.update({"spare.weight": torch.ones(2)}))
    dequantize(source, tmp_path / "out")
    assert "no use for spare.weight" in caplog.text
    torch.testing.assert_close(read_tensors(tmp_path / "out"), read_tensors(hybrid), rtol=0, atol=0)


def test_a_model_with_code_of_its_own_keeps_its_names(hybrid, tmp_path):
    def rename(tensors):
        tensors["model.final.weight"] = tensors.pop("model.embedding_norm.weight")

    source = edited_copy(hybrid, tmp_path / "source", rename, auto_map={"AutoConfig": "own.Config"})
    dequantize(source, tmp_path / "out")
    assert read_tensors(tmp_path / "out").keys() == read_tensors(source).keys()


@pytest.mark.slow
def test_an_unknown_type_gets_its_stacks_back(tmp_path):
    tiny = FAMILIES["qwen3_vl_moe"]
    tiny.build(tmp_path / "dense")
    checks.check_fp8(tiny, tmp_path)
    source = edited_copy(tmp_path / "fp8", tmp_path / "novel", model_type="novel", text_config={})
    dequantize(source, tmp_path / "out")
    torch.testing.assert_close(read_tensors(tmp_path / "out"), read_tensors(tmp_path / "fp8-values"))


@pytest.mark.slow
def test_without_transformers_the_table_gives_the_same_tensors(tmp_path):
    folders = []
    for name in "gemma4_moe", "qwen3_vl_moe", "gpt_oss", "llama4", "granitemoehybrid":
        conversions = Conversions(FAMILIES[name], tmp_path / name)
        conversions.round_trip()
        folders.append(conversions.folder)
    script = (
        "import sys; sys.modules['transformers'] = None; from qx.cli import main\n"
        "sys.exit(any(main(['dequantize', f + '/rounded', f + '/alone', '--dtype', 'float32']) for f in sys.argv[1:]))"
    )
    done = subprocess.run([sys.executable, "-c", script, *folders], capture_output=True, text=True, check=True)
    assert "not checked against its model class" in done.stderr
    for folder in folders:
        torch.testing.assert_close(read_tensors(folder / "alone"), read_tensors(folder / "plain"), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4_shared_kv", "t5"])
def test_a_run_resumes_with_what_later_blocks_read_from_earlier_ones(name, tmp_path):
    FAMILIES[name].build(tmp_path / "dense")
    whole = quantize(tmp_path / "dense", tmp_path / "whole", Recipe("gptq"), calibration=ROWS)

    def stop(stage, done, total, layer):
        if layer == whole[-1]:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quantize(tmp_path / "dense", tmp_path / "out", Recipe("gptq"), calibration=ROWS, progress=stop)
    assert quantize(tmp_path / "dense", tmp_path / "out", Recipe("gptq"), calibration=ROWS) == whole
    torch.testing.assert_close(read_tensors(tmp_path / "out"), read_tensors(tmp_path / "whole"), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "warning"), [("qwen3_vl", ""), ("bert", "random tokens"), ("whisper", "read text")])
def test_no_calibration_text_is_needed_and_towers_stay_dense(name, warning, tmp_path, caplog):
    conversions = Conversions(FAMILIES[name], tmp_path)
    for file in "tokenizer.json", "tokenizer_config.json":
        (conversions.dense / file).write_bytes((corpus_folder("dense-llama") / file).read_bytes())
    quantize(conversions.dense, tmp_path / "out", Recipe("gptq", 8, rows=4, row_length=32))
    assert warning in caplog.text
    assert usual_error(conversions.tiny.run(conversions.packed(tmp_path / "out")), conversions.wanted) < 0.06
    tower = {key: tensor for key, tensor in read_tensors(conversions.dense).items() if "visual" in key}
    written = read_tensors(tmp_path / "out")
    torch.testing.assert_close({key: written[key] for key in tower}, tower, rtol=0, atol=0)


@pytest.mark.slow
def test_a_gguf_model_keeps_its_projector(tmp_path):
    folder = pair_folder("ministral", CASES["ministral"])
    facts, values = about(folder), expected(folder)
    options = ["--format", "gptq", "--bits", "8", "--rows", "2", "--row-length", "8"]
    assert qx("quantize", folder / facts["gguf_file"], tmp_path / "out", *options) == 0
    model = checks.packed(FAMILIES["mistral3"], tmp_path / "out")
    assert (
        usual_error(model(**{name: values[name] for name in facts["inputs"]}).logits.detach(), values["logits"]) < 0.06
    )


def test_a_layer_that_the_format_has_no_room_for_stays_dense(tmp_path, caplog):
    tiny = Tiny("llama", overrides={"intermediate_size": 100})
    conversions = Conversions(tiny, tmp_path)
    reports = quantize(conversions.dense, tmp_path / "out", Recipe("awq", method="rtn"))
    assert len(reports) == 8 and "6 layers stay dense" in caplog.text
    assert usual_error(tiny.run(conversions.packed(tmp_path / "out")), conversions.wanted) < 0.4
