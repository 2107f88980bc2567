"""The command-line arguments that choose workloads, for the tools that count rather than time."""

import argparse
from pathlib import Path

from benchmarks.harness import workload_file
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.settings import PRECISIONS


def parser(
    program: str, description: str, precision: str = "bf16", scale: int = 16
) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        program, description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = made.add_argument
    add("names", nargs="*", metavar="WORKLOAD", help="default: all in the file")
    add("--workloads", type=Path, default=workload_file.STANDARD, metavar="FILE")
    add("--precision", nargs="+", default=[precision], choices=PRECISIONS, help=f"default: {precision}")
    add("--scale", type=positive, default=scale, help=f"multiplies the batch size (default: {scale})")
    return made


def chosen(parser: argparse.ArgumentParser, args: argparse.Namespace) -> dict[str, workload_file.Workload]:
    try:
        return workload_file.select(args.workloads, args.names)
    except BenchmarkError as error:
        parser.error(str(error))


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
