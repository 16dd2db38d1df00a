"""The tensors of the layers that many families share. Names are relative to a block and a layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from quant_methods.families.keys import head_size, key_head_count
from quant_methods.families.spec import Config, Entries, Fused, Shape, Tensor
from quant_methods.families.transforms import ByGroup, Interleave, NegExp, Reshape, RowOrder, Transform

Layer = Callable[[Config, int], Entries]  # from the config and the layer's number
Via = Sequence[Transform]

GATE_UP_DOWN = ("gate_proj", "up_proj", "down_proj")
UP_DOWN = ("", "up_proj", "down_proj")
CHOICE_BIAS = "mlp.gate.e_score_correction_bias"
PRE_NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
ONE_NORM = {"attn_norm": "input_layernorm"}  # where attention and the MLP run side by side
POST_NORMS = {"post_attention_norm": "post_attention_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
# Some architectures file the norm before the MLP under its name in transformers.
PRE_NORMS_AS_NAMED = {"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"}


def weight(stem: str, module: str, shape: Shape, bias: bool = False, via: Via = ()) -> list[Tensor]:
    """A module's weight and, if it has one, its bias. Without a `module`, they are parts of a fused one."""
    tensors = [Tensor(f"{stem}.weight", module and f"{module}.weight", shape, via)]
    if bias:
        rows = [transform for transform in via if isinstance(transform, RowOrder)]
        tensors.append(Tensor(f"{stem}.bias", module and f"{module}.bias", shape[:1], rows))
    return tensors


def fused(parts: Sequence[list[Tensor]], stem: str = "", module: str = "", in_model: bool = False) -> Entries:
    """The weights, and then the biases, of modules that may be held as one."""
    return [
        Fused(tensors, stem and f"{stem}.{kind}", module and f"{module}.{kind}", in_model)
        for kind, tensors in zip(("weight", "bias"), zip(*parts, strict=True), strict=False)
    ]


def norms(config: Config, modules: dict[str, str], bias: bool = False, via: Via = ()) -> Entries:
    """Norms over the model's width, by their stems in the file."""
    shape = (config["hidden_size"],)
    return [tensor for stem, module in modules.items() for tensor in weight(stem, module, shape, bias, via)]


def blocks(config: Config, layer: Layer, layers: str, prefix: str = "blk", count: str = "num_hidden_layers") -> Entries:
    return [
        entry.within(f"{prefix}.{index}.", f"{layers}.{index}.")
        for index in range(config[count])
        for entry in layer(config, index)
    ]


def embeddings(config: Config, embedding: str, head: str = "lm_head") -> Entries:
    """A file without `output` has its head tied."""
    shape = (config["vocab_size"], config["hidden_size"])
    return [*weight("token_embd", embedding, shape), Tensor("output.weight", f"{head}.weight", shape, optional=True)]


def positions(config: Config, module: str) -> Entries:
    return [*weight("position_embd", module, (config["max_position_embeddings"], config["hidden_size"]))]


def label_head(config: Config, module: str) -> Entries:
    """A reranker's head."""
    labels = len(config.get("id2label") or ())
    return [
        Tensor("cls.output.weight", f"{module}.weight", (labels, config["hidden_size"]), optional=True),
        Tensor("cls.output.bias", f"{module}.bias", (labels,), optional=True),
    ]


@dataclass(frozen=True)
class Decoder:
    """All the tensors of a language model: an embedding, its layers, a norm and a head."""

    layer: Layer
    via: Via = ()  # of the last norm
    norm_bias: bool = False
    embedding: str = "model.embed_tokens"
    layers: str = "model.layers"
    norm: str = "model.norm"  # empty if it has no weights
    norm_stem: str = "output_norm"
    head: str = "lm_head"
    extra: Callable[[Config], Entries] = lambda config: []

    def __call__(self, config: Config) -> Entries:
        return [
            *embeddings(config, self.embedding, self.head),
            *norms(config, {self.norm_stem: self.norm} if self.norm else {}, self.norm_bias, self.via),
            *self.extra(config),
            *blocks(config, self.layer, self.layers),
        ]


def encoder(config: Config, layer: Layer, embedding: str, layers: str = "layers") -> Entries:
    """The embedding and the layers of a model without a head."""
    return [
        *weight("token_embd", embedding, (config["vocab_size"], config["hidden_size"])),
        *blocks(config, layer, layers),
    ]


