"""Replayed decoding against the model's own code."""

import copy
import threading

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import DynamicCache
from transformers.models.llama import modeling_llama

from qx import QxConfig
from tests.corpus import relative_error
from tests.replays import counting_runs, own_code
from tests.transformers.helpers import GPTQ, IDS, MOE, ROUND, load, tiny_dense

STEPS = 6


def generated(model, ids=IDS, steps=STEPS, **options):
    """The logits of each step."""
    torch.manual_seed(0)
    lengths = {"max_new_tokens": steps, "min_new_tokens": steps, "output_logits": True, "return_dict_in_generate": True}
    options.setdefault("attention_mask", torch.ones_like(ids))
    return torch.stack(model.generate(input_ids=ids, **lengths | {"do_sample": False} | options).logits)


def check_same(model, **options):
    with counting_runs() as runs:
        found = generated(model, **options)
    with own_code():
        assert relative_error(found, generated(model, **options)) < 0.01
    return runs


@torch.no_grad()
def step(model, cache, ids):
    return model(ids, past_key_values=cache, use_cache=True).logits[:, -1].float()


@pytest.fixture
def model():
    """Already recorded."""
    loaded = load(GPTQ, torch.bfloat16)
    generated(loaded)
    return loaded


def test_a_token_is_one_native_call(model):
    assert check_same(model) == [model.config.num_hidden_layers] * (STEPS - 1)


@pytest.mark.parametrize("options", [{"do_sample": True}, {"num_beams": 3}, {"guidance_scale": 2.0}])
def test_each_way_to_generate_is_replayed(model, options):
    assert model.config.num_hidden_layers in check_same(model, **options)


@pytest.mark.parametrize("checkpoint", [GPTQ, MOE])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_padded_batch_is_replayed(checkpoint, dtype):
    model, mask = load(checkpoint, dtype), torch.ones(3, 8, dtype=torch.int64)
    mask[1, :3] = 0
    with torch.inference_mode(dtype is torch.float16):
        runs = check_same(model, ids=torch.cat([IDS, IDS + 1, IDS.flip(1)]), attention_mask=mask)
    assert runs[-1] == model.config.num_hidden_layers
    check_same(model)


@pytest.mark.parametrize(("model_type", "config"), [("llama", {}), ("mistral", {"sliding_window": 7})])
def test_steps_of_several_tokens_are_replayed_once_they_recur(model_type, config, tmp_path):
    tiny_dense(tmp_path, model_type, **config)
    model, ids = load(tmp_path, torch.float16, QxConfig(**ROUND)), torch.randint(3, 90, (2, 30))
    cache = DynamicCache(config=model.config)
    with counting_runs() as runs, torch.no_grad():
        found = torch.cat([model(piece, past_key_values=cache).logits for piece in ids.split(3, 1)], 1)
        assert relative_error(found, model(ids).logits) < 0.01
    assert runs[-3:] == [model.config.num_hidden_layers] * 3


def test_speculation_gives_the_scores_of_plain_decoding(model):
    options = {"max_new_tokens": 40, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    prompt = torch.randint(3, 200, (1, 150))
    with counting_runs() as runs:
        output = model.generate(prompt, assistant_model=load(GPTQ, torch.float16), num_assistant_tokens=2, **options)
    with torch.no_grad():
        wanted = model(output.sequences).logits[0, 149:-1]
    assert relative_error(torch.cat(output.logits), wanted) < 0.02 and runs


def test_a_cache_outgrows_its_room(model):
    assert len(check_same(model, steps=70)) == 69


# A window that fills, positions that change the rotary table, a cap on the scores, layer norms, a narrow head.
@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("mistral", {"sliding_window": 10}),
        ("llama", {"max_position_embeddings": 10, "rope_parameters": {"rope_type": "dynamic", "factor": 8.0}}),
        ("gemma2", {"head_dim": 16, "sliding_window": 4, "attn_logit_softcapping": 0.05}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("qwen3", {"head_dim": 8}),
    ],
)
def test_other_architectures_are_replayed(model_type, config, tmp_path):
    tiny_dense(tmp_path, model_type, **config)
    attention = "eager" if model_type == "gemma2" else "sdpa"
    model = load(tmp_path, torch.float16, QxConfig(**ROUND), attn_implementation=attention)
    check_same(model)
    with counting_runs() as runs:
        generated(model)
    assert sum(runs) >= model.config.num_hidden_layers * (STEPS - 1)


def test_caches_that_share_a_past_do_not_share_a_future(model):
    cache = DynamicCache(config=model.config)
    for ids in IDS[:, :4], IDS[:, 4:5], IDS[:, 5:6]:
        step(model, cache, ids)
    held, before = cache.layers[0].keys, cache.layers[0].keys.clone()
    twins = [copy.deepcopy(cache), copy.copy(cache), copy.copy(cache)]
    for twin in twins[1:]:
        twin.layers = [copy.copy(layer) for layer in cache.layers]
    twins[2].crop(-2)
    pasts = [IDS[:, :6], IDS[:, :6], IDS[:, :4], IDS[:, :6]]
    for token in range(2):
        for index, each in enumerate([*twins, cache]):
            ids = torch.tensor([[20 + 4 * token + index]])
            pasts[index] = torch.cat([pasts[index], ids], 1)
            assert relative_error(step(model, each, ids), step(model, None, pasts[index])) < 0.02
    assert torch.equal(held, before)


def halve_scaling(model):
    model.model.layers[1].self_attn.scaling /= 4


