"""Runs a training script optimized, checks an installation of agspeed_oss, and manages its cache."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from agspeed_oss._check import doctor
from agspeed_oss._run import run
from agspeed_oss._support import cache
from agspeed_oss._support.options import Options


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m agspeed_oss", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    running = commands.add_parser("run", help="run a script as python would, and optimize all that it trains")
    running.add_argument("--report", type=Path, metavar="FILE", help="a .json or .html file for the report")
    running.add_argument("-m", dest="is_a_module", action="store_true", help="SCRIPT is the name of a module")
    running.add_argument("script", metavar="SCRIPT [ARGS]", nargs=argparse.PARSER)
    commands.add_parser("doctor", help="check versions, compiler and devices, and run a real kernel")
    managing = commands.add_parser(
        "cache", help="show or clear the cache of kernels, traces and tuning results"
    )
    managing.add_argument("action", choices=["info", "clear"])
    arguments = parser.parse_args(argv)
    if arguments.command == "doctor":
        return 0 if doctor.examine() else 1
    try:
        if arguments.command == "run":
            run(["-m"] * arguments.is_a_module + arguments.script, arguments.report)
        directory = Options.read().cache_directory or cache.default_directory()
        entries = cache.entries_in(directory)
        contents = f"{len(entries)} files, {sum(entry.size for entry in entries) / 2**20:.1f} MB"
        if arguments.action == "clear":
            cache.clear(directory)
            print(f"{directory}: removed {contents}")
        else:
            print(f"{directory}: {contents} of at most {cache.SIZE_LIMIT >> 20} MB")
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
