"""Models that GGUF holds only in another form, which computes the same."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from quant_methods.errors import CheckpointError
from quant_methods.families.names import HEAD
from quant_methods.families.spec import Config


class Rewrite(NamedTuple):
    """What becomes of a tensor."""

    name: str
    first_row: int = 0  # those before it are dropped
    factors: Sequence[float] = ()  # one for all rows, or one for each


class Equivalent(NamedTuple):
    config: Config
    rewrites: dict[str, Rewrite]  # by the old names. A tensor without one is dropped


def equivalent(config: Config, names: Collection[str]) -> Equivalent:
    """`names` are those of the checkpoint's tensors. Most models are their own equivalent."""
    rewrite = _BY_MODEL_TYPE.get(str(config.get("model_type")))
    if rewrite is None:
        return Equivalent(config, {name: Rewrite(name) for name in names})
    try:
        return rewrite(config, names)
    except KeyError as error:
        raise CheckpointError(f"config.json lacks {error}, which a GGUF file needs") from None
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise CheckpointError(f"config.json does not describe a {config['model_type']} model: {error}") from error


def _roberta_as_bert(config: Config, names: Collection[str]) -> Equivalent:
    """RoBERTa counts positions from past its padding token, and its classifier starts with BERT's pooler."""
    unused_positions = config.get("pad_token_id", 1) + 1
    is_classifier = "classifier.out_proj.weight" in names
    prefix = "bert." if is_classifier else ""
    rewrites = {}
    for name in names:
        inner = name.removeprefix("roberta.")
        if name.startswith("classifier.dense."):
            rewrites[name] = Rewrite(name.replace("classifier.", "bert.pooler."))
        elif name.startswith("classifier.out_proj."):
            rewrites[name] = Rewrite(name.replace(".out_proj", ""))
        elif inner == "embeddings.position_embeddings.weight":
            rewrites[name] = Rewrite(prefix + inner, first_row=unused_positions)
        elif inner.startswith(("embeddings.", "encoder.")) and not inner.endswith("_ids"):
            rewrites[name] = Rewrite(prefix + inner)
    changes = {
        "model_type": "bert",
        "architectures": ["BertForSequenceClassification" if is_classifier else "BertModel"],
        "max_position_embeddings": config.get("max_position_embeddings", 512) - unused_positions,
    }
    return Equivalent(config | changes, rewrites)


def _falcon_h1_without_multipliers(config: Config, names: Collection[str]) -> Equivalent:
    """Each multiplier goes into the weights next to it, as in llama.cpp's converter."""
    single = ("embedding", "lm_head", "key", "attention_in", "attention_out", "ssm_in", "ssm_out")
    ones = {f"{name}_multiplier": 1.0 for name in single} | {"mlp_multipliers": [1.0] * 2, "ssm_multipliers": [1.0] * 5}
    stated: Config = {key: one if config.get(key) is None else config[key] for key, one in ones.items()}
    embedding, head, key, attention_in, attention_out, ssm_in, ssm_out = (stated[f"{it}_multiplier"] for it in single)
    gate, down = stated["mlp_multipliers"]

    inner = config["mamba_d_ssm"] or int(config["mamba_expand"] * config["hidden_size"])
    states = config["mamba_n_groups"] * config["mamba_d_state"]
    sections = zip((inner, inner, states, states, config["mamba_n_heads"]), stated["ssm_multipliers"], strict=True)
    projected = [factor for rows, factor in sections for _ in range(rows)]

    # A factor on a layer's input leaves its bias alone.
    on_inputs = {"q_proj": attention_in, "k_proj": attention_in, "v_proj": attention_in, "in_proj": ssm_in}
    on_outputs = {"k_proj": [key], "o_proj": [attention_out], "in_proj": projected, "out_proj": [ssm_out]}
    on_outputs |= {"gate_proj": [gate], "down_proj": [down], "embed_tokens": [embedding]}
    if f"{HEAD}.weight" in names:
        on_outputs[HEAD] = [head]
    else:  # the head stays tied to the embedding, and the norm before it makes up the difference
        on_outputs["final_layernorm"] = [head / embedding]

    rewrites = {}
    for name in names:
        *_, module, kind = ("", *name.split("."))
        on_input = on_inputs.get(module, 1.0) if kind == "weight" else 1.0
        factors = [on_input * factor for factor in on_outputs.get(module, [1.0])]
        rewrites[name] = Rewrite(name, factors=() if set(factors) == {1.0} else factors)
    return Equivalent(config | ones, rewrites)


_BY_MODEL_TYPE: dict[str, Callable[[Config, Collection[str]], Equivalent]] = {
    "roberta": _roberta_as_bert,
    "xlm-roberta": _roberta_as_bert,
    "camembert": _roberta_as_bert,
    "falcon_h1": _falcon_h1_without_multipliers,
}
