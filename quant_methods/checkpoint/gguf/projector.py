"""An mmproj file, read by the table of projectors, as the rest of an image model."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from quant_methods.checkpoint.contents import MAX_LAYERS, Checkpoint
from quant_methods.checkpoint.gguf.config import GgufFile, read_architecture, read_config
from quant_methods.checkpoint.gguf.header import Header
from quant_methods.checkpoint.gguf.reading import read_tensors
from quant_methods.checkpoint.gguf.vocabulary import TOKENS
from quant_methods.checkpoint.tensors import StoredTensor
from quant_methods.errors import CheckpointError
from quant_methods.families.projectors import PROJECTORS, Projector, projectors_for
from quant_methods.families.projectors.tower import COLOURS
from quant_methods.families.spec import Config

ARCHITECTURE = "clip"
STATISTICS = ("image_mean", "image_std")
# The tower for sound, which some files hold too, is left out.
UNUSED_KEYS = ("audio.", "has_audio_encoder", "has_text_encoder", "has_llava_projector", "has_qwen2vl_merger")
UNUSED_TENSORS = ("a.", "mm.a.")
_SWAPPED = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}


class ProjectorFile(GgufFile):
    """A tower may have no layers, and never has any that predict tokens."""

    def __init__(self, header: Header) -> None:
        self.header, self.metadata, self.architecture = header, header.metadata, ARCHITECTURE
        self.read_tensors = set()
        self.blocks = self.layers = self.metadata.integer("clip.vision.block_count", minimum=0, maximum=MAX_LAYERS)


@dataclass(frozen=True)
class Tower:
    """What an mmproj file holds."""

    header: Header
    projector: Projector
    settings: Config
    tensors: dict[str, StoredTensor]


def read_tower(header: Header, text: Header) -> Tower:
    """`text` is the language model's header. A projector that cannot be that model's is refused."""
    architecture = read_architecture(text)
    kind = _projector_type(header)
    projector = next((found for found in projectors_for(architecture) if found.gguf == kind), None)
    if projector is None:
        raise _foreign(header, text, f"a {kind} projector does not go with the architecture {architecture}")
    tower = read_as(projector, header)
    config = read_config(GgufFile(text, architecture))[1]
    width, deep = tower.settings["out_hidden_size"], len(tower.settings.get("deepstack_visual_indexes", ()))
    if width != config["hidden_size"]:
        raise _foreign(header, text, f"it gives {width} values a token, and that model takes {config['hidden_size']}")
    if deep != config.get("deepstack_layers", 0):
        wanted = config.get("deepstack_layers", 0)
        raise _foreign(header, text, f"it has {deep} deepstack layers, and that model takes {wanted}")
    token_ids(tower, text)
    return tower


def read_as(projector: Projector, header: Header) -> Tower:
    file = ProjectorFile(_with_todays_names(header))
    settings = file.read_settings(projector.keys, {name: _statistic(file, name) for name in STATISTICS})
    file.refuse_unread_keys((*UNUSED_KEYS, "has_vision_encoder", "projector_type", "vision.projector_type"))
    unused = (*UNUSED_TENSORS, *projector.embedded_tokens)
    tensors = read_tensors(file, projector.tensors(settings), unused, projector.model_class)
    return Tower(file.header, projector, settings, tensors)


def with_tower(checkpoint: Checkpoint, tower: Tower, text: Header) -> Checkpoint:
    """The image model, from the checkpoint of its language model."""
    config = tower.projector.joined_config(checkpoint.config, tower.settings, token_ids(tower, text))
    tensors = {tower.projector.joined_name(name): tensor for name, tensor in checkpoint.tensors.items()}
    return replace(checkpoint, config=config, tensors=tensors | tower.tensors)


def token_ids(tower: Tower, text: Header) -> dict[str, int]:
    projector, tokens = tower.projector, list(text.metadata.strings(TOKENS))
    wanted = projector.tokens | projector.optional_tokens
    ids = {key: tokens.index(token) for key, token in wanted.items() if token in tokens}
    if projector.appended_token:
        ids.setdefault(projector.appended_token, len(tokens))
    missing = [token for key, token in projector.tokens.items() if key not in ids]
    if missing:
        raise _foreign(tower.header, text, f"that model's vocabulary lacks {', '.join(missing)}")
    return ids


def _projector_type(header: Header) -> str:
    metadata = header.metadata
    if metadata.text("general.architecture") != ARCHITECTURE:
        raise metadata.error("general.architecture", f"an mmproj file has {ARCHITECTURE!r}")
    if not metadata.flag("clip.has_vision_encoder", False):
        raise CheckpointError(f"{header.path} has no vision encoder")
    key = "clip.vision.projector_type" if "clip.vision.projector_type" in metadata else "clip.projector_type"
    known = sorted({projector.gguf for projector in PROJECTORS})
    if metadata.text(key) not in known:
        raise metadata.error(key, f"qx reads only these projectors: {', '.join(known)}")
    return metadata.text(key)


def _foreign(header: Header, text: Header, cause: str) -> CheckpointError:
    return CheckpointError(f"{header.path} belongs to another model than {text.path.name}: {cause}")


def _statistic(file: GgufFile, name: str) -> list[float]:
    """Each colour's mean or deviation, as the short decimal that it was made from."""
    import numpy as np

    values = [float(str(np.float32(value))) for value in file.metadata.numbers(f"clip.vision.{name}", COLOURS)]
    if not all(map(math.isfinite, values)) or (name == "image_std" and min(values) <= 0):
        raise file.error(f"vision.{name}", "must be finite, and a deviation above 0")
    return values


def _with_todays_names(header: Header) -> Header:
    """Old converters gave each of an MLP's two layers the other's name. The shapes tell."""
    down, width = header.tensors.get("v.blk.0.ffn_down.weight"), header.metadata.get("clip.vision.embedding_length")
    if down is None or down.shape[0] == width or down.shape[-1] != width:
        return header
    tensors = {}
    for name, info in header.tensors.items():
        swapped = ".".join(_SWAPPED.get(part, part) for part in name.split("."))
        tensors[swapped if name.startswith("v.blk.") else name] = info
    return replace(header, tensors=tensors)
