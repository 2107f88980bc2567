"""Run by test_triton_compiler.py. By hand, give pytest this file, with TRITON_INTERPRET=0."""

import contextlib
import re
from ctypes import CFUNCTYPE, POINTER, c_int, c_int32, c_int64, c_uint, c_void_p
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from gpu_kernels import GPU, doubling, plan_of, summing, symbol
from harness import Net, as_module
from torch import nn
from triton.runtime import driver

import agspeed_oss
from agspeed_oss import _extension
from agspeed_oss._compiler import target as targets
from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.index import affine
from agspeed_oss._compiler.ir.program import Buffer
from agspeed_oss._compiler.ir.values import COSTS, Bernoulli, Checked, Complaint, Position, apply, where
from agspeed_oss._compiler.routine import Sizes
from agspeed_oss._support.cache import Cache
from agspeed_oss._support.errors import CompileError, FallbackWarning
from agspeed_oss._targets.gpu import driver as our_driver
from agspeed_oss._targets.gpu import render
from agspeed_oss._targets.gpu.assembly import TARGETS, access_widths, faults, spilled_bytes
from agspeed_oss._targets.gpu.kernel import Assumptions, TritonKernel
from agspeed_oss._targets.gpu.launch import Launcher
from agspeed_oss._targets.gpu.tiling import Config
from benchmarks.gpu.assembly import check, kernels_of
from benchmarks.gpu.fake_step import FakeStep

VENDORS = ["sm_90", "gfx942"]


def kernel_of(plan):
    return TritonKernel("kernel", plan, Cache.open(None))


def default_binary(plan, target):
    kernel, target = kernel_of(plan), TARGETS[target]
    config = kernel.tiling.configs(target.warp_size)[0]
    return kernel.compile(config, kernel.assumptions(kernel.example_sizes), target)


# Compiling


@pytest.fixture(scope="module")
def sample():
    def forward(net, image, labels):
        pixels = net.batch_norm(image).relu().flatten(2).mT
        hidden = F.dropout(net.norm(torch.cat([pixels, -pixels], 2)), 0.1)
        return F.cross_entropy(net.head(hidden.flatten(0, 1)), labels)

    def workload(_scale, _device):
        def batch():
            image = torch.empty(256, 64, 16, 16, memory_format=torch.channels_last)
            labels = torch.empty(65536, dtype=torch.int64)
            return lambda net: net(image, labels)

        return Net(
            forward, batch_norm=nn.BatchNorm2d(64), norm=nn.LayerNorm(128), head=nn.Linear(128, 8000)
        ), batch

    return kernels_of(FakeStep.of(workload, 1, "bf16").run_compiled())


@pytest.mark.parametrize("target", TARGETS)
def test_the_largest_kernel_of_each_family_has_no_fault(sample, target):
    ordered = sorted(sample, key=lambda kernel: kernel.tiling.plan.kernel.traffic)
    largest = {kernel.tiling.plan.family: kernel for kernel in ordered}
    assert {"map", "row", "column", "row+column"} <= largest.keys()
    assert [fault for kernel in largest.values() for fault in check(kernel, target)] == []


@pytest.fixture(scope="module")
def fused_gemms():
    def forward(net, x, labels):
        logits = net.head(net.norm(x + net.down(F.gelu(net.up(x)))))
        return F.cross_entropy(logits.float(), labels), logits.detach()

    def workload(_scale, _device):
        def batch():
            x, labels = torch.empty(16384, 256), torch.empty(16384, dtype=torch.int64)
            return lambda net: net(x, labels)[0]

        layers = {"up": nn.Linear(256, 1024), "down": nn.Linear(1024, 256), "head": nn.Linear(256, 1536)}
        return Net(forward, norm=nn.LayerNorm(256), **layers), batch

    (step := FakeStep.of(workload, 1, "bf16")).run_compiled()
    return [kernel for kernel in kernels_of(step.fused) if kernel.tiling.plan.family == "gemm"]


@pytest.mark.parametrize("target", TARGETS)
def test_fused_gemms_use_tensor_cores_and_spill_nothing(fused_gemms, target):
    plans = [kernel.tiling.plan for kernel in fused_gemms]
    assert any(plan.splits_depth for plan in plans) and any(plan.reduced and plan.chunks for plan in plans)
    assert [fault for kernel in fused_gemms for fault in check(kernel, target)] == []