def attention(
    config: Config,
    module: str = "self_attn",
    *,
    interleaved: bool = False,
    bias: bool | None = None,
    output_bias: bool | None = None,
    output: str = "o_proj",
    query_copies: int = 1,
    value_size: int = 0,
    stored_as: str = "",
    in_model: bool = False,
) -> Entries:
    """Query, key, value and output. Biases follow `attention_bias` unless they are given.

    `query_copies` is 2 where each head's queries are followed by its gate. `value_size` is for values of another size
    than keys. With `stored_as`, the one tensor of a file that was converted with --fuse-qkv stays whole, under that
    name; `in_model` says that the model holds it so.
    """
    width, size = config["hidden_size"], head_size(config)
    queries, keys = config["num_attention_heads"] * size, key_head_count(config) * size
    values, results = (count // size * (value_size or size) for count in (keys, queries))
    stated = bool(config.get("attention_bias"))
    bias = stated if bias is None else bias
    via = [Interleave(size)] if interleaved else []
    parts = [
        weight("attn_q", f"{module}.q_proj", (query_copies * queries, width), bias, via),
        weight("attn_k", f"{module}.k_proj", (keys, width), bias, via),
        weight("attn_v", f"{module}.v_proj", (values, width), bias),
    ]
    return [
        *fused(parts, "attn_qkv", stored_as and f"{module}.{stored_as}", in_model),
        *weight("attn_output", f"{module}.{output}", (width, results), stated if output_bias is None else output_bias),
    ]


def joint_attention(config: Config, joint: str, output: str, bias: bool, by_key_head: bool = False) -> Entries:
    """Attention whose queries, keys and values are one matrix. `by_key_head` is their order in transformers."""
    width, size, groups = config["hidden_size"], head_size(config), key_head_count(config)
    via = [ByGroup(groups, (width // groups, size, size))] if by_key_head else []
    return [
        *weight("attn_qkv", joint, (width + 2 * groups * size, width), bias, via),
        *weight("attn_output", output, (width, width), bias),
    ]


def query_key_norms(
    config: Config, modules: str = "self_attn.{}_norm", all_heads: bool = False, via: Via = ()
) -> Entries:
    """Norms of each head, or of all heads together. `modules` has `{}` for q or k."""
    heads = {"q": config["num_attention_heads"], "k": key_head_count(config)}
    sizes = {kind: head_size(config) * (count if all_heads else 1) for kind, count in heads.items()}
    return [Tensor(f"attn_{kind}_norm.weight", f"{modules.format(kind)}.weight", (sizes[kind],), via) for kind in "qk"]


def normed_attention(config: Config, modules: str = "self_attn.{}_norm") -> Entries:
    """A layer's two usual norms, and attention that norms each head's queries and keys."""
    return [*norms(config, PRE_NORMS), *attention(config), *query_key_norms(config, modules)]


def mlp(
    config: Config,
    module: str = "mlp",
    *,
    inner: int = 0,
    names: Sequence[str] = GATE_UP_DOWN,
    bias: bool | None = None,
    suffix: str = "",
) -> Entries:
    """`names` are those of the gate, which may be empty, up and down. `suffix` is `_shexp` for a shared expert."""
    width, inner = config["hidden_size"], inner or config["intermediate_size"]
    bias = bool(config.get("mlp_bias")) if bias is None else bias
    shapes = {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    return [
        tensor
        for (stem, shape), name in zip(shapes.items(), names, strict=True)
        if name
        for tensor in weight(stem + suffix, f"{module}.{name}", shape, bias)
    ]


def gate_up_mlp(config: Config) -> Entries:
    """An MLP whose `ffn_up` holds the gate too."""
    width, inner = config["hidden_size"], config["intermediate_size"]
    return [
        *weight("ffn_up", "mlp.gate_up_proj", (2 * inner, width)),
        *weight("ffn_down", "mlp.down_proj", (width, inner)),
    ]


def joint_mlp(
    config: Config, module: str, inner: int, suffix: str = "", names: Sequence[str] = ("gate_up_proj", "down_proj")
) -> Entries:
    """An MLP whose gate and up are apart in the file, and one layer in the model."""
    width = config["hidden_size"]
    halves = [weight(f"ffn_{kind}{suffix}", "", (inner, width)) for kind in ("gate", "up")]
    return [
        *fused(halves, module=f"{module}.{names[0]}", in_model=True),
        *weight(f"ffn_down{suffix}", f"{module}.{names[1]}", (width, inner)),
    ]


def ungated_mlp(config: Config, up: str, down: str, bias: bool) -> Entries:
    return mlp(config, names=("", up, down), bias=bias)


def shared_expert(config: Config, module: str, inner: int, names: Sequence[str] = GATE_UP_DOWN) -> Entries:
    return mlp(config, module, inner=inner, names=names, suffix="_shexp")


def router(config: Config, module: str = "mlp.gate", bias: bool = False, choice_bias: str = "") -> Entries:
    """`choice_bias` names the tensor that steers the choice of experts, but not their shares."""
    count = config["num_experts"]
    tensors = weight("ffn_gate_inp", module, (count, config["hidden_size"]), bias)
    return [*tensors, Tensor("exp_probs_b.bias", choice_bias, (count,))] if choice_bias else [*tensors]


def experts(
    config: Config, module: str = "mlp.experts", *, inner: int = 0, width: int = 0, gated: bool = True
) -> Entries:
    count, width = config["num_experts"], width or config["hidden_size"]
    inner = inner or config.get("moe_intermediate_size") or config["intermediate_size"]
    gate = weight("ffn_gate_exps", module + ".{}.gate_proj", (count, inner, width))
    up = weight("ffn_up_exps", module + ".{}.up_proj", (count, inner, width))
    down = weight("ffn_down_exps", module + ".{}.down_proj", (count, width, inner))
    return [*fused([gate, up], "ffn_gate_up_exps"), *down] if gated else [*up, *down]


def biased_mixture(config: Config, index: int, gate: str = "mlp.gate", choice_bias: str = CHOICE_BIAS) -> Entries:
    """DeepSeek-V3's: plain MLPs first, then experts and shared ones. `choice_bias` may be empty."""
    if index < config["first_k_dense_replace"]:
        return mlp(config)
    shared = config["moe_intermediate_size"] * config["n_shared_experts"]
    return [
        *router(config, gate, choice_bias=choice_bias),
        *experts(config),
        *shared_expert(config, "mlp.shared_experts", shared),
    ]


def convolution(stem: str, module: str, channels: int, taps: int, bias: bool = False, via: Via = ()) -> Entries:
    """A convolution of each channel by itself, whose middle axis the file drops."""
    kernel = Tensor(f"{stem}.weight", f"{module}.weight", (channels, taps), [*via, Reshape((channels, 1, taps))])
    return [kernel, Tensor(f"{stem}.bias", f"{module}.bias", (channels,), via)] if bias else [kernel]


def mamba(config: Config, module: str) -> Entries:
    """The sizes have Jamba's names."""
    width, rank, states = config["hidden_size"], config["mamba_dt_rank"], config["mamba_d_state"]
    inner, bias = config["mamba_expand"] * width, config["mamba_proj_bias"]
    return [
        *weight("ssm_in", f"{module}.in_proj", (2 * inner, width), bias),
        *convolution("ssm_conv1d", f"{module}.conv1d", inner, config["mamba_d_conv"], config["mamba_conv_bias"]),
        *weight("ssm_x", f"{module}.x_proj", (rank + 2 * states, inner)),
        *weight("ssm_dt", f"{module}.dt_proj", (inner, rank), bias=True),
        Tensor("ssm_a", f"{module}.A_log", (inner, states), [NegExp()]),
        Tensor("ssm_d", f"{module}.D", (inner,)),
        *weight("ssm_out", f"{module}.out_proj", (width, inner), bias),
    ]


def mamba2(config: Config, module: str, has_norm: bool = True) -> Entries:
    """The sizes have Granite's names."""
    width, heads, groups = config["hidden_size"], config["mamba_n_heads"], config["mamba_n_groups"]
    inner = heads * config["mamba_d_head"]
    channels = inner + 2 * groups * config["mamba_d_state"]
    bias = bool(config.get("mamba_proj_bias"))
    norm = Tensor("ssm_norm.weight", f"{module}.norm.weight", (groups, inner // groups), [Reshape((inner,))])
    return [
        *weight("ssm_in", f"{module}.in_proj", (inner + channels + heads, width), bias),
        *convolution("ssm_conv1d", f"{module}.conv1d", channels, config["mamba_d_conv"], config["mamba_conv_bias"]),
        Tensor("ssm_dt.bias", f"{module}.dt_bias", (heads,)),
        Tensor("ssm_a", f"{module}.A_log", (heads, 1), [Reshape((heads,)), NegExp()]),
        Tensor("ssm_d", f"{module}.D", (heads, 1), [Reshape((heads,))]),
        *([norm] if has_norm else []),
        *weight("ssm_out", f"{module}.out_proj", (width, inner), bias),
    ]
