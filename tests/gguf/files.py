"""The tiny GGUF files of each architecture, and edited copies of them written by the `gguf` library."""

from pathlib import Path

import gguf
from safetensors.torch import load_file

FOLDER = Path(__file__).parents[1] / "data" / "gguf-architectures"
MODELS = sorted(path.stem for path in FOLDER.glob("*.gguf") if path.stem != "adapter")


def model_file(name):
    return FOLDER / f"{name}.gguf"


def expected(name):
    """`input_ids`, the dense model's `logits` for their second half, and `short_logits` for their first half alone."""
    return load_file(FOLDER / f"{name}.safetensors")


def edited(folder, name, metadata=None, tensors=None, **writer_options):
    """A copy with keys and tensors replaced or added. None removes one."""
    reader = gguf.GGUFReader(model_file(name))
    values = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    values |= metadata or {}
    path = folder / f"{name}.gguf"
    writer = gguf.GGUFWriter(path, values.pop("general.architecture"), **writer_options)
    for key, value in values.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif type(value) is int and value >= 0:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        if tensor.name not in (tensors or {}):
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for key, value in (tensors or {}).items():
        if value is not None:
            writer.add_tensor(key, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(folder.glob(f"{name}*.gguf"))