def test_on_amd_each_warp_has_its_own_part_of_a_gemms_tile(fused_gemms):
    configs = {config for kernel in fused_gemms for config in kernel.tiling.configs(warp_size=64)}
    shares = {config.rows * config.columns // config.warps for config in configs}
    assert min(shares) == 32 * 32


@pytest.mark.parametrize(("divisor", "divides"), [(512, False), (0.25, False), (384, True), (2.0**127, True)])
def test_a_division_by_a_power_of_two_is_a_product(divisor, divides):
    plan = plan_of((1024,), lambda nest, x: nest.store(x / divisor, DType.F32), DType.F32)
    assert ("div.rn" in default_binary(plan, "sm_80").asm["ptx"]) == divides


@pytest.mark.parametrize(("strides", "draws"), [((1024, 1), 1 / 4), ((1, 1024), 1 / 4), ((1025, 1), 1)])
def test_four_neighbours_share_one_call_of_philox(strides, draws):
    def compute(nest, x):
        seed, offset = (nest.load(Buffer(DType.I64, GPU, (), ()).whole) for _ in range(2))
        position = Position(DType.I32, affine(zip(nest.coordinates, strides, strict=True)))
        kept = Bernoulli(DType.BOOL, seed, offset, position, 132 * 2048, 8, 2**32 - 1000)
        nest.store(where(kept, x, 0), DType.BF16)

    kernel = kernel_of(plan_of((1024, 1024), compute, strides=(2048, 1)))
    binary = kernel.compile(Config(32, 64, 4), kernel.assumptions(kernel.example_sizes), TARGETS["sm_90"])
    products_of_an_element = len(re.findall(r"mul\.(?:hi|wide)\.u32", binary.asm["ptx"])) / 16
    assert 16 * draws < products_of_an_element < 24 * draws  # ten rounds have twenty


@pytest.mark.parametrize("target", VENDORS)
@pytest.mark.parametrize("dtype", [DType.F32, DType.F64])
def test_every_operation_and_cast_compiles(dtype, target):
    logical = {"and", "or", "xor", "not", "shift_right"}
    binary = {"add", "sub", "mul", "div", "pow", "maximum", "minimum", "eq", "ne", "lt", "le", *logical} - {
        "not"
    }

    def compute(nest, x):
        total = where(~(x < 0) & (x < 1) | (x < 2) ^ (x < 3), x, -0.0)
        for op in COSTS.keys() - {"where"}:
            operand = x.to(DType.I64) if op in logical else x
            total += apply(op, *[operand, operand + 1][: 1 + (op in binary)]).to(dtype)
        for other in DType:
            total += x.to(other).to(dtype)
        nest.store(total, dtype)

    assert default_binary(plan_of((32,), compute, dtype), target).kernel


@pytest.mark.parametrize("target", VENDORS)
@pytest.mark.parametrize(
    ("combine", "dtype"),
    [("maximum", DType.F16), ("minimum", DType.I64), ("add", DType.BOOL), ("add", DType.F64)],
)
def test_reductions_compile_with_symbolic_sizes(combine, dtype, target):
    def compute(nest, x):
        nest.reduce(combine, x.to(DType.I64) if dtype is DType.BOOL else x, [1])

    assert default_binary(plan_of((symbol(300), symbol(77, "s1")), compute, dtype), target).kernel


@pytest.mark.parametrize("target", VENDORS)
@pytest.mark.parametrize("length", [100, symbol(5000)], ids=["resident", "looped"])
def test_scans_compile(length, target):
    def compute(nest, x):
        for combine in ("add", "mul", "logaddexp"):
            x = nest.scan(combine, x, 1)
        nest.store(x, DType.F32)

    assert check(kernel_of(plan_of((4096, length), compute, DType.F32)), target) == []


@pytest.mark.parametrize("target", VENDORS)
@pytest.mark.parametrize(
    ("combine", "dtype"), [("add", DType.F32), ("maximum", DType.F32), ("minimum", DType.F64)]
)
def test_checked_scatters_compile(combine, dtype, target):
    def compute(nest, x):
        at = Position(DType.I64, nest.coordinates[1]) * 7
        nest.scatter(combine, x, Checked(DType.I64, at, at < 50, Complaint(IndexError, "{}")), [1], into=0)

    assert check(kernel_of(plan_of((50, symbol(900), 64), compute, dtype, strides=(0, 64, 1))), target) == []


@pytest.mark.parametrize("target", [TARGETS[name] for name in VENDORS], ids=VENDORS)
def test_the_assembly_reader_sees_narrow_accesses_and_spills(target):
    kernel = kernel_of(doubling(2**20))
    binary = kernel.compile(Config(1, 2048, 4), Assumptions(narrow=True, unaligned=(0,)), target)
    assert access_widths(kernel, binary)["p0"] == 16
    assert access_widths(kernel, binary)["p1"] == 128
    assert spilled_bytes(binary) == 0

    kernel = kernel_of(summing(512, 2**20, dims=[1]))
    crowded = Config(1, 16 * target.warp_size * 128, 16) if target.backend == "hip" else Config(1, 2**16, 32)
    assert any("spills" in fault for fault in faults(kernel, crowded, target))


# Launching

HOST = -1  # the index of a CPU tensor's device
STREAM, CONFIG = 77, Config(1, 1024, 4)


class Driver:
    """A fake of a GPU's driver, below the executor and all of Triton's Python. It records launches."""

    def __init__(self):
        self.target, self.most_threads, self.error, self.launches = TARGETS["sm_90"], 1024, 0, []
        self.binaries = [None]  # a function is a position here
        self.utils = Utils(self)
        self.functions = our_driver.Functions(
            CFUNCTYPE(c_int, c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p)(self._launch),
            CFUNCTYPE(c_int, c_int, c_void_p)(lambda *_: 1),
            CFUNCTYPE(c_int, c_int, POINTER(c_void_p))(lambda _, stream: stream.__setitem__(0, STREAM) or 0),
        )

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return HOST

    def get_current_stream(self, _device):
        return STREAM

    def launcher_cls(self, source, facts):
        def launch(x, y, z, stream, _function, _packed, _launch_metadata, _enter, _exit, *arguments):
            given = [each.data_ptr() if torch.is_tensor(each) else each for each in arguments]
            passed = [
                x for x, kind in zip(given, source.signature.values(), strict=True) if kind != "constexpr"
            ]
            block = facts.num_warps * self.target.warp_size, 1, 1
            self._record(source, (x, y, z), block, facts.shared, stream, [*passed, 0, 0])

        return launch

    def load(self, binary, device, load=our_driver._load):
        self.binaries.append(binary)
        return load(binary, device)._replace(function=len(self.binaries) - 1)

    def _launch(self, function, *launch):
        """Reads as many arguments, and as wide, as the binary's own code declares."""
        *shape, shared, stream, arguments, _ = launch
        binary = self.binaries[function]
        declared = re.search(r"^define .*_kernel .*", binary.asm["llir"], re.MULTILINE)[0]
        kinds = [
            c_int32 if kind == "i32" else c_int64 for kind in re.findall(r"[(,] ?(ptr|i32|i64) ", declared)
        ]
        values = [kind.from_address(arguments[n]).value for n, kind in enumerate(kinds)]
        self._record(binary.src, (*shape[:3],), (*shape[3:],), shared, stream, values)
        return self.error

    def _record(self, source, grid, block, shared, stream, arguments):
        attributes = {position: found for (position,), found in source.attrs.items() if found}
        how = {"grid": grid, "block": block, "shared": shared, "stream": stream, "arguments": arguments}
        self.launches.append(SimpleNamespace(types=source.signature, attributes=attributes, **how))


class Utils:
    def __init__(self, gpu):
        self.get_device_properties = lambda _: {"max_shared_mem": 65536}
        self.load_binary = lambda *_: (None, None, 0, 0, gpu.most_threads)


@pytest.fixture
def gpu(monkeypatch):
    _extension.load(Cache.open(None))
    monkeypatch.setattr(driver, "_active", fake := Driver())
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(our_driver, "functions", lambda _: fake.functions)
    monkeypatch.setattr(our_driver, "_load", fake.load)
    monkeypatch.setattr(our_driver, "_loaded", {})
    return fake


def launcher(gpu, kernel, config=CONFIG):
    """Returns a function of the kernel's arguments."""
    routine = Launcher(kernel, config, {HOST: gpu.target})

    def launch(*arguments):
        sizes = Sizes(dict(zip(kernel.symbols, arguments[kernel.pointers :], strict=True)))
        routine(sizes).run(arguments[: kernel.pointers])

    return launch


@pytest.mark.parametrize("target", VENDORS)
@pytest.mark.parametrize(("offset", "size"), [(0, 4096), (1, 4095)])
def test_our_launch_is_the_one_that_triton_would_make(gpu, target, offset, size):
    gpu.target, kernel = TARGETS[target], kernel_of(summing(512, symbol(4096), dims=[1]))
    tensors = torch.empty(5000, dtype=torch.bfloat16)[offset:], torch.empty(5000)
    launcher(gpu, kernel)(*tensors, size)
    kernel.function[(512,)](
        *tensors, size, **kernel.constants(CONFIG, kernel.assumptions([size])), num_warps=4
    )

    ours, theirs = gpu.launches
    assert ours == theirs and ours.shared


@pytest.mark.parametrize("storage", [4096, 2**30], ids=["within 2 GB", "beyond"])
def test_on_amd_pointers_get_the_range_that_triton_would_give_them(gpu, storage):
    gpu.target, kernel = TARGETS["gfx942"], kernel_of(doubling(4096))
    tensors = [torch.empty(size, dtype=torch.bfloat16)[:4096] for size in (storage, 4096)]
    launcher(gpu, kernel)(*tensors)
    kernel.function[(4,)](*tensors, **kernel.constants(CONFIG, kernel.assumptions([])), num_warps=4)

    ours, theirs = gpu.launches
    assert ours == theirs
    assert [["tt.pointer_range", 32] in ours.attributes[n] for n in (0, 1)] == [storage == 4096, True]


def test_each_launch_gets_a_binary_whose_assumptions_hold(gpu):
    launch, x = launcher(gpu, kernel_of(doubling(symbol(4096)))), torch.empty(9, dtype=torch.bfloat16)
    for offset, size in (0, 4096), (1, 4096), (0, 4097), (0, 2**32 + 16), (0, 8192):
        launch(x[offset:], x, size)
    assert [({*x.attributes}, x.types["s0"], x.arguments[2], x.grid[0]) for x in gpu.launches] == [
        ({0, 1, 2}, "i32", 4096, 4),
        ({1, 2}, "i32", 4096, 4),
        ({0, 1}, "i32", 4097, 5),
        ({0, 1, 2}, "i64", 2**32 + 16, 2**22 + 1),
        ({0, 1, 2}, "i32", 8192, 8),
    ]


@pytest.mark.parametrize(
    "plan", [doubling(2**31 + 5), doubling(3, 64, strides=(2**30, 1))], ids=["many elements", "long strides"]
)
def test_offsets_past_int32_are_computed_in_64_bits(plan):
    offsets = re.findall(r"tt\.addptr .*, (?:tensor<\w+x)?(i\d+)", default_binary(plan, "sm_90").asm["ttir"])
    assert set(offsets) == {"i64"}


def test_an_empty_grid_is_not_launched(gpu):
    launcher(gpu, kernel_of(doubling(symbol(4096))))(torch.empty(0), torch.empty(0), 0)
    assert gpu.launches == []


@pytest.mark.parametrize(("target", "size"), [("sm_90", 2**41), ("gfx942", 2**34)])
def test_a_grid_that_is_too_large_is_refused(gpu, target, size):
    gpu.target = TARGETS[target]
    with pytest.raises(RuntimeError, match="more than a grid can hold"):
        launcher(gpu, kernel_of(doubling(size)))
    launch = launcher(gpu, kernel_of(doubling(symbol(4096))))
    with pytest.raises(RuntimeError, match="more than a grid can hold"):
        launch(torch.empty(1), torch.empty(1), size)


def test_the_drivers_error_is_raised(gpu):
    gpu.error = 719
    with pytest.raises(RuntimeError, match=r"the driver did not launch kernel: .* \(719\)"):
        launcher(gpu, kernel_of(doubling(4096)))(torch.empty(1), torch.empty(1))


def test_a_failure_to_compile_for_new_assumptions_is_raised_and_launches_nothing(gpu, monkeypatch):
    launch, x = launcher(gpu, kernel := kernel_of(doubling(4096))), torch.empty(2)
    monkeypatch.setattr(kernel, "compile", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        launch(x[1:], x)
    assert gpu.launches == []


@pytest.mark.parametrize(
    ("fact", "value"), [("shared", 65537), ("global_scratch_size", 128), ("num_ctas", 2)], ids=str
)
def test_a_binary_that_needs_more_than_a_launch_gives_is_refused(gpu, fact, value):
    binary = default_binary(doubling(4096), "sm_90")
    binary.metadata = binary.metadata._replace(**{fact: value})
    with pytest.raises(CompileError, match=f"needs {value}|compiled with {fact}"):
        our_driver.load(binary, HOST)


def test_a_candidate_that_the_device_cannot_hold_is_dropped(gpu):
    gpu.most_threads = 128
    (built,) = targets.target_of(GPU).build({"kernel": doubling(2**22)}, Cache.open(None), [GPU])
    assert list(built.configurations) == ["1x1024, 4 warps", "1x2048, 4 warps", "1x512, 2 warps"]


def test_a_kernel_that_does_not_compile_fails_when_it_is_built(gpu, monkeypatch):
    monkeypatch.setitem(render._TEMPLATES, "mul", "tl.missing({}, {})")
    with pytest.raises(CompileError, match="Triton cannot build kernel"):
        targets.target_of(GPU).build({"kernel": doubling(100)}, Cache.open(None), [GPU])


def test_a_failure_to_build_leaves_the_graph_to_eager():
    model, x = agspeed_oss.optimize(as_module(torch.sin), backend="triton"), torch.randn(9)
    with pytest.warns(FallbackWarning, match="set TRITON_INTERPRET=1"):
        assert torch.equal(model(x), x.sin())
