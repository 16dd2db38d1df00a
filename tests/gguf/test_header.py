import os
import re
import shutil
import struct
import subprocess
import sys

import gguf
import numpy
import pytest

from quant_methods.checkpoint.gguf import header as limits
from quant_methods.checkpoint.gguf import read_header
from quant_methods.checkpoint.gguf.types import BLOCK_TYPES
from quant_methods.errors import CheckpointError
from tests.gguf.files import edited, model_file
from tests.gguf.raw import array_key, container, key, tensor


@pytest.mark.parametrize("name", ["llama", "llama-dense", "mixtral", "gpt2-dense", "adapter"])
def test_header_agrees_with_the_gguf_library(name):
    header, peer = read_header(model_file(name)), gguf.GGUFReader(model_file(name))
    fields = {key: field.contents() for key, field in peer.fields.items() if not key.startswith("GGUF.")}
    assert list(header.metadata) == list(fields)
    for name, wanted in fields.items():
        value = header.metadata[name]
        if isinstance(wanted, float):
            assert numpy.float32(value) == wanted
        else:
            assert (list(value) if isinstance(wanted, list) else value) == wanted
    assert [(t.name, t.type, t.shape, t.offset, t.nbytes) for t in header.tensors.values()] == [
        (t.name, t.tensor_type, tuple(t.shape[::-1]), t.data_offset, t.n_bytes) for t in peer.tensors
    ]


def test_block_sizes_agree_with_the_gguf_library():
    theirs = {int(kind): (kind.name.lower(), *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    shared = theirs.keys() & BLOCK_TYPES.keys()
    assert len(shared) >= 21
    assert {kind: tuple(BLOCK_TYPES[kind]) for kind in shared} == {kind: theirs[kind] for kind in shared}


def test_opening_imports_neither_torch_nor_gguf():
    code = (
        "import sys; from quant_methods.checkpoint import open_checkpoint; open_checkpoint(sys.argv[1]);"
        "print([name for name in ('torch', 'gguf', 'numpy') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code, model_file("llama")], text=True) == "[]\n"


DAMAGED = {
    "it is empty": b"",
    "not a GGUF file": b"PK\x03\x04" + bytes(100),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
    "of version 1": container(version=1),
    "big-endian": container(version=3 << 24),
    f"tensors; the limit is {limits.MAX_TENSORS}": container(counts=(2**60, 0)),
    f"keys; the limit is {limits.MAX_KEYS}": container(counts=(0, 2**60)),
    f"bytes; the limit is {limits.MAX_NAME_BYTES}": container([key(b"k" * 2000, 0, b"\0")]),
    f"items; the limit is {limits.MAX_ARRAY_ITEMS}": container([array_key(8, 2**62)]),
    "key list is an array of arrays": container([array_key(9, 1, struct.pack("<IQ", 9, 1) * 10_000)]),
    "end in key list": container([array_key(8, 2, struct.pack("<Q", 2**64 - 1))]),
    "end in key text": container([key(b"text", 8, struct.pack("<Q", 2**40))]),
    "key k has the unknown value type 13": container([key(b"k", 13, b"")]),
    "key k appears twice": container([key(b"k", 0, b"\0")] * 2),
    r"not plain text: '\x1b[2J'": container([key(b"\x1b[2J", 0, b"\0")]),
    "general.alignment is 0": container([key(b"general.alignment", 4, bytes(4))]),
    "must be a power of two": container([key(b"general.alignment", 0, b"\x18")]),
    "tensor a appears twice": container(tensors=[tensor(), tensor(offset=128)]),
    "tensor a has 5 dimensions": container(tensors=[tensor(sizes=(1,) * 5)]),
    "tensor a is empty": container(tensors=[tensor(sizes=(32, 0))]),
    "tensor a has ggml type 31": container(tensors=[tensor(kind=31)]),
    "rows of 32, but Q4_K comes in blocks of 256": container(tensors=[tensor(kind=12)]),
    "tensor b overlaps tensor a": container(tensors=[tensor(), tensor(b"b", offset=96)]),
    "tensor b starts 32 bytes after the end of tensor a": container(tensors=[tensor(), tensor(b"b", offset=160)]),
    "end in tensor a": container(tensors=[tensor(sizes=(2**63, 2**63))]),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_damage_is_named(cause, tmp_path):
    path = tmp_path / "damaged.gguf"
    path.write_bytes(DAMAGED[cause])
    with pytest.raises(CheckpointError, match=rf"damaged\.gguf.*{re.escape(cause)}"):
        read_header(path)


def test_an_oversized_header_is_refused_unread(tmp_path):
    path = tmp_path / "sparse.gguf"
    path.write_bytes(container([key(b"text", 8, struct.pack("<Q", limits.MAX_HEADER_BYTES))]))
    os.truncate(path, 2 * limits.MAX_HEADER_BYTES)
    with pytest.raises(CheckpointError, match="key text takes the header past its limit"):
        read_header(path)


def test_truncation_anywhere_is_noticed(tmp_path):
    path = shutil.copyfile(model_file("llama"), tmp_path / "cut.gguf")
    for size in range(path.stat().st_size - 1, 4, -211):
        os.truncate(path, size)
        with pytest.raises(CheckpointError, match=r"cut\.gguf is truncated"):
            read_header(path)


def contents(path):
    return {name: info.stored().read().tolist() for name, info in read_header(path).tensors.items()}


def test_other_alignments_are_followed(tmp_path):
    assert contents(edited(tmp_path, "llama", {"general.alignment": 4096})) == contents(model_file("llama"))


@pytest.fixture
def splits(tmp_path):
    edited(tmp_path, "llama", split_max_tensors=12, small_first_shard=True)
    return sorted(tmp_path.iterdir())


def test_any_split_opens_the_whole(splits):
    assert len(splits) == 3
    for path in splits:
        assert read_header(path).metadata["general.architecture"] == "llama"
        assert contents(path) == contents(model_file("llama"))


def test_splits_are_found_beside_a_link_as_in_the_hub_cache(splits, tmp_path):
    for index, path in enumerate(splits):
        path.symlink_to(path.rename(tmp_path / f"blob{index}"))
    assert contents(splits[0]) == contents(model_file("llama"))


def test_a_missing_split_is_named(splits):
    splits[2].unlink()
    with pytest.raises(CheckpointError, match=r"llama-00003-of-00003\.gguf is missing"):
        read_header(splits[0])


def test_a_misplaced_split_is_refused(splits):
    shutil.copyfile(splits[1], splits[2])
    with pytest.raises(CheckpointError, match=r"00003\.gguf: split\.no is 1, but must be 2"):
        read_header(splits[0])


def test_a_renamed_split_is_refused(splits, tmp_path):
    with pytest.raises(CheckpointError, match="is one of 3 splits, but is not named like"):
        read_header(splits[0].rename(tmp_path / "model.gguf"))
