"""Opens randomly damaged checkpoints. Each must open or raise CheckpointError, within a cap on time and memory.

A failure names its seed, and `python -m tests.fuzz TARGET --seed SEED --cases 1` repeats it.
"""

import argparse
import json
import os
import resource
import signal
import struct
import tempfile
import traceback
import warnings
from collections import Counter
from functools import partial
from pathlib import Path
from random import Random

from quant_methods.checkpoint import open_checkpoint
from quant_methods.checkpoint.gguf import read_gguf_adapter, read_header
from quant_methods.errors import CheckpointError
from quant_methods.formats import find_weights
from tests.fuzz.mutations import mutate_document, mutate_header

DATA = Path(__file__).parents[1] / "data"
MODELS = sorted(path for path in (DATA / "gguf-architectures").glob("*.gguf") if path.stem != "adapter")
CORPUS = Path(os.environ.get("QX_CORPUS") or DATA / "corpus").absolute()
MEMORY_CAP = 2**31
CPU_SECONDS_CAP = 10


class TooSlow(BaseException):
    """Not an Exception, so that nothing under test can catch it."""


def damaged_gguf(source, folder, random, prefix=""):
    """With the damage aimed at the keys and tensors whose names start with `prefix`."""
    data, header = source.read_bytes(), read_header(source)
    names = [name.encode() for name in (*header.metadata, *header.tensors) if name.startswith(prefix)]
    landmarks = [data.index(struct.pack("<Q", len(name)) + name) + 8 + len(name) for name in names]
    header_size = min(tensor.offset for tensor in header.tensors.values())
    (folder / source.name).write_bytes(mutate_header(data, header_size, landmarks, random))
    return folder / source.name


def open_whole(path):
    find_weights(open_checkpoint(path))


def gguf_case(folder, random):
    source = random.choice(MODELS)
    prefix = random.choice(("", read_header(source).metadata["general.architecture"]))
    return partial(open_whole, damaged_gguf(source, folder, random, prefix))


def tokenizer_case(folder, random):
    from qx import load_tokenizer

    path = damaged_gguf(random.choice(MODELS), folder, random, "tokenizer.")
    return lambda: load_tokenizer(path).encode("the naïve fox")


def adapter_case(folder, random):
    base = open_checkpoint(MODELS[0].with_stem("llama")).config
    return partial(read_gguf_adapter, damaged_gguf(MODELS[0].with_stem("adapter"), folder, random), base)


def config_case(folder, random):
    source = random.choice(sorted(path.parent for path in CORPUS.glob("*/config.json")))
    configs = sorted([source / "config.json", *source.glob("*quant*.json"), *source.glob("*.index.json")])
    chosen = random.choice(configs)
    # A second config would turn most changes into a mere disagreement.
    dropped = [path for path in source.glob("*quant*.json") if path != chosen and random.random() < 0.8]
    for path in source.iterdir():
        if path != chosen and path not in dropped:
            (folder / path.name).symlink_to(path)
    document = json.loads(chosen.read_text())
    for _ in range(random.choice((1, 1, 2, 4))):
        section = document.get("quantization_config")
        mutate_document(section if isinstance(section, dict) and random.random() < 0.7 else document, random)
    text = json.dumps(document).encode()
    (folder / chosen.name).write_bytes(mutate_header(text, len(text), [1], random) if random.random() < 0.1 else text)
    return partial(open_whole, folder)


TARGETS = {"gguf": gguf_case, "config": config_case, "tokenizer": tokenizer_case, "adapter": adapter_case}


def run_case(target, seed):
    with tempfile.TemporaryDirectory() as folder:
        attempt = TARGETS[target](Path(folder), Random(seed))
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_CAP)
        try:
            attempt()
        except CheckpointError:
            return "refused"
        except (Exception, TooSlow):
            print(f"{target} --seed {seed}\n{traceback.format_exc(limit=-3)}")
            return "failed"
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    return "opened"


def give_up(*_):
    raise TooSlow


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+", choices=TARGETS)
    parser.add_argument("--cases", type=int, default=1000, help="for each target")
    parser.add_argument("--seed", type=int, default=Random().randrange(2**32), help="of the first case")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    signal.signal(signal.SIGPROF, give_up)
    warnings.simplefilter("ignore")
    failures = 0
    for target in options.targets:
        outcomes = Counter(run_case(target, options.seed + case) for case in range(options.cases))
        print(json.dumps({"target": target, "seed": options.seed, **outcomes}))
        failures += outcomes["failed"]
    return bool(failures)


if __name__ == "__main__":
    raise SystemExit(main())
