"""Runs an unedited script so that all it trains is optimized: `python -m agspeed_oss run`.

This process is replaced by a plain `python`, so arguments, `__main__`, signals and the exit status are as
ever, and the script still imports torch itself. `site/sitecustomize.py`, which goes on `PYTHONPATH`, then
calls `activate` in that process and in each Python worker that it starts.
"""

from __future__ import annotations

import atexit
import json
import os
import sys
from pathlib import Path
from typing import NoReturn

from agspeed_oss._check.report import Report, report
from agspeed_oss._frontend.everything import Everything, optimize_all
from agspeed_oss._support import affinity, logs, ranks
from agspeed_oss._support.options import Options
from agspeed_oss._support.record import Record

_REPORT = "AGSPEED_RUN_REPORT"


def run(python_arguments: list[str], report_file: Path | None) -> NoReturn:
    Options.read()  # a bad variable is better refused now than in the first step
    if report_file:
        if report_file.suffix not in (".json", ".html"):
            raise ValueError(f"the report's name must end in .json or .html, and {report_file} does not")
        if ranks.is_first():
            _write(Report(Record.merged([])), report_file)
        os.environ[_REPORT] = str(report_file.absolute())
    paths = str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    affinity.restore()
    os.execv(sys.executable, [sys.executable, *_python_flags(), *python_arguments])


def _python_flags() -> list[str]:
    """Returns those before `-m agspeed_oss`, such as torchrun's `-u`. They may be joined, as in `-um`."""
    *words, module = sys.orig_argv[1 : 1 - len(sys.argv)]
    joined = (module if module.startswith("-") else words.pop()).partition("m")[0]
    return words if joined == "-" else [*words, joined]


def activate() -> None:
    if not Everything.current:
        optimize_all()
    assert Everything.current
    Everything.current.after_search = _save_report  # a killed process never gets to exit
    atexit.register(_save_report)


def _save_report() -> None:
    """A worker that has trained nothing leaves the file to the one that has."""
    path = os.environ.get(_REPORT)
    if path and ranks.is_first() and Everything.current and Everything.current.record.decisions:
        try:
            _write(report(), Path(path))
        except OSError as error:  # training matters more than its report
            logs.announce(f"the report could not be written: {error}")


def _write(found: Report, path: Path) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    if path.suffix == ".json":
        partial.write_text(json.dumps(found.to_dict(), indent=1))
    else:
        found.save(partial)
    partial.replace(path)
