"""Which layers of a model keep keys and values for each token, by the many ways in which configs say so."""

from __future__ import annotations

from quant_methods.families.spec import Config

# Kinds of layer whose state does not grow with the text.
_WITHOUT_KEYS = ("linear_attention", "mamba", "conv", "recurrent", "mlp", "moe")


def caching_layers(config: Config, layers: int) -> list[Config]:
    """For each such layer, the config with that layer's own sizes. Empty if those would not tell the cache's size."""
    is_compressed = "compress_rates" in config or "compress_ratios" in config
    if is_compressed or config.get("v_head_dim") not in (None, config.get("head_dim")):
        return []
    shared, overrides = config.get("num_kv_shared_layers"), config.get("per_layer_config")
    own = overrides if isinstance(overrides, dict) else {}
    own = {str(index).lstrip("0"): sizes for index, sizes in own.items() if isinstance(sizes, dict)}
    owners = range(layers - shared if type(shared) is int and shared > 0 else layers)
    return [config | own.get(str(index).lstrip("0"), {}) for index in owners if _attends(config, index)]


def _attends(config: Config, index: int) -> bool:
    for key in "layer_types", "layers_block_type":
        if isinstance(kinds := config.get(key), list) and index < len(kinds):
            return kinds[index] not in _WITHOUT_KEYS
    for key in "attn_layer_indices", "full_attn_idxs":
        if isinstance(indices := config.get(key), list):
            return index in indices
    if isinstance(pattern := config.get("hybrid_override_pattern"), str):
        return pattern[index : index + 1] == "*"
    if type(period := config.get("attn_layer_period")) is int and period > 0:
        return index % period == config.get("attn_layer_offset")
    if type(interval := config.get("full_attention_interval")) is int and interval > 0:
        return (index + 1) % interval == 0
    return True
