"""The disk cache, the compiler driver, and the loader of the C++ extension that stands on both."""

import ctypes
import errno
import multiprocessing
import os
import shutil
import signal
import stat
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from agspeed_oss import _extension
from agspeed_oss._support import cache as caching
from agspeed_oss._support import locks, toolchain
from agspeed_oss._support.cache import Cache, digest
from agspeed_oss._support.errors import CompileError

fork = multiprocessing.get_context("fork")


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache")


def writer(content):
    return lambda path: path.write_bytes(content)


def must_not_build(path):
    pytest.fail("built an entry that the cache should have had")


def age(directory, seconds):
    for path in directory.rglob("*"):
        then = path.stat().st_mtime - seconds
        os.utime(path, (then, then))


def test_digest_is_stable_and_keeps_parts_apart():
    assert digest("a", 1) == "b343590635d7675badd5d692cccaf176"
    assert len({digest("ab", "c"), digest("a", "bc"), digest("abc")}) == 3


def test_open_gives_one_cache_per_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert Cache.open(None) is Cache.open(tmp_path / "agspeed_oss")
    assert Cache.open(None) is not Cache.open(tmp_path / "other")


def test_an_artifact_is_built_once_and_is_private(cache):
    path = cache.artifact("../key", ".so", writer(b"code"))
    assert Cache(cache.directory).artifact("../key", ".so", must_not_build) == path
    assert path.read_bytes() == b"code"
    assert path.parent.parent == cache.directory
    modes = [stat.S_IMODE(p.stat().st_mode) for p in (cache.directory, path.parent, path)]
    assert modes == [0o700, 0o700, 0o600]


@pytest.mark.parametrize("damaged", [b"", b"co", b"c0de"])
def test_a_damaged_artifact_is_rebuilt(cache, damaged):
    cache.artifact("key", ".so", writer(b"code")).write_bytes(damaged)
    assert cache.artifact("key", ".so", writer(b"code")).read_bytes() == b"code"


def test_another_format_version_is_not_read(cache, monkeypatch):
    cache.store("key", {"tile": 8})
    monkeypatch.setattr(caching, "FORMAT_VERSION", caching.FORMAT_VERSION + 1)
    assert Cache(cache.directory).load("key") is None


@pytest.mark.parametrize("error", [CompileError, KeyboardInterrupt])
def test_a_failed_build_leaves_no_entry(cache, error):
    def fail(path):
        path.write_bytes(b"half")
        raise error

    with pytest.raises(error):
        cache.artifact("key", ".so", fail)
    assert cache.artifact("key", ".so", writer(b"whole")).read_bytes() == b"whole"


def test_a_killed_build_leaves_no_entry_and_no_lock(cache):
    def die(path):
        path.write_bytes(b"half")
        os.kill(os.getpid(), signal.SIGKILL)

    process = fork.Process(target=cache.artifact, args=("key", ".so", die))
    process.start()
    process.join()
    assert list(cache.directory.glob("*/staging-*"))
    age(cache.directory, 3600)
    assert cache.artifact("key", ".so", writer(b"whole")).read_bytes() == b"whole"
    assert not list(cache.directory.glob("*/staging-*"))


def test_processes_and_threads_share_one_build(cache, tmp_path):
    def build(path):
        tempfile.mkstemp(prefix="built-", dir=tmp_path)
        time.sleep(0.3)
        path.write_bytes(b"code")

    def work():
        with ThreadPoolExecutor(2) as threads:
            contents = threads.map(lambda _: cache.artifact("key", ".so", build).read_bytes(), range(2))
        assert list(contents) == [b"code", b"code"]

    processes = [fork.Process(target=work) for _ in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 8
    assert len(list(tmp_path.glob("built-*"))) == 1


@pytest.fixture
def quick_pulse(monkeypatch):
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.02)
    monkeypatch.setattr(locks, "SILENCE_SECONDS", 1)
    monkeypatch.setattr(locks, "LONGEST_WAIT_SECONDS", 1e9)


@pytest.mark.usefixtures("quick_pulse")
def test_a_suspended_holder_is_passed_and_can_resume(cache, monkeypatch):
    def suspend(path):
        os.kill(os.getpid(), signal.SIGSTOP)
        path.write_bytes(b"code")

    def job():
        with cache.turn():
            cache.artifact("key", ".so", suspend)

    (process := fork.Process(target=job)).start()
    try:
        os.waitpid(process.pid, os.WUNTRACED)
        with cache.turn():
            assert cache.artifact("key", ".so", writer(b"code")).read_bytes() == b"code"
        monkeypatch.setattr(locks, "SILENCE_SECONDS", 1e9)
        with cache.turn():  # It is not waited for again.
            pass
    finally:
        os.kill(process.pid, signal.SIGCONT)
    process.join()
    assert process.exitcode == 0 and cache.artifact("key", ".so", must_not_build).read_bytes() == b"code"


@pytest.mark.usefixtures("quick_pulse")
def test_a_slow_holder_is_waited_for(cache):
    began = fork.Event()

    def slowly(path):
        began.set()
        time.sleep(2 * locks.SILENCE_SECONDS)
        path.write_bytes(b"code")

    (process := fork.Process(target=cache.artifact, args=("key", ".so", slowly))).start()
    began.wait()
    assert cache.artifact("key", ".so", must_not_build).read_bytes() == b"code"
    process.join()


