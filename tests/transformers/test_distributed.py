"""Two real processes. Each test starts this file as a script on both."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed

from qx import QxConfig
from tests.corpus import corpus_folder, relative_error
from tests.transformers.helpers import (
    ARCHITECTURES,
    GGUF,
    GPTQ,
    IDS,
    MOE,
    ROUND,
    load,
    logits,
    packed_names,
    tiny_dense,
)

pytestmark = pytest.mark.slow


def tensor_parallel(folder):
    if distributed.get_rank() == 0:
        tiny_dense(folder / "tied", "llama", tie_word_embeddings=True, attention_bias=True, intermediate_size=160)
    distributed.barrier()
    sources = [GPTQ, MOE, GGUF, "awq-gemm-g32-qwen2-bias", "exl3-qwen2-bias-3bpw-mul1", ARCHITECTURES / "phi3.gguf"]
    cases = [(source, {}) for source in (*sources, ARCHITECTURES / "gemma2.gguf")] + [(folder / "tied", ROUND)]
    for source, settings in cases:
        whole = load(source, settings=QxConfig(**settings))
        model = load(source, settings=QxConfig(**settings), tp_plan="auto")
        assert relative_error(logits(model), logits(whole)) < 1e-4, source
        assert relative_error(model(IDS).logits, logits(whole)) < 1e-4, source  # autograd takes another path
        held = [sum(m.get_submodule(name).packed.nbytes for name in packed_names(m)) for m in (model, whole)]
        assert held[0] < 0.9 * held[1], source
    shortcuts = load(GPTQ, torch.float16, tp_plan="auto")
    assert relative_error(logits(shortcuts), logits(load(GPTQ))) < 0.02
    with pytest.raises(NotImplementedError, match="saving"):
        model.save_pretrained(folder / "saved")
    with pytest.raises(NotImplementedError, match="adapters"):
        model.load_adapter(str(corpus_folder("lora-r8-all-linear")))


def data_parallel(folder):
    from tests.transformers.test_lora import EXPERTS, with_lora

    batches = IDS.view(2, 2, 1, 2)  # step, rank, row, token: so few that some experts get none
    for source, targets in (GGUF, "all-linear"), (MOE, EXPERTS):
        alone, model = (with_lora(load(source), targets).train() for _ in range(2))
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        for step in batches:
            ids = step[distributed.get_rank()]
            wrapped(ids, labels=ids).loss.backward()
            alone(step[:, 0], labels=step[:, 0]).loss.backward()
        grads = [torch.cat([p.grad.flatten() for p in m.parameters() if p.requires_grad]) for m in (model, alone)]
        assert relative_error(*grads) < 1e-4, source


def fully_sharded(folder):
    from torch.distributed.fsdp import fully_shard

    from tests.transformers.test_lora import with_lora

    for source in GPTQ, ARCHITECTURES / "gemma3.gguf":
        alone, model = (with_lora(load(source)).train() for _ in range(2))
        mesh = distributed.init_device_mesh("cpu", (2,))
        for module in (*model.model.model.layers, model):
            fully_shard(module, mesh=mesh)
        batch = IDS.view(2, 1, 4)
        model(batch[distributed.get_rank()], labels=batch[distributed.get_rank()]).loss.backward()
        alone(batch[:, 0], labels=batch[:, 0]).loss.backward()
        sharded = torch.cat([p.grad.full_tensor().flatten() for p in model.parameters() if p.requires_grad])
        whole = torch.cat([p.grad.flatten() for p in alone.parameters() if p.requires_grad])
        assert relative_error(sharded, whole) < 1e-4, source
    mixed_precision()


def mixed_precision():
    """float32 adapters, gathered as bfloat16. The cast must leave the packed bytes alone."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    from tests.transformers.test_lora import with_lora

    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    mesh, batch = distributed.init_device_mesh("cpu", (2,)), IDS.view(2, 1, 4)
    for source, dtype in (GPTQ, torch.float32), (ARCHITECTURES / "gemma3.gguf", torch.bfloat16):
        alone, model = (with_lora(load(source, dtype)).train() for _ in range(2))
        for parameter in alone.parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.data.bfloat16()
        for module in (*model.model.model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
        output = model(batch[distributed.get_rank()], labels=batch[distributed.get_rank()])
        assert output.logits.dtype == torch.bfloat16
        output.loss.backward()
        for ids in batch:
            (alone(ids, labels=ids).loss / 2).backward()
        sharded = torch.cat([p.grad.full_tensor().flatten() for p in model.parameters() if p.requires_grad])
        whole = torch.cat([p.grad.flatten() for p in alone.parameters() if p.requires_grad])
        assert sharded.dtype == torch.float32
        assert relative_error(sharded, whole) < 0.02, (source, relative_error(sharded, whole))


@pytest.mark.parametrize("job", [tensor_parallel, data_parallel, fully_sharded])
def test_two_ranks_match_one(job, tmp_path):
    shared = {"WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    shared |= {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}  # loopback
    command = [sys.executable, "-m", __name__, job.__name__, tmp_path]
    ranks = [subprocess.Popen(command, env=os.environ | shared | {"RANK": r, "LOCAL_RANK": r}) for r in "01"]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    scratch = Path(sys.argv[2])
    distributed.init_process_group("gloo", f"file://{scratch}/store", rank=int(os.environ["RANK"]), world_size=2)
    globals()[sys.argv[1]](scratch)
    distributed.destroy_process_group()
