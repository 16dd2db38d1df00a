"""Settings: the kinds of link between GGUF's keys and transformers' config, and those that many families share."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from quant_methods.checkpoint.contents import MAX_EXPERTS
from quant_methods.families.spec import Config, File, Keys, without

KEY_HEADS = "attention.head_count_kv"
WINDOW = "attention.sliding_window"
WINDOW_PATTERN = "attention.sliding_window_pattern"
INDEXER_TYPES = "attention.indexer.types"
SOFTMAX, SIGMOID, ROOT_OF_SOFTPLUS = 1, 2, 4  # values of `expert_gating_func`


@dataclass(frozen=True)
class Key:
    """One key that is one value of the config."""

    gguf: str
    name: str
    kind: type = int  # int, float or bool
    default: Any = None  # a value, or a function of the config so far. Without one the key is needed.
    minimum: int = 1  # of an integer
    maximum: int = 2**31 - 1
    writes_default: bool = False  # for a key that llama.cpp needs, and a config may leave out

    def read(self, file: File, config: Config) -> Config:
        default = self._default(config)
        if self.kind is int:
            return {self.name: file.integer(self.gguf, default, minimum=self.minimum, maximum=self.maximum)}
        if self.kind is bool:
            return {self.name: file.flag(self.gguf, default)}
        return {self.name: file.number(self.gguf, default)}

    def write(self, config: Config) -> Keys:
        if config.get(self.name) is None and self.default is not None:
            return {self.gguf: self.kind(self._default(config))} if self.writes_default else {}
        return {self.gguf: self.kind(config[self.name])}

    def _default(self, config: Config) -> Any:
        return self.default(config) if callable(self.default) else self.default


@dataclass(frozen=True)
class Switch:
    """A key whose 0 turns something off, which is None in the config."""

    gguf: str
    name: str
    kind: type = int
    default: float = 0

    def read(self, file: File, config: Config) -> Config:
        value = Key(self.gguf, self.name, self.kind, self.default, minimum=0).read(file, config)[self.name]
        return {self.name: value or None}

    def write(self, config: Config) -> Keys:
        value = config.get(self.name) or 0
        return {self.gguf: self.kind(value)} if value or self.default else {}


@dataclass(frozen=True)
class Choice:
    """A key with a few known values, each of which stands for one of the config's. The first is the default."""

    gguf: str
    name: str
    values: dict[Any, str]

    def read(self, file: File, config: Config) -> Config:
        default = next(iter(self.values))
        found = file.text(self.gguf, default) if isinstance(default, str) else file.integer(self.gguf, default)
        if found not in self.values:
            raise file.error(self.gguf, f"qx knows only {', '.join(map(str, self.values))}")
        return {self.name: self.values[found]}

    def write(self, config: Config) -> Keys:
        stored = {value: key for key, value in self.values.items()}
        return {self.gguf: stored[config[self.name]]} if config[self.name] in stored else {}


@dataclass(frozen=True)
class Fixed:
    """A value for which GGUF has no key. A config with another cannot be written."""

    name: str
    value: Any  # or a function of the config so far

    def read(self, file: File, config: Config) -> Config:
        return {self.name: self.value(config) if callable(self.value) else self.value}

    def write(self, config: Config) -> Keys:
        return {}


@dataclass(frozen=True)
class Required:
    """A key that transformers' model can follow at one value only. It may be absent."""

    gguf: str
    value: Any  # or a function of the config

    def read(self, file: File, config: Config) -> Config:
        value = self.write(config)[self.gguf]
        found = Key(self.gguf, "found", type(value), value, minimum=0).read(file, config)["found"]
        if not (math.isclose(found, value, rel_tol=1e-6) if type(value) is float else found == value):
            raise file.error(self.gguf, f"must be {value} for this model in transformers")
        return {}

    def write(self, config: Config) -> Keys:
        return {self.gguf: self.value(config) if callable(self.value) else self.value}


