"""Random damage to a GGUF header and to a JSON document."""

import copy
import struct

EDGES = [0, 1, 2, 3, 7, 8, 9, 31, 32, 64, 255, 2**16, 2**24, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
FLOATS = [0.0, -1.0, 1e-45, 0.5, 1.0, 3e38, float("inf"), float("nan")]
JSON_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 3, 4, 8, 9, 33, 2**31, 2**64, 4.5, 1e308, float("nan"), float("inf")),
    *("", " ", "4", "-1", "TRUE", "none", "²", "\x1b[2J", "\0", "\ud800", "../..", "(", "(a+)+$", "x" * 5000),
    *("gptq", "gptq_v2", "awq", "GEMV", "exl3", "qx", "fp8", "compressed-tensors", "bitsandbytes", "auto-round"),
    *([], [[]], [None], [0, 0], ["4"], {}, {"": None}, {"bits": []}, {".*": {"bits": 3}}, {"-:(": {}}),
]
JSON_KEYS = [
    *("quant_method", "bits", "w_bit", "group_size", "sym", "desc_act", "checkpoint_format", "version", "dynamic"),
    *("zero_point", "text_config", "quantization_config", "model_file_base_name", "weight_block_size", "extra_config"),
]


def mutate_header(data, header_size, landmarks, random):
    """`landmarks` are where names end: types, counts, sizes and values follow, and blind changes rarely hit those."""
    data = bytearray(data)
    for _ in range(random.choice((1, 1, 1, 2, 4))):
        aimed = random.choice(landmarks) + random.choice((-1, 0, 4, 4, 4, 8, 12, 16, 20, 24))
        at = aimed if random.random() < 0.7 else random.randrange(header_size)
        kind = random.randrange(12)
        if kind == 0:
            del data[at : at + random.choice((1, 8, 64, len(data)))]
        elif kind == 1:
            data[at:at] = random.randbytes(random.choice((1, 4, 32)))
        else:
            patch = random.choice(
                (
                    random.randbytes(1),
                    bytes([random.randrange(48)]),
                    struct.pack("<I", random.choice(EDGES) % 2**32),
                    struct.pack("<Q", random.choice(EDGES)),
                    struct.pack("<f", random.choice(FLOATS)),
                )
            )
            data[at : at + len(patch)] = patch
    return bytes(data)


def mutate_document(document, random):
    """Change, drop, respell or add one value somewhere inside, in place."""
    holder = random.choice(list(_containers(document)))
    value = copy.deepcopy(random.choice(JSON_VALUES))

    if isinstance(holder, list):
        at = random.randint(0, len(holder))
        holder[at : at + 1] = random.choice(([], [value]))
    elif not holder or (kind := random.randrange(6)) == 0:
        holder[random.choice(JSON_KEYS)] = value
    else:
        key = random.choice(list(holder))
        old = holder.pop(key)
        if kind == 1:
            holder[key.upper()] = old
        elif kind > 2:
            holder[key] = value


def _containers(value):
    if isinstance(value, dict | list):
        yield value
        for child in value.values() if isinstance(value, dict) else value:
            yield from _containers(child)
