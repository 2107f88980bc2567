"""Parses the command-line arguments that several commands share, such as those that choose workloads."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace, RawDescriptionHelpFormatter
from pathlib import Path

from benchmarks.harness import workload_file
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.settings import PRECISIONS


def command_parser(program: str, description: str) -> ArgumentParser:
    return ArgumentParser(program, description=description, formatter_class=RawDescriptionHelpFormatter)


def parser(program: str, description: str, precision: str = "bf16", scale: int = 16) -> ArgumentParser:
    made = command_parser(program, description)
    add = made.add_argument
    add("names", nargs="*", metavar="WORKLOAD", help="default: all in the file")
    add("--workloads", type=Path, default=workload_file.STANDARD, metavar="FILE")
    add("--precision", nargs="+", default=[precision], choices=PRECISIONS, help=f"default: {precision}")
    add("--scale", type=positive, default=scale, help=f"multiplies the batch size (default: {scale})")
    return made


def chosen(parser: ArgumentParser, args: Namespace) -> dict[str, workload_file.Workload]:
    try:
        return workload_file.select(args.workloads, args.names)
    except BenchmarkError as error:
        parser.error(str(error))


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
