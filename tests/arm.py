"""`pytest --arm CPU` builds every kernel and routine for that Arm processor, and runs it under qemu.

Python and torch stay on this machine, so the tests and their references are the usual ones. Each call's
tensors and settings are copied to memory that is shared with `arm.cpp`, and the tensors are copied back.
"""

import contextlib
import ctypes
import mmap
import shutil
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import agspeed_oss._ops  # noqa: F401  (its modules are patched)
from agspeed_oss._compiler.ir.formulas import Operation, apply
from agspeed_oss._compiler.routine import BoundRoutine
from agspeed_oss._support import toolchain
from agspeed_oss._support.errors import CompileError
from agspeed_oss._targets.cpu import binaries

TRIPLE = "aarch64-linux-gnu"
SHARED_BYTES = 1 << 31  # only what is used takes memory


@contextlib.contextmanager
def emulated(processor, folder):
    if missing := [tool for tool in (f"{TRIPLE}-g++", "qemu-aarch64") if not shutil.which(tool)]:
        pytest.exit(f"--arm needs {' and '.join(missing)}: install g++-{TRIPLE} and qemu-user", 2)
    guest = Guest(processor, folder)
    cross = SimpleNamespace(
        native_flags=lambda: [f"-mcpu={processor}", *(f for f in toolchain.native_flags() if f[:2] != "-m")],
        compile_library=compile_library,
        identity=lambda: str(compiler()),
        processor=lambda: processor,
    )
    natively = binaries.in_passes
    with contextlib.ExitStack() as stack:
        stack.callback(guest.close)
        stack.enter_context(mock.patch.multiple(binaries, toolchain=cross, _opened=partial(Library, guest)))
        for name, module in [*sys.modules.items()]:
            if name.startswith("agspeed_oss.") and vars(module).get("in_passes") is natively:
                stack.enter_context(mock.patch.object(module, "in_passes", guest.in_passes))
        yield guest


def compiler():
    native = toolchain.compiler()[0]
    return [native, f"--target={TRIPLE}"] if "clang" in native else [f"{TRIPLE}-g++"]


def compile_library(sources, output, flags):
    command = [*compiler(), "-shared", "-fPIC", *sources, *flags, "-o", output]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise CompileError(done.stderr[:4000])


class Library:
    def __init__(self, guest, path):
        self._guest, self._path = guest, path

    def __getitem__(self, name):
        return Function(self._guest, self._path, name)

    __getattr__ = __getitem__


class Function:
    def __init__(self, guest, path, name):
        self.guest, self.path, self.name = guest, path, name

    def __call__(self, reference):
        """Calls it as a routine is asked to prepare a structure without pointers."""
        structure = reference._obj
        with self.guest.turn():
            answer = self.guest.call(self, placed := self.guest.place_structure(structure), 0, 0)[0]
            ctypes.memmove(reference, self.guest.ours(placed), ctypes.sizeof(structure))
        return answer


class Guest:
    def __init__(self, processor, folder):
        program, shared = folder / "guest", folder / "shared"
        source = Path(__file__).with_suffix(".cpp")
        subprocess.run([f"{TRIPLE}-g++", source, "-pthread", "-ldl", "-o", program], check=True)
        with shared.open("w+b") as file:
            file.truncate(SHARED_BYTES)
            self._memory = mmap.mmap(file.fileno(), SHARED_BYTES)
        self._command = ["qemu-aarch64", "-cpu", processor, "-L", f"/usr/{TRIPLE}", program, shared]
        self._here = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._lock, self._process, self.calls = threading.Lock(), None, 0

    def close(self):
        if self._process:
            self._process.kill()
            self._process.communicate()
        self._process = None

    @contextlib.contextmanager
    def turn(self):
        with self._lock:
            if not self._process:  # a crash fails one test
                pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
                self._process = subprocess.Popen(self._command, text=True, **pipes)
                self._there = int(self._process.stdout.readline())
            self._used = 0
            yield

    def call(self, function, *addresses):
        print(function.name, *addresses, function.path, file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            self.close()
            pytest.fail(f"{function.name} crashed under qemu")
        self.calls += 1
        return [*map(int, answer.split())]

    def place(self, address, size):
        """Copies our bytes, or zeros, with their alignment. Returns their address in the guest."""
        start = -(-self._used // 64) * 64 + (address or 0) % 64
        self._used = start + size
        assert self._used <= SHARED_BYTES
        if address:
            ctypes.memmove(self._here + start, address, size)
        else:
            ctypes.memset(self._here + start, 0, size)
        return self._there + start

    def place_array(self, array):
        return self.place(ctypes.addressof(array), ctypes.sizeof(array))

    def place_structure(self, structure):
        """Copies the structure, with the arrays that it points to."""
        placed, arrays = self.place_array(structure), arrays_in(structure._objects)
        for offset in pointer_offsets(type(structure)):
            pointer = ctypes.c_void_p.from_address(self.ours(placed) + offset)
            if pointer.value:
                pointer.value = self.place_array(arrays[pointer.value])
        return placed

    def ours(self, address):
        return address - self._there + self._here

    def in_passes(self, passes, complaints=()):
        return lambda sizes: BoundRoutine(partial(self._run, passes, complaints, sizes))

    def _run(self, passes, complaints, known, tensors):
        sizes = {storage.data_ptr(): storage.nbytes() for storage in (t.untyped_storage() for t in tensors)}
        with self.turn():
            placed = {start: self.place(start, size) for start, size in sizes.items()}
            addresses = [
                placed[t.untyped_storage().data_ptr()] + t.storage_offset() * t.itemsize for t in tensors
            ]
            for function, prepare, settings, positions in passes:
                pointers = [0 if n is None else addresses[n] for n in positions]
                array = self.place_array((ctypes.c_uint64 * len(pointers))(*pointers))
                filled = self.place_structure(settings)
                for offset, formula in settings.blanks.items():
                    ctypes.c_int64.from_address(self.ours(filled) + offset).value = evaluated(formula, known)
                scratch = self.place(None, self.call(prepare, filled, 0, 0)[0])
                check, culprit = self.call(function, array, filled, scratch)
                if check:
                    complaint = complaints[check - 1]
                    raise complaint.error(complaint.about(culprit, known(complaint.size)))
            for start, size in sizes.items():
                now = ctypes.string_at(self.ours(placed[start]), size)
                if size and ctypes.string_at(start, size) != now:
                    ctypes.memmove(start, now, size)


def evaluated(formula, sizes):
    if isinstance(formula, Operation):
        return apply(formula.operator, evaluated(formula.left, sizes), evaluated(formula.right, sizes))
    return sizes(formula)


def pointer_offsets(kind):
    if issubclass(kind, ctypes._Pointer):
        return [0]
    if issubclass(kind, ctypes.Array):
        parts = [(n * ctypes.sizeof(kind._type_), kind._type_) for n in range(kind._length_)]
    else:
        fields = (field for base in kind.__mro__ for field in vars(base).get("_fields_", ()))
        parts = [(getattr(kind, name).offset, field) for name, field in fields]
    return [start + offset for start, part in parts for offset in pointer_offsets(part)]


def arrays_in(kept):
    """Returns the arrays that a structure keeps alive, by address."""
    if isinstance(kept, ctypes.Array):
        return {ctypes.addressof(kept): kept}
    parts = kept.values() if isinstance(kept, dict) else kept if isinstance(kept, tuple) else ()
    return {address: array for part in parts for address, array in arrays_in(part).items()}
