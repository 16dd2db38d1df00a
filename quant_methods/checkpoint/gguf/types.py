"""ggml's tensor types. The `gguf` library has the same table, but lacks the newest types and is slow to import."""

from typing import NamedTuple


class BlockType(NamedTuple):
    name: str
    weights: int  # in a block
    nbytes: int  # of a block


DENSE_TYPES = {0: "float32", 1: "float16", 26: "int32", 30: "bfloat16"}

BLOCK_TYPES = {
    2: BlockType("q4_0", 32, 18),
    3: BlockType("q4_1", 32, 20),
    6: BlockType("q5_0", 32, 22),
    7: BlockType("q5_1", 32, 24),
    8: BlockType("q8_0", 32, 34),
    10: BlockType("q2_k", 256, 84),
    11: BlockType("q3_k", 256, 110),
    12: BlockType("q4_k", 256, 144),
    13: BlockType("q5_k", 256, 176),
    14: BlockType("q6_k", 256, 210),
    16: BlockType("iq2_xxs", 256, 66),
    17: BlockType("iq2_xs", 256, 74),
    18: BlockType("iq3_xxs", 256, 98),
    19: BlockType("iq1_s", 256, 50),
    20: BlockType("iq4_nl", 32, 18),
    21: BlockType("iq3_s", 256, 110),
    22: BlockType("iq2_s", 256, 82),
    23: BlockType("iq4_xs", 256, 136),
    29: BlockType("iq1_m", 256, 56),
    34: BlockType("tq1_0", 256, 54),
    35: BlockType("tq2_0", 256, 66),
    39: BlockType("mxfp4", 32, 17),
    40: BlockType("nvfp4", 64, 36),
    41: BlockType("q1_0", 128, 18),
    42: BlockType("q2_0", 64, 18),
    43: BlockType("f8_e4m3", 1, 1),
}
