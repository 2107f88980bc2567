"""What the import contracts cannot see: who asks for the device, and who uses torch's private modules."""

import re
from pathlib import Path

import agspeed_oss

PACKAGE = Path(agspeed_oss.__file__).parent


def lines_matching(pattern, outside):
    return [
        f"{path.relative_to(PACKAGE)}: {line.strip()}"
        for path in PACKAGE.rglob("*.py")
        if not path.relative_to(PACKAGE).as_posix().startswith(outside)
        for line in path.read_text().splitlines()
        if re.search(pattern, line)
    ]


def test_only_targets_and_ops_ask_which_device_it_is():
    asks = r'\.is_(cpu|cuda)\b|(==|!=| in) \(?"(cpu|cuda)"|version\.hip|'
    asks += r"torch\.cuda\.(is_|current_|synchronize)"
    assert lines_matching(asks, outside=("_targets", "_ops")) == []
    assert lines_matching(asks, outside=())


def test_torchs_private_modules_are_reached_from_one_place():
    private = r"\btorch\.(\w+\.)*_(C|dynamo|functorch|guards|inductor|decomp|prims\w*|subclasses)\b"
    assert lines_matching(private, outside=("_torch", "_step/capture")) == []
    assert lines_matching(private, outside=())
