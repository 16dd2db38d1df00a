"""What an entry for a projector is made of. Like a family, it works from GGUF and to it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from quant_methods.families.spec import Config, Entries, Setting

# Where a language model's own names start, and where they lie in the image model's checkpoints.
NESTED = {"model": "model.language_model"}
WRAPPED = {"model": "language_model.model", "lm_head": "language_model.lm_head"}


@dataclass(frozen=True)
class Projector:
    """One `clip.projector_type`, with a language model, as one model type of transformers.

    Its keys are named without `clip.`. They are read into one config, with the names that `tower.py` uses for sizes.
    """

    gguf: str
    architectures: tuple[str, ...]  # of the language model's file
    model_type: str
    model_class: str
    vision_type: str
    keys: Sequence[Setting]
    tensors: Callable[[Config], Entries]
    processor: Callable[[Config], Config]  # processor_config.json
    tokens: dict[str, str]  # the text of each token whose id config.json holds
    optional_tokens: dict[str, str] = field(default_factory=dict)
    appended_token: str = ""  # one of `tokens` that may be missing, as the model needs no embedding for it
    tokenizer_roles: dict[str, str] = field(default_factory=dict)  # what the processor asks its tokenizer for
    embedded_tokens: dict[str, str] = field(default_factory=dict)  # tensors that repeat the embedding of such an id
    outer: tuple[str, ...] = ()  # settings that belong in the model's config, and not in the tower's
    renames: dict[str, str] = field(default_factory=dict)
    prefixes: dict[str, str] = field(default_factory=lambda: NESTED)
    text_module: str = "model.language_model"  # in the loaded model
    text_types: tuple[str, str] | None = None  # the language model's type alone and here, if they differ
    nest: Callable[[Config], Config] = dict  # the language model's config, as the image model needs it
    unnest: Callable[[Config], Config] = dict
    type_key: str = "projector_type"

    def joined_config(self, text: Config, settings: Config, ids: Config) -> Config:
        inner = {key: value for key, value in self.nest(text).items() if key not in ("architectures", "dtype")}
        tower = {self.renames.get(key, key): value for key, value in settings.items() if key not in self.outer}
        return {
            "architectures": [self.model_class],
            "dtype": text["dtype"],
            "model_type": self.model_type,
            "tie_word_embeddings": text["tie_word_embeddings"],
            "text_config": inner | ({"model_type": self.text_types[1]} if self.text_types else {}),
            "vision_config": tower | {"model_type": self.vision_type},
            **{key: settings[key] for key in self.outer},
            **ids,
        }

    def text_config(self, config: Config) -> Config:
        """The language model's config when it is loaded alone."""
        return self.unnest(config["text_config"]) | ({"model_type": self.text_types[0]} if self.text_types else {})

    def settings(self, config: Config) -> Config:
        tower = config["vision_config"]
        common = {key: tower[own] for key, own in self.renames.items() if own in tower}
        outer = {key: config[key] for key in self.outer if key in config}
        return {"out_hidden_size": config["text_config"]["hidden_size"]} | tower | common | outer

    def module_name(self, name: str) -> str:
        """Of a module of the language model, once the image model is loaded."""
        return self.text_module + name.removeprefix("model") if name.startswith("model.") else name

    def joined_name(self, name: str) -> str:
        """Of a tensor of the language model."""
        first, _, rest = name.partition(".")
        return f"{self.prefixes.get(first, first)}.{rest}"