class Bias:
    """Whether some layers have biases, which only the tensors tell."""

    def __init__(self, name: str, *stems: str) -> None:
        self.name, self.stems = name, stems

    def read(self, file: File, config: Config) -> Config:
        blocks = {stem: file.first_block_with(f"{stem}.weight") for stem in self.stems}
        return {self.name: any(file.has_tensor(f"blk.{block}.{stem}.bias") for stem, block in blocks.items())}

    def write(self, config: Config) -> Keys:
        return {}


@dataclass(frozen=True)
class Has:
    """Whether any block has a tensor."""

    name: str
    tensor: str

    def read(self, file: File, config: Config) -> Config:
        return {self.name: file.first_block_with(self.tensor) is not None}

    def write(self, config: Config) -> Keys:
        return {}


@dataclass(frozen=True)
class Rule:
    """A pair of functions, for what the other kinds cannot say."""

    reader: Callable[[File, Config], Config]
    writer: Callable[[Config], Keys] = lambda config: {}

    def read(self, file: File, config: Config) -> Config:
        return self.reader(file, config)

    def write(self, config: Config) -> Keys:
        return self.writer(config)


@dataclass(frozen=True)
class Heads:
    """Attention's heads. With `other_layers`, a layer with no key heads is of that type."""

    other_layers: str = ""

    def read(self, file: File, config: Config) -> Config:
        width = config["hidden_size"]
        heads = file.integer("attention.head_count", maximum=width)
        found: Config = {"num_attention_heads": heads}
        if self.other_layers:
            counts = file.per_layer(KEY_HEADS, heads)
            found["layer_types"] = ["full_attention" if count else self.other_layers for count in counts]
            key_heads = only_value(file, KEY_HEADS, [count for count in counts if count], heads)
        else:
            key_heads = file.integer(KEY_HEADS, heads)
        if heads % key_heads:
            raise file.error(KEY_HEADS, f"must divide the {heads} heads")
        size = file.integer("attention.key_length", width // heads)
        Required("attention.value_length", size).read(file, config)
        return found | {"num_key_value_heads": key_heads, "head_dim": size}

    def write(self, config: Config) -> Keys:
        key_heads = key_head_count(config)
        keys: Keys = {"attention.head_count": config["num_attention_heads"], KEY_HEADS: key_heads}
        if self.other_layers:
            keys[KEY_HEADS] = array("i", [key_heads * (kind == "full_attention") for kind in config["layer_types"]])
        return keys | {"attention.key_length": head_size(config), "attention.value_length": head_size(config)}


@dataclass(frozen=True)
class EvenHeads:
    """Heads that divide the width, in a model that has no setting for their size."""

    grouped: bool = False  # several may share their keys and values

    def read(self, file: File, config: Config) -> Config:
        found = Heads().read(file, config)
        heads, width = found["num_attention_heads"], config["hidden_size"]
        if width % heads:
            raise file.error("attention.head_count", f"must divide the width of {width}")
        Required("attention.key_length", width // heads).read(file, config)
        if self.grouped:
            return without(found, "head_dim")
        Required(KEY_HEADS, heads).read(file, config)
        return {"num_attention_heads": heads}

    def write(self, config: Config) -> Keys:
        key_heads = {KEY_HEADS: key_head_count(config)} if self.grouped else {}
        return {"attention.head_count": config["num_attention_heads"], **key_heads}


@dataclass(frozen=True)
class SomeLayersAttend:
    """Attention's heads, in a hybrid whose config places them by other means than `layer_types`."""

    place: Callable[[File, list[int]], Config]  # from the numbers of the layers that attend
    attends: Callable[[Config, int], bool]

    def read(self, file: File, config: Config) -> Config:
        found = Heads("other").read(file, config)
        attending = [index for index, kind in enumerate(found["layer_types"]) if kind != "other"]
        return without(found, "layer_types") | self.place(file, attending)

    def write(self, config: Config) -> Keys:
        layers = range(config["num_hidden_layers"])
        kinds = ["full_attention" if self.attends(config, index) else "other" for index in layers]
        return Heads("other").write(config | {"layer_types": kinds})


@dataclass(frozen=True)
class EitherEpsilon:
    """The converter picks the key by the config's name for the value, not by the kind of norm."""

    name: str

    def read(self, file: File, config: Config) -> Config:
        key = RMS_EPSILON.gguf if file.has_key(RMS_EPSILON.gguf) else LAYER_NORM_EPSILON.gguf
        return {self.name: file.number(key)}

    def write(self, config: Config) -> Keys:
        return dict.fromkeys((RMS_EPSILON.gguf, LAYER_NORM_EPSILON.gguf), float(config[self.name]))


@dataclass(frozen=True)
class SlidingLayers:
    """The window, and which layers use it. Unless the file says, every `period`-th layer sees the whole context."""

    period: int
    default_window: int = 0
    full_first: bool = False  # a period starts with its full layer, and does not end with it
    may_be_none: bool = False  # the model takes None for no window. Others need a number.

    def read(self, file: File, config: Config) -> Config:
        window = file.integer(WINDOW, self.default_window, minimum=0)
        if file.is_array(WINDOW_PATTERN):
            slides = file.per_layer(WINDOW_PATTERN)
        else:
            period = file.integer(WINDOW_PATTERN, self.period)
            slides = [(index + (not self.full_first)) % period for index in range(file.layers)]
        return {
            "sliding_window": window or (None if self.may_be_none else config["max_position_embeddings"]),
            "layer_types": ["sliding_attention" if window and slide else "full_attention" for slide in slides],
        }

    def write(self, config: Config) -> Keys:
        if config["sliding_window"] is None:
            return {}
        slides = [kind == "sliding_attention" for kind in config["layer_types"]]
        if not any(slides) and config["sliding_window"] == config["max_position_embeddings"]:
            return {WINDOW: 0}  # llama.cpp aborts on a window that no layer uses
        return {WINDOW: config["sliding_window"], WINDOW_PATTERN: array("I", slides)}


def head_size(config: Config) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def key_head_count(config: Config) -> int:
    return config.get("num_key_value_heads") or config["num_attention_heads"]


def all_but_every(period: int, layers: int) -> list[int]:
    """1 for each layer, but 0 for the last of each period."""
    return [int((index + 1) % period != 0) for index in range(layers)]


def with_dense_count(config: Config) -> Config:
    """For a config that only lists the kind of each layer's MLP."""
    return config | {"first_k_dense_replace": config["mlp_layer_types"].count("dense")}


def only_value(file: File, key: str, values: list[int], default: int) -> int:
    """The value that some layers share, as transformers has one for them all."""
    if len(set(values)) > 1:
        raise file.error(key, "transformers needs the same value in all layers of a kind")
    return values[0] if values else default


def _read_experts(file: File, config: Config) -> Config:
    count = file.integer("expert_count", maximum=MAX_EXPERTS // file.layers)
    return {"num_experts": count, "num_experts_per_tok": file.integer("expert_used_count", maximum=count)}


def _read_optional_experts(file: File, config: Config) -> Config:
    return _read_experts(file, config) if has_experts(file) else {"num_experts": 0, "num_experts_per_tok": 0}


def _write_experts(config: Config) -> Keys:
    count = config.get("num_experts") or 0
    return {"expert_count": count, "expert_used_count": count and config["num_experts_per_tok"]}


def has_experts(file: File) -> bool:
    return file.integer("expert_count", 0, minimum=0) > 0


def _read_expert_groups(file: File, config: Config) -> Config:
    groups = file.integer("expert_group_count", 1, minimum=0, maximum=config["num_experts"]) or 1
    if config["num_experts"] % groups:
        raise file.error("expert_group_count", f"must divide the {config['num_experts']} experts")
    return {"n_group": groups, "topk_group": file.integer("expert_group_used_count", 1, minimum=0, maximum=groups) or 1}


def _write_expert_groups(config: Config) -> Keys:
    return {"expert_group_count": config.get("n_group") or 1, "expert_group_used_count": config.get("topk_group") or 1}


def _read_labels(file: File, config: Config) -> Config:
    if not file.has_tensor("cls.output.weight"):
        return {}
    shape = file.shape("cls.output.weight")
    labels = [f"LABEL_{index}" for index in range(shape[0] if len(shape) == 2 else 1)]
    if file.has_key("classifier.output_labels"):
        labels = file.texts("classifier.output_labels")
    return {"id2label": {str(index): label for index, label in enumerate(labels)}}


def _write_labels(config: Config) -> Keys:
    return {"classifier.output_labels": list(config["id2label"].values())} if config.get("pooling_type") == RANK else {}


LAYERS = Rule(
    lambda file, config: {"num_hidden_layers": file.layers},
    lambda config: {"block_count": config["num_hidden_layers"]},
)
VOCABULARY = Rule(
    lambda file, config: {
        "vocab_size": file.shape("token_embd.weight")[0],
        "tie_word_embeddings": not file.has_tensor("output.weight"),
    },
    lambda config: {"vocab_size": config["vocab_size"]},
)
WIDTH = Key("embedding_length", "hidden_size")
HEAD_COUNT = Key("attention.head_count", "num_attention_heads")
CONTEXT = Key("context_length", "max_position_embeddings")
FEED_FORWARD = Key("feed_forward_length", "intermediate_size")
RMS_EPSILON = Key("attention.layer_norm_rms_epsilon", "rms_norm_eps", float)
LAYER_NORM_EPSILON = Key("attention.layer_norm_epsilon", "layer_norm_eps", float)
SILU = Fixed("hidden_act", "silu")
BIDIRECTIONAL = Required("attention.causal", False)
CLAMP = Switch("attention.clamp_kqv", "clip_qkv", float)
SIZES = (LAYERS, VOCABULARY, WIDTH, CONTEXT)
DECODER = (*SIZES, Heads(), FEED_FORWARD, RMS_EPSILON, SILU)

ATTENTION_BIAS = Bias("attention_bias", "attn_q", "attn_k", "attn_v", "attn_qkv", "attn_output")
MLP_BIAS = Bias("mlp_bias", "ffn_gate", "ffn_up", "ffn_down")
ONE_WINDOW = Switch(WINDOW, "sliding_window")
INDEXER_SIZES = (
    Key("attention.indexer.head_count", "index_n_heads"),
    Key("attention.indexer.key_length", "index_head_dim"),
)
INDEXER = (*INDEXER_SIZES, Key("attention.indexer.top_k", "index_topk"))

EXPERTS = Rule(_read_experts, _write_experts)
OPTIONAL_EXPERTS = Rule(_read_optional_experts, _write_experts)
EXPERT_WIDTH = Key("expert_feed_forward_length", "moe_intermediate_size")
DENSE_LAYERS = Key("leading_dense_block_count", "first_k_dense_replace", default=0, minimum=0)
SHARED_EXPERTS = Key("expert_shared_count", "n_shared_experts")
MIXTURE = (EXPERTS, EXPERT_WIDTH, DENSE_LAYERS, SHARED_EXPERTS)  # the sizes of `parts.biased_mixture`
EXPERT_GROUPS = Rule(_read_expert_groups, _write_expert_groups)
# Some configs also list the kind of each layer's MLP, and go by the list.
MLP_KINDS = Fixed(
    "mlp_layer_types",
    lambda config: [
        "dense" if index < config["first_k_dense_replace"] else "sparse" for index in range(config["num_hidden_layers"])
    ],
)
ROUTED_SCALE = Key("expert_weights_scale", "routed_scaling_factor", float, 1.0)
# Whether the chosen experts' shares are scaled to add up to 1, where llama.cpp goes by the architecture.
NORMALIZED_SHARES = (Fixed("norm_topk_prob", True), Required("expert_weights_norm", True))
RAW_SHARES = (Fixed("norm_topk_prob", False), Required("expert_weights_norm", False))
NORMALIZED_SIGMOID = (Required("expert_gating_func", SIGMOID), Required("expert_weights_norm", True))
SHARED_EXPERTS_WIDTH = Required(
    "expert_shared_feed_forward_length", lambda config: config["moe_intermediate_size"] * config["n_shared_experts"]
)
EXPERTS_AS_WIDE_AS_MLP = Required("expert_feed_forward_length", lambda config: config["intermediate_size"])
# DeepSeek-V3's router: sigmoid scores, a bias that only steers the choice, groups of experts and a scale.
BIASED_ROUTER = (
    Required("expert_gating_func", SIGMOID),
    EXPERT_GROUPS,
    ROUTED_SCALE,
    Key("expert_weights_norm", "norm_topk_prob", bool, False),
)

# A reranker has a head that scores the text. Its labels, and how llama.cpp pools, are kept for writing back.
RANK = 4
POOLING = Rule(
    lambda file, config: (
        Key("pooling_type", "pooling_type", minimum=0).read(file, config) if file.has_key("pooling_type") else {}
    ),
    lambda config: {"pooling_type": config["pooling_type"]} if type(config.get("pooling_type")) is int else {},
)
LABELS = Rule(_read_labels, _write_labels)


def reranker_class(name: str) -> Rule:
    """An encoder whose file has a head that scores is of this class, so that an export keeps the head."""
    return Rule(lambda file, config: {"architectures": [name]} if file.has_tensor("cls.output.weight") else {})


def value_heads(heads: str, size: str) -> Rule:
    """A recurrent layer's heads and their size, under these names. The file has their count and total width."""

    def read(file: File, config: Config) -> Config:
        count, inner = file.integer("ssm.time_step_rank"), file.integer("ssm.inner_size")
        if inner % count:
            raise file.error("ssm.time_step_rank", f"must divide ssm.inner_size, {inner}")
        if count % file.integer("ssm.group_count"):
            raise file.error("ssm.group_count", f"must divide the {count} heads")
        return {heads: count, size: inner // count}

    def write(config: Config) -> Keys:
        return {"ssm.time_step_rank": config[heads], "ssm.inner_size": config[heads] * config[size]}

    return Rule(read, write)


def norms_mamba_groups(config: Config) -> str | None:
    """For `Family.needs_transformers`. Older releases norm all of Mamba 2's groups as one."""
    has_mamba = set(config.get("layer_types") or ()) != {"full_attention"}
    return "5.23" if has_mamba and config["mamba_n_groups"] > 1 else None


def _read_expansion(file: File, config: Config) -> Config:
    inner, width = file.integer("ssm.inner_size"), config["hidden_size"]
    if inner % width:
        raise file.error("ssm.inner_size", f"transformers needs a multiple of the width, {width}")
    return {"mamba_expand": inner // width}


MAMBA_EXPANSION = Rule(
    _read_expansion, lambda config: {"ssm.inner_size": config["mamba_expand"] * config["hidden_size"]}
)
MAMBA_SIZES = (
    Key("ssm.state_size", "mamba_d_state"),
    Key("ssm.conv_kernel", "mamba_d_conv"),
    Bias("mamba_conv_bias", "ssm_conv1d"),
    Bias("mamba_proj_bias", "ssm_in"),
)
MAMBA = (*MAMBA_SIZES, MAMBA_EXPANSION, Key("ssm.time_step_rank", "mamba_dt_rank"))
MAMBA2 = (*MAMBA_SIZES, value_heads("mamba_n_heads", "mamba_d_head"), Key("ssm.group_count", "mamba_n_groups"))
