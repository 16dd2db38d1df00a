"""The argument that hands a load to qx."""

from __future__ import annotations

import copy
from typing import Any

from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from qx.transformers import patches

GPTQ_BITS = (2, 3, 4, 8)


@register_quantization_config("qx")
class QxConfig(QuantizationConfigMixin):
    """Pass as `quantization_config` to run a quantized checkpoint, whatever its format, on qx's kernels.

    Args:
        format: "gptq" rounds a dense checkpoint to nearest while it loads. The head and routers stay dense.
        bits: of a rounded weight: 2, 3, 4 or 8. The default is 4.
        group_size: inputs that share a scale, or -1 for a whole row. The default is 128.
        exact: never round 16-bit activations to int8. float32 is always exact.

    Example:
        ```python
        from transformers import AutoModelForCausalLM
        from qx import QxConfig

        model = AutoModelForCausalLM.from_pretrained("model-Q4_K_M.gguf", quantization_config=QxConfig())
        ```
    """

    def __init__(
        self, format: str | None = None, bits: int | None = None, group_size: int | None = None, exact: bool = False
    ) -> None:
        if format not in (None, "gptq"):
            raise ValueError(f'QxConfig rounds to format="gptq" alone, not {format!r}; `qx quantize` writes others')
        if format is None and (bits, group_size) != (None, None):
            raise ValueError('`bits` and `group_size` need format="gptq"; a quantized checkpoint brings its own')
        if format is not None:
            bits = 4 if bits is None else bits
            group_size = 128 if group_size is None else group_size
            if bits not in GPTQ_BITS:
                raise ValueError(f"`bits` is one of {GPTQ_BITS}, not {bits!r}")
            if not isinstance(group_size, int) or (group_size < 1 and group_size != -1):
                raise ValueError(f"`group_size` is positive, or -1 for a whole row, not {group_size!r}")
        self.quant_method = "qx"  # type: ignore[assignment]
        self.format, self.bits, self.group_size, self.exact = format, bits, group_size, bool(exact)
        self.source: dict[str, Any] = {}  # on a loaded model, the checkpoint's own `quantization_config`
        patches.install_for_auto_peft()
        patches.sentence_watcher.start()

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        options = {key: config_dict[key] for key in ("format", "bits", "group_size", "exact") if key in config_dict}
        return super().from_dict(options, return_unused_kwargs, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        """What config.json gets. A loaded model gives its source's, so that it saves as an ordinary checkpoint."""
        return copy.deepcopy(self.source) or {key: value for key, value in vars(self).items() if key != "source"}


def as_qx_config(value: object) -> QxConfig | None:
    """A fresh QxConfig if `value`, a `quantization_config` of any kind, asks for qx."""
    if isinstance(value, QxConfig):
        return QxConfig(value.format, value.bits, value.group_size, value.exact)
    if isinstance(value, dict) and value.get("quant_method") == "qx":
        return QxConfig.from_dict(value)
    return None
