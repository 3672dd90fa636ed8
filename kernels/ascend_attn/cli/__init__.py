"""The `ascend-attn` command. Each module here is a subcommand, with `add_arguments` and `run`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

_COMMANDS = {
    "demo": "run flash and int8 attention on a model's tensors, and print their errors",
    "doctor": "check the installation, and say how to mend it",
    "check": "test and time the kernels on this device, and write a report",
    "compile-check": "compile the shipped Ascend configs, with no NPU",
    "model": "print modelled Ascend times and load balance",
    "tune": "search for the fastest configs, and save them",
}


class UsageError(Exception):
    """Something that the user can mend. It is shown without a traceback."""


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="ascend-attn", description="Attention for Ascend NPUs.")
    commands = parser.add_subparsers(dest="command", required=True)
    parsers = {
        name: commands.add_parser(name, help=text, description=text)
        for name, text in _COMMANDS.items()
    }
    if not argv or argv[0] not in parsers:
        parser.parse_args(argv)

    # Only the chosen command is imported: `doctor` has to run where torch or Triton cannot.
    try:
        command = importlib.import_module(f"{__name__}.{argv[0].replace('-', '_')}")
    except Exception as error:
        print(f"ascend-attn: {error}\n`ascend-attn doctor` says how to mend it.", file=sys.stderr)
        return 2
    command.add_arguments(parsers[argv[0]])
    arguments = parser.parse_args(argv)
    try:
        return int(command.run(arguments))
    except UsageError as error:
        print(f"ascend-attn {argv[0]}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"\nascend-attn {argv[0]}: interrupted", file=sys.stderr)
        return 130
