"""Run by test_triton_compiler.py. By hand, give pytest this file, with TRITON_INTERPRET=0."""

import contextlib
import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from gpu_kernels import GPU, doubling, plan_of, summing, symbol
from harness import Net, as_module
from torch import nn
from triton.runtime import driver

import agspeed_oss
from agspeed_oss._compiler import target as targets
from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.values import COSTS, Checked, Complaint, Position, apply, where
from agspeed_oss._support.cache import Cache
from agspeed_oss._support.errors import CompileError, FallbackWarning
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
    binary = kernel.compile(Config(1, 2048, 4), Assumptions((False, True), narrow=True), target)
    assert access_widths(kernel, binary)["p0"] == 16
    assert access_widths(kernel, binary)["p1"] == 128
    assert spilled_bytes(binary) == 0

    kernel = kernel_of(summing(512, 2**20, dims=[1]))
    crowded = Config(1, 16 * target.warp_size * 128, 16) if target.backend == "hip" else Config(1, 2**16, 32)
    assert any("spills" in fault for fault in faults(kernel, crowded, target))


# Launching


class Driver:
    """A fake of a GPU's driver, below all of Triton's Python. It records launches."""

    def __init__(self):
        self.target, self.device, self.most_threads, self.launches = TARGETS["sm_90"], 0, 1024, []
        self.utils = SimpleNamespace(
            get_device_properties=lambda _: {"max_shared_mem": 65536},
            load_binary=lambda *args: (None, f"function on {args[-1]}", 0, 0, self.most_threads),
        )

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device):
        return f"stream of {device}"

    def launcher_cls(self, source, _metadata):
        def launch(x, y, z, stream, function, packed, _launch_metadata, _enter, _exit, *arguments):
            aligned = {position for (position,), attributes in source.attrs.items() if attributes}
            where = (self.device, stream, function)
            self.launches.append(
                SimpleNamespace(
                    grid=(x, y, z),
                    where=where,
                    packed=packed,
                    types=source.signature,
                    aligned=aligned,
                    attributes={position: found for (position,), found in source.attrs.items() if found},
                    arguments=arguments,
                )
            )

        return launch

    @contextlib.contextmanager
    def on(self, device):
        before, self.device = self.device, device
        try:
            yield
        finally:
            self.device = before


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(driver, "_active", fake := Driver())
    monkeypatch.setattr(torch.cuda, "device", fake.on)
    return fake


def pointer(address=4096, device=0):
    return SimpleNamespace(data_ptr=lambda: address, get_device=lambda: device)


def launcher(plan, config=None):
    return Launcher(kernel_of(plan), config or Config(1, 1024, 4))


@pytest.mark.parametrize(("offset", "size"), [(0, 4096), (1, 4095)])
def test_a_direct_launch_is_the_one_that_triton_would_make(gpu, offset, size):
    kernel = kernel_of(plan_of((symbol(4096),), lambda nest, x: nest.store(x < 0, DType.BOOL), DType.F16))
    config, gpu.device = Config(1, 1024, 4), -1  # where CPU tensors say they are
    tensors = torch.empty(5000, dtype=torch.float16)[offset:], torch.empty(5000, dtype=torch.bool)
    Launcher(kernel, config)(*tensors, size)
    kernel.function[(4,)](*tensors, size, **kernel.constants(config, kernel.assumptions([size])), num_warps=4)

    ours, theirs = gpu.launches
    theirs.arguments = (*(tensor.data_ptr() for tensor in theirs.arguments[:2]), *theirs.arguments[2:])
    assert ours == theirs


@pytest.mark.parametrize("storage", [4096, 2**30], ids=["within 2 GB", "beyond"])
def test_on_amd_pointers_get_the_range_that_triton_would_give_them(gpu, storage):
    kernel, config = kernel_of(doubling(4096)), Config(1, 1024, 4)
    gpu.target, gpu.device = TARGETS["gfx942"], -1
    tensors = [torch.empty(size, dtype=torch.bfloat16)[:4096] for size in (storage, 4096)]
    Launcher(kernel, config)(*tensors)
    kernel.function[(4,)](*tensors, **kernel.constants(config, kernel.assumptions([])), num_warps=4)

    ours, theirs = gpu.launches
    assert ours.attributes == theirs.attributes
    assert [["tt.pointer_range", 32] in ours.attributes[n] for n in (0, 1)] == [storage == 4096, True]


def test_each_launch_gets_a_binary_whose_assumptions_hold(gpu):
    launch = launcher(doubling(symbol(4096)))
    for address, size in (4096, 4096), (4098, 4096), (4096, 4097), (4096, 2**31 + 16), (4096, 8192):
        launch(pointer(address), pointer(), size)
    assert [(each.aligned, each.types["s0"], each.grid[0]) for each in gpu.launches] == [
        ({0, 1, 2}, "i32", 4),
        ({1, 2}, "i32", 4),
        ({0, 1}, "i32", 5),
        ({0, 1, 2}, "i64", 2**21 + 1),
        ({0, 1, 2}, "i32", 8),
    ]


@pytest.mark.parametrize(
    "plan", [doubling(2**31 + 5), doubling(3, 64, strides=(2**30, 1))], ids=["many elements", "long strides"]
)
def test_offsets_past_int32_are_computed_in_64_bits(plan):
    offsets = re.findall(r"tt\.addptr .*, (?:tensor<\w+x)?(i\d+)", default_binary(plan, "sm_90").asm["ttir"])
    assert set(offsets) == {"i64"}


def test_a_launch_goes_to_the_tensors_device_and_its_stream(gpu):
    launch = launcher(doubling(4096))
    for device in 1, 0:
        launch(pointer(device=device), pointer(device=device))
        assert gpu.launches[-1].where == (device, f"stream of {device}", f"function on {device}")
        assert gpu.device == 0


def test_an_empty_grid_is_not_launched(gpu):
    launcher(doubling(symbol(4096)))(pointer(0), pointer(0), 0)
    assert gpu.launches == []


@pytest.mark.parametrize(("target", "size"), [("sm_90", 2**41), ("gfx942", 2**34)])
def test_a_grid_that_is_too_large_is_refused(gpu, target, size):
    gpu.target = TARGETS[target]
    with pytest.raises(CompileError, match="more than a grid can hold"):
        launcher(doubling(size)).load(0)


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
