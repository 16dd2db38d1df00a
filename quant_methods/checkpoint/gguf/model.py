"""A GGUF model as the safetensors checkpoint that transformers would expect."""

from __future__ import annotations

from quant_methods.checkpoint.contents import QX_FORMAT, Checkpoint
from quant_methods.checkpoint.gguf.config import GgufFile, read_architecture, read_config
from quant_methods.checkpoint.gguf.key_parameters import read_key_parameters
from quant_methods.checkpoint.gguf.mmproj import open_mmproj_header
from quant_methods.checkpoint.gguf.parts import open_header
from quant_methods.checkpoint.gguf.projector import read_tower, with_tower
from quant_methods.checkpoint.gguf.reading import read_tensors
from quant_methods.checkpoint.gguf.vocabulary import generation_config, special_token_ids
from quant_methods.checkpoint.location import Location


def open_gguf(location: Location, file_name: str, mmproj_file: str | None = None) -> Checkpoint:
    """The language model or, with a file that `find_mmproj` gives, the image model."""
    header = open_header(location, file_name)
    file = GgufFile(header, read_architecture(header))
    family, config = read_config(file)
    tensors = read_tensors(file, family.tensors(config), family.unused, family.model_class)
    tensors |= read_key_parameters(file, family)
    config |= special_token_ids(header.metadata, config["vocab_size"])
    generation = generation_config(header.metadata, config["vocab_size"])
    if "decoder_start_token_id" in config:
        generation["decoder_start_token_id"] = config["decoder_start_token_id"]
    text = Checkpoint(family.with_own_names(config), dict(QX_FORMAT), tensors, generation, from_gguf=True)
    if mmproj_file is None:
        return text
    return with_tower(text, read_tower(open_mmproj_header(location, mmproj_file), header), header)
