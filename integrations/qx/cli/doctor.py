"""`qx doctor`: what is installed, and whether the kernels give the right numbers on this machine."""

from __future__ import annotations

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gpu",
        action="store_true",
        help="check every GPU kernel, capture a CUDA graph and time the products, as a report to paste into a bug",
    )


def run(args: argparse.Namespace) -> None:
    if args.gpu:
        from qx.cli.doctor_gpu import examine
    else:
        from qx.cli.doctor_host import examine

    examine()
