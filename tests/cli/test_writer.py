import json
import random
import resource

import pytest
import torch
from safetensors.torch import load_file

from quant_methods.checkpoint.writing.writer import Blocks, CheckpointWriter


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "config.json").write_text("{}")
    return tmp_path / "source"


def writer_for(source, out=None, **options):
    return CheckpointWriter(out or source.parent / "out", sources=[source], **{"job": {}, "nbytes": 0, **options})


def read(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def random_tensors(seed, count=40):
    draw = random.Random(seed)
    dtypes = [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64]
    shapes = [[draw.randrange(9) for _ in range(draw.randrange(4))] for _ in range(count)]
    values = [torch.randint(9, shape, generator=torch.manual_seed(seed)) for shape in shapes]
    return {f"é.{index}": value.to(draw.choice(dtypes)) for index, value in enumerate(values)}


@pytest.mark.parametrize("seed", range(5))
def test_interrupted_writes_resume_to_the_same_aligned_tensors(source, seed):
    tensors, out = random_tensors(seed), source.parent / "out"

    def dies_midway():
        yield torch.ones(64)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), writer_for(source, max_shard_size=700) as writer:
        for name in list(tensors)[:17]:
            writer.add({name: tensors[name]})
        writer.add({"lost": torch.ones(3), "cut": Blocks("float32", (128,), dies_midway())})
    assert not out.exists()
    with writer_for(source, max_shard_size=700) as writer:
        assert [name in writer for name in tensors] == [True] * 17 + [False] * 23
        writer.add({name: tensor for name, tensor in tensors.items() if name not in writer})
        writer.commit({"a": 1})

    torch.testing.assert_close(read(out), tensors, rtol=0, atol=0)
    assert all(tensor.data_ptr() % tensor.element_size() == 0 for tensor in read(out).values())
    index = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert all(name in load_file(out / index[name]) for name in tensors)
    assert sorted(path.name for path in source.parent.iterdir()) == ["out", "source"]


def test_more_tensors_than_a_header_holds(source):
    tensors = {f"{'long.' * 40}{index}": torch.tensor([index]) for index in range(600)}
    with writer_for(source) as writer:
        writer.add(tensors)
        writer.commit({})
    torch.testing.assert_close(read(writer.out), tensors)


@pytest.mark.parametrize("change", ["job", "source", "lost bytes"])
def test_stale_work_is_not_resumed(source, change):
    with writer_for(source) as writer:
        writer.add({"a": torch.ones(4)})
    if change == "source":
        (source / "config.json").write_text("{ }")
    if change == "lost bytes":
        next(source.parent.rglob("*.body")).write_bytes(b"")
    with writer_for(source, job={"bits": 3} if change == "job" else {}) as writer:
        assert "a" not in writer


def test_force_replaces_the_checkpoint_only_when_done_and_keeps_other_files(source):
    with writer_for(source, max_shard_size=8) as writer:
        writer.add({"old": torch.ones(4), "older": torch.ones(4)})
        writer.commit({})
    (writer.out / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="--force"):
        writer_for(source)
    with writer_for(source, force=True) as writer:
        writer.add({"new": torch.ones(4)})
        assert set(read(writer.out)) == {"old", "older"}
        writer.commit({})
    assert sorted(path.name for path in writer.out.iterdir()) == ["config.json", "model.safetensors", "notes.txt"]


def test_the_source_is_never_the_destination(source):
    (source.parent / "link").symlink_to(source)
    for out in source, source.parent / "link":
        with pytest.raises(FileExistsError, match="holds the source"):
            writer_for(source, out, force=True)


def test_two_runs_cannot_share_a_destination(source):
    with writer_for(source), pytest.raises(FileExistsError, match="another run"):
        writer_for(source)


def test_space_is_checked_first(source):
    with pytest.raises(OSError, match=r"needs 1,000,000,000.03 GB more"):
        writer_for(source, nbytes=10**18)
    assert list(source.parent.iterdir()) == [source]


def test_a_disk_that_fills_loses_nothing(source):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    tensors = {"small": torch.ones(4), "large": torch.ones(2**23)}
    with pytest.raises(OSError, match="the same command resumes"), writer_for(source) as writer:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
        try:
            for name, tensor in tensors.items():
                writer.add({name: tensor})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with writer_for(source) as writer:
        writer.add({"large": tensors["large"]})
        writer.commit({})
    torch.testing.assert_close(read(writer.out), tensors)