@pytest.mark.parametrize(
    "source",
    [
        "agspeed_oss/_compiler/schedule.py",
        "agspeed_oss/_ops/gemm/gemm.cpp",
        "agspeed_oss/_ops/gemm/tiles.h",
        "csrc/arena.h",
    ],
)
def test_the_code_version_follows_every_kind_of_source(source, tmp_path, monkeypatch):
    for folder in "agspeed_oss", "csrc":
        ignored = shutil.ignore_patterns("*.so", "__pycache__")
        shutil.copytree(Path(__file__).parents[2] / folder, tmp_path / folder, ignore=ignored)
    version, uncached = caching.code_version(), caching.code_version.__wrapped__
    monkeypatch.setattr(caching, "__file__", str(tmp_path / "agspeed_oss" / "_support" / "caching.py"))
    assert uncached() == version
    (tmp_path / source).write_text((tmp_path / source).read_text() + "\n")
    assert uncached() != version


def test_a_record_reads_back_unless_damaged(cache):
    assert cache.load("key") is None
    cache.store("key", {"tile": 128})
    assert cache.load("key") == {"tile": 128}
    (path,) = cache.directory.glob("*/*.record")
    path.write_bytes(path.read_bytes().replace(b"128}", b"129}"))  # Still valid JSON.
    assert cache.load("key") is None


def test_the_least_recently_used_entries_are_evicted(tmp_path):
    cache = Cache(tmp_path, size_limit=350_000)
    (tmp_path / "notes.txt").write_bytes(bytes(400_000))
    paths = {}
    for key in "abc":
        paths[key] = cache.artifact(key, ".so", writer(bytes(100_000)))
        age(tmp_path, 3600)
    cache.artifact("a", ".so", must_not_build)
    paths["d"] = cache.artifact("d", ".so", writer(bytes(100_000)))
    assert [key for key, path in paths.items() if path.exists()] == ["a", "c", "d"]
    assert (tmp_path / "notes.txt").exists()


def test_a_directory_that_others_can_write_to_is_never_read(cache):
    cache.artifact("key", ".so", writer(b"theirs"))
    cache.directory.chmod(0o777)
    with pytest.warns(UserWarning, match="other users can write") as caught:
        path = Cache(cache.directory).artifact("key", ".so", writer(b"ours"))
    assert len(caught) == 1
    assert path.read_bytes() == b"ours"


def test_a_directory_that_cannot_be_made_is_replaced(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="not writable"):
        cache = Cache(tmp_path / "file" / "cache")
    cache.store("key", {"tile": 8})
    assert cache.load("key") == {"tile": 8}


def test_a_disk_that_fills_up_in_a_build_is_left(cache, monkeypatch):
    original = cache.directory

    def build(path):
        if original in path.parents:
            monkeypatch.setattr(caching, "_MIN_FREE_BYTES", 1 << 62)
            raise CompileError("ld: No space left on device")
        path.write_bytes(b"code")

    with pytest.warns(UserWarning, match="disk is full"):
        assert cache.artifact("key", ".so", build).read_bytes() == b"code"


def test_a_failed_store_is_not_fatal(cache, monkeypatch):
    def no_space(path, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", no_space)
    cache.store("key", {"tile": 8})
    assert cache.load("key") is None


def test_a_library_compiles_whatever_its_path(tmp_path):
    source = tmp_path / "it's a $name.cpp"
    source.write_text('extern "C" int answer() { return ANSWER; }')
    toolchain.compile_library([source], source.with_suffix(".so"), ["-DANSWER=42", *toolchain.native_flags()])
    assert ctypes.CDLL(str(source.with_suffix(".so"))).answer() == 42


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({}, "error.*undeclared_name"),
        ({"CXX": "/nowhere/g++"}, "no such program"),
        ({"CXX": "false"}, "failed with status 1"),
        ({"CXX": "true"}, "wrote no library"),
        ({"CXX": "", "PATH": "/nowhere"}, "no C.. compiler found"),
    ],
)
def test_a_compile_error_names_its_cause(tmp_path, monkeypatch, environment, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    source = tmp_path / "kernel.cpp"
    source.write_text("int f() { return undeclared_name; }")
    with pytest.raises(CompileError, match=message):
        toolchain.compile_library([source], tmp_path / "kernel.so", [])


def test_the_extension_is_tried_once_when_the_installed_build_is_unusable(cache, tmp_path, monkeypatch):
    attempts = []

    def fail(output):
        attempts.append(output)
        raise CompileError("the compiler broke")

    (tmp_path / _extension.build.library_name()).write_bytes(b"not a library")
    monkeypatch.setattr(_extension, "_INSTALL_DIRECTORY", tmp_path)
    monkeypatch.setattr(_extension, "_is_loaded", False)
    monkeypatch.setattr(_extension, "_failure", None)
    monkeypatch.setattr(_extension, "build_library", fail)
    for _ in range(2):
        with pytest.raises(CompileError, match="the compiler broke"):
            _extension.load(cache)
    assert len(attempts) == 1


def test_a_unit_that_fails_with_the_shortcuts_is_compiled_without(tmp_path, monkeypatch):
    compiled = []

    def compile_object(source, _output, flags):
        if "native_calls" in source.name and "-DAG_LEAN_NODES" in flags:
            raise CompileError("torch's headers have changed")
        compiled.append((source.name, "-DAG_LEAN_NODES" in flags))

    monkeypatch.setattr(toolchain, "compile_object", compile_object)
    monkeypatch.setattr(toolchain, "compile_library", lambda _objects, output, _flags: output.touch())
    _extension.build.build_library(tmp_path / "built.so")
    assert (tmp_path / "built.so").exists()
    assert {("unit_of_native_calls.cpp", False), ("unit_of_executor.cpp", True)} < set(compiled)


def test_a_build_of_the_extension_suits_one_torch(monkeypatch):
    name = _extension.build.library_name()
    monkeypatch.setattr("torch.__version__", "2.0.0")
    assert _extension.build.library_name() != name