def replace_weight(model):
    norm = model.model.layers[0].post_attention_layernorm
    norm.weight.data = norm.weight.data * 2


CHANGES = {
    "attribute": lambda model, _: halve_scaling(model),
    "data": lambda model, _: replace_weight(model),
    "values": lambda model, _: model.model.layers[0].input_layernorm.weight.data.mul_(2),
    "module": lambda model, _: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "dense": lambda model, _: model.model.layers[0].mlp.down_proj.weight.data.mul_(3),
    "hook": lambda model, _: model.model.layers[1].mlp.register_forward_hook(lambda module, args, out: out * 0),
    "forward": lambda model, _: setattr(model.model.layers[1].self_attn.o_proj, "forward", lambda x: x),
    "class": lambda _, patch: patch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x),
    "function": lambda _, patch: patch.setattr(modeling_llama, "rotate_half", lambda x: x),
    "config": lambda model, patch: patch.setattr(model.config, "num_hidden_layers", 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_tokens_takes_effect(model, change, monkeypatch):
    cache = DynamicCache(config=model.config)
    step(model, cache, IDS[:, :5]), step(model, cache, IDS[:, 5:6])
    unchanged = step(model, copy.deepcopy(cache), IDS[:, 6:7])
    CHANGES[change](model, monkeypatch)
    with own_code():
        twin = copy.deepcopy(cache)
    found = [step(model, cache, IDS[:, at : at + 1]) for at in (6, 7)]
    with own_code():
        wanted = [step(model, twin, IDS[:, at : at + 1]) for at in (6, 7)]
    assert relative_error(torch.cat(found), torch.cat(wanted)) < 0.01 < relative_error(unchanged, wanted[0]) / 3


def test_a_patch_that_was_there_first_is_called_for_each_token(monkeypatch):
    calls, stock = [], modeling_llama.LlamaRMSNorm.forward
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", lambda self, x: calls.append(1) or stock(self, x))
    model = load(GPTQ, torch.bfloat16)
    generated(model)
    assert len(calls) == STEPS * (2 * model.config.num_hidden_layers + 1)


def test_replay_resumes_after_a_hook_and_after_inner_outputs(model):
    hook = model.model.layers[0].register_forward_hook(lambda *_: None)
    assert not check_same(model)
    hook.remove()
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "return_dict_in_generate": True}
    states = model.generate(IDS, output_hidden_states=True, **options).hidden_states
    assert [len(each) for each in states] == [model.config.num_hidden_layers + 1] * 3
    assert not torch.equal(states[1][1], states[2][1])
    assert check_same(model)[-1] == model.config.num_hidden_layers


@pytest.mark.parametrize("change", ["weight", "module"])
def test_a_change_to_experts_between_two_tokens_takes_effect(change):
    model = load(MOE, torch.bfloat16)
    cache = DynamicCache(config=model.config)
    step(model, cache, IDS[:, :5]), step(model, cache, IDS[:, 5:6])
    unchanged, twin = step(model, copy.deepcopy(cache), IDS[:, 6:7]), copy.deepcopy(cache)
    for expert in model.model.layers[0].mlp.experts.children():
        if hasattr(expert, "down_proj") and change == "weight":
            expert.down_proj.weight.data.mul_(8)
        elif hasattr(expert, "down_proj"):
            expert.down_proj = torch.nn.Sequential(expert.down_proj, torch.nn.Softplus())
    found = step(model, cache, IDS[:, 6:7])
    with own_code():
        assert relative_error(found, step(model, twin, IDS[:, 6:7])) < 0.01 < relative_error(found, unchanged) / 3


def test_a_wrapper_around_a_layer_keeps_what_it_is_given(model):
    class Keeper(torch.nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer, self.kept = layer, []

        def forward(self, x, **kwargs):
            self.kept.append((x.detach(), x.clone()))
            return self.layer(x, **kwargs)

    keeper = model.model.layers[1] = Keeper(model.model.layers[1])
    generated(model)
    assert len(keeper.kept) == STEPS and all(torch.equal(*pair) for pair in keeper.kept)


def test_adapters_are_replayed_and_can_be_switched(model):
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=16)
    plain, adapted = generated(model), get_peft_model(model, config).eval()
    assert check_same(adapted)[-1] == model.config.num_hidden_layers
    first = generated(adapted)
    with adapted.disable_adapter():
        assert relative_error(generated(adapted), plain) < 0.02 < relative_error(first, plain) / 3
    torch.manual_seed(1)
    adapted.add_adapter("other", config)
    adapted.set_adapter("other")
    check_same(adapted.eval())
    assert relative_error(generated(adapted), first) > 0.05
    for module in adapted.modules():
        if hasattr(module, "scale_layer"):
            module.scale_layer(0.5)
    check_same(adapted)


def test_gradients_reach_a_single_token(model):
    cache = DynamicCache(config=model.config)
    step(model, cache, IDS[:, :7])
    model(IDS[:, 7:], past_key_values=cache).logits.sum().backward()
    assert model.model.layers[0].input_layernorm.weight.grad.any()


def test_threads_share_a_model(model):
    prompts, found = [IDS + shift for shift in range(3)], {}
    wanted = [generated(model, ids, 12) for ids in prompts]
    threads = [
        threading.Thread(target=lambda at=at: found.update({at: generated(model, prompts[at], 12)})) for at in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(relative_error(found[at], wanted[at]) < 0.01 for at in range(3))
