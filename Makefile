# Every target sets up what it needs, in $(VENV). ARGS goes to pytest or to the benchmarks.
VENV ?= .venv
PYTHON ?= python3
# The versions that we develop on. Users may have any that pyproject.toml allows.
TORCH ?= torch==2.14.1 torchvision==0.29.1

BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --progress-bar off
INSTALLED := $(VENV)/.agspeed-installed

.PHONY: test test-slow test-versions test-arm samples fuzz asan demo bench convergence lint install gpu-build gpu-counts
.PHONY: gpu-host-time gpu-kernels gpu-transformer gpu-convnet gpu-check

test: install
	$(BIN)/python -m pytest -n 2 --dist loadgroup $(ARGS)

demo: install
	$(BIN)/python examples/demo.py

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

convergence: install
	$(BIN)/python -m benchmarks.studies.convergence $(ARGS)

# Launchers, installation, and the examples on their pretrained models, which this downloads.
test-slow: install
	$(BIN)/python -m pytest -n 2 --exhaustive -m slow $(ARGS)

# Every OpInfo and ModuleInfo sample, and the whole kernel table in every type.
samples: install
	$(BIN)/python -m pytest -n 2 --exhaustive $(ARGS) tests/ops/test_opinfo.py tests/ops/test_moduleinfo.py tests/ops/test_kernels.py

# New random programs, steps and scripts, round after round, until the time is up or one fails.
MINUTES ?= 60
fuzz: install
	end=$$(($$(date +%s) + 60 * $(MINUTES))); while [ $$(date +%s) -lt $$end ]; do \
		$(BIN)/python -m pytest -n 2 --exhaustive $(ARGS) tests/compiler/test_random_programs.py \
			tests/step/test_random_steps.py tests/scripts/test_random_scripts.py || exit; done

# The generated kernels and the routines under AddressSanitizer. It needs g++. Python itself leaks by design.
asan: install
	CXX='g++ -fsanitize=address -g' ASAN_OPTIONS=detect_leaks=0 AGSPEED_TEST_UNPOOLED=1 \
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	$(BIN)/python -m pytest -n 2 -k 'not triton' $(ARGS) tests/ops/test_kernels.py tests/ops/test_routines.py tests/trace/test_passes.py \
		tests/compiler/test_random_programs.py tests/runtime/test_faults.py::test_bad_input_after_good_gets_eagers_exception

# The generated kernels and the routines, built for Arm and run under qemu. It needs g++-aarch64-linux-gnu and qemu-user.
ARM_CPU ?= neoverse-n1
test-arm: install
	$(BIN)/python -m pytest -n 2 --arm $(ARM_CPU) -k 'not triton' $(ARGS) tests/ops/test_kernels.py tests/ops/test_routines.py \
		tests/ops/test_indexing.py tests/ops/test_scans.py tests/ops/test_rng.py

# The core tests, the mock GPU's and the Triton compiler's, on the oldest and the newest torch that we support, each
# in an environment of its own. The oldest brings Triton 3.6, and runs on the Python that GPU machines often have.
PYTHON_3_12 ?= python3.12
VERSION_TESTS := $(foreach name,api amp autograd broken_steps entries executor gpu_dropout gradient_rules kernels memory_budget passes \
	patches report tuning verify whole_steps mock_gpu triton_compiler,$(wildcard tests/*/test_$(name).py))
test-versions: test-torch-2.11 test-torch-2.16

test-torch-2.11: override PYTHON = $(PYTHON_3_12)
test-torch-%: ENVIRONMENT = build/torch-$*-$(notdir $(PYTHON))
test-torch-%:
	$(PYTHON) -m venv $(ENVIRONMENT)
	$(ENVIRONMENT)/bin/python -m pip install -q 'torch==$*.*' matplotlib pytest-xdist timm transformers
	$(ENVIRONMENT)/bin/python -m pip install -q --no-deps --editable .
	$(ENVIRONMENT)/bin/python -m pytest -n 2 $(ARGS) $(VERSION_TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu-build: install
	$(BIN)/python -m benchmarks.gpu.assembly $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.gpu.assembly --workloads benchmarks/workloads/indexing.py)

gpu-counts: install
	$(BIN)/python -m benchmarks.gpu.counts $(ARGS)
	$(BIN)/python -m benchmarks.gpu.replays $(ARGS)

gpu-host-time: install
	$(BIN)/python -m benchmarks.gpu.host_time $(ARGS)

# These install nothing, so they need no network: $(PYTHON) must have the packages. DEVICE=cpu is a dry run.
DEVICE ?= cuda
OUT ?= build/gpu
GPU_MINUTES ?= 8
GPU_RUN = $(PYTHON) -m benchmarks.gpu.check --device $(DEVICE) --out '$(OUT)' --minutes $(GPU_MINUTES)

gpu-kernels gpu-transformer gpu-convnet: gpu-%:
	$(GPU_RUN) $* $(ARGS)

# All three, whichever fail. The workloads that ARGS chooses take the place of the two models.
gpu-check:
	status=0; $(GPU_RUN) kernels || status=1; \
	for part in $(if $(ARGS),workloads,transformer convnet); do $(GPU_RUN) $$part $(ARGS) || status=1; done; \
	exit $$status

install: $(INSTALLED)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# torch goes in first and the build is not isolated, so the extension is built against the torch that runs it.
# The tests need Triton, which a CPU-only torch does not bring.
$(INSTALLED): pyproject.toml setup.py $(wildcard csrc/*) | $(BIN)/python
	$(PIP_INSTALL) $(TORCH) 'setuptools>=77'
	$(PIP_INSTALL) --no-build-isolation --editable '.[bench,examples,dev]'
	$(BIN)/python -c 'import triton' 2>/dev/null || $(PIP_INSTALL) 'triton; sys_platform == "linux"'
	touch $@
