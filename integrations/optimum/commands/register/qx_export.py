"""`optimum-cli export qx`, which is `qx dequantize`. optimum imports every file in this namespace at start-up."""

from argparse import ArgumentParser

from optimum.commands.base import BaseOptimumCLICommand, CommandInfo
from optimum.commands.export.base import ExportCommand

from qx.cli import dequantize
from qx.cli.terminal import exit_status


class QxExportCommand(BaseOptimumCLICommand):
    COMMAND = CommandInfo(name="qx", help="Export a quantized checkpoint, and an adapter, as dense safetensors.")

    @staticmethod
    def parse_args(parser: ArgumentParser) -> None:
        dequantize.add_arguments(parser)

    def run(self) -> None:
        raise SystemExit(exit_status(lambda: dequantize.run(self.args)))


REGISTER_COMMANDS = [(QxExportCommand, ExportCommand)]
