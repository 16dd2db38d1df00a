"""The GPU kernels against torch's dense bfloat16 and int4 products, with tiles to try: python -m benchmarks.gpu"""

from __future__ import annotations

import argparse

import torch
import triton

from quant_methods.kernels.samples import SAMPLES
from quant_methods.kernels.triton import tiles, timing

ROWS = (1, 16, 128, 256, 512, 4096)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS)
    parser.add_argument("--formats", nargs="+", choices=SAMPLES, default=list(timing.DECODE_TARGETS))
    parser.add_argument("--fused-tokens", type=int, default=tiles.FUSED_TOKENS, help="try another switch to cuBLAS")
    parser.add_argument("--tile", type=int, nargs=5, help=f"try one tile for every format: {tiles.Tile._fields}")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU")
    tiles.FUSED_TOKENS = options.fused_tokens
    if options.tile:
        tiles.product_tile = lambda *_: tiles.Tile(*options.tile)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}\n")
    for line in timing.table(torch.device("cuda", 0), timing.LAYERS, options.rows, [timing.INT4, *options.formats]):
        print(line, flush=True)


if __name__ == "__main__":
    main()
