# Every target does its own set-up, in .venv and build/, and rebuilds only what has changed.
#
#   make demo              run a real MoE layer over several ranks
#   make test              run the C++ tests, and Python tests of every feature, in a few minutes
#   make test-full         run all of Ferry's own tests: every spread over nodes, the soaks and the models' seeded bugs
#   make test-frameworks   install Megatron-Core and torchtitan, and train each on Ferry
#   make test-rdma         boot a guest with soft-RoCE, and test on RDMA verbs there
#   make sanitize          run the CPU tests under ASan and UBSan
#   make lint              clang-format, clang-tidy, ruff, mypy and the check of the layers
#   make docs              build the manual as a site in build/docs, and check its links; needs Python 3.11
#   make wheel             build a manylinux wheel, an sdist and the companion wheel deep_ep in dist/
#   make clean             remove .venv, build/ and dist/

export PYTHON ?= python3
FERRY_CUDA ?= AUTO
FERRY_UCX ?= ON
FERRY_WERROR ?= OFF

VENV := .venv
FRAMEWORKS := build/frameworks-venv
BIN := $(CURDIR)/$(VENV)/bin
export PATH := $(BIN):$(PATH)
# uv installs no bytecode, and without it each of the tests' hundreds of processes would compile its imports anew.
unexport PYTHONDONTWRITEBYTECODE
# Ninja's default is two more jobs than there are cores, which only adds to the memory needed.
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell nproc)

# uv installs PyTorch several times as fast as pip does, but does not read pip's choice of index.
PIP_INDEX = $(shell "$(BIN)/pip" config list | sed -n "s/.*\.index-url='\(.*\)'/\1/p" | tail -1)
UV_INSTALL = "$(BIN)/uv" pip install --quiet $(addprefix --default-index=,$(PIP_INDEX))
INSTALL = $(UV_INSTALL) --python $(VENV)
UV_BUILD = "$(BIN)/uv" build --quiet --python $(VENV) --no-build-isolation

HAS_GPU = $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU' | grep -vx 0)

# The editable install, the C++ tests, the wheel and clang-tidy all share one build tree.
TESTS := ON
BUILD = -Ccmake.define.FERRY_WERROR=$(FERRY_WERROR) -Ccmake.define.FERRY_TESTS=$(TESTS) \
	-Ccmake.define.FERRY_UCX=$(FERRY_UCX)
RELEASE = $(BUILD) -Cbuild-dir=build/release -Ccmake.define.FERRY_CUDA=$(FERRY_CUDA) \
	-Ccmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON
SANITIZED = $(BUILD) -Cbuild-dir=build/sanitize -Ccmake.define.FERRY_CUDA=OFF -Ccmake.define.FERRY_SANITIZE=ON \
	-Ccmake.build-type=RelWithDebInfo -Ccmake.define.CMAKE_CXX_FLAGS_RELWITHDEBINFO=-O0 -Cinstall.strip=false \
	-Ccmake.define.CMAKE_UNITY_BUILD=ON -Ccmake.define.CMAKE_UNITY_BUILD_BATCH_SIZE=16
EDITABLE := --no-build-isolation --no-deps --reinstall-package ferry-ep --editable .

# The tests spend much of their time waiting for late and dead ranks.
PYTEST := -m pytest --numprocesses=3 --dist=worksteal
# pyproject.toml describes the markers.
QUICK_TESTS := not (slow or large or other_spread or (spread and not quick_across_nodes))
SANITIZED_TESTS := not (gpu or large or command or unsanitized or other_spread or (spread and sanitized_on_one_node))
# The C++ tests cannot find the UCX that pip installs, and Ferry takes a system's old one only if it is named.
CTEST = FERRY_UCX_LIBRARY=$${FERRY_UCX_LIBRARY:-libucp.so.0} "$(BIN)/ctest" --output-on-failure --no-tests=error --test-dir
CXX_FILES = $(shell find bindings examples include src tests -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test test-full test-frameworks test-rdma sanitize sanitized-build lint lint-quick tidy docs wheel clean
.PHONY: build test-tools gtest

demo: $(VENV)/.build
	$(if $(HAS_GPU),@echo "There is a GPU: installing PyTorch"; $(INSTALL) -r pyproject.toml --extra torch)
	@$(MAKE) --no-print-directory build TESTS=OFF
	@"$(BIN)/ferry" demo

test: build test-tools
	$(CTEST) build/release
	$(VENV)/bin/python $(PYTEST) -m "$(QUICK_TESTS)" $(PYTEST_ARGS)

test-full: build test-tools
	$(CTEST) build/release
	$(VENV)/bin/python $(PYTEST) $(PYTEST_ARGS)

test-frameworks: build $(VENV)/.test $(FRAMEWORKS)/.installed
	$(FRAMEWORKS)/bin/python -m pytest tests/frameworks $(PYTEST_ARGS)

test-rdma: build $(VENV)/.test
	$(VENV)/bin/python tests/rdma/guest.py $(PYTEST_ARGS)

# Python is not built with ASan, so the runtime is preloaded, and libstdc++ with it for ASan to see exceptions.
# Python also frees little at exit, so only the C++ tests look for leaks.
# ASan holds back 256 MB of freed memory in each process by default, and the tests keep dozens of processes alive.
sanitize: test-tools sanitized-build
	$(CTEST) build/sanitize
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:quarantine_size_mb=32 UBSAN_OPTIONS=print_stacktrace=1 \
	build/sanitize-venv/bin/python $(PYTEST) tests/python -m "$(SANITIZED_TESTS)" $(PYTEST_ARGS)

sanitized-build: $(VENV)/.build gtest build/sanitize-venv
	@echo "Building Ferry with ASan and UBSan"
	@$(UV_INSTALL) --python build/sanitize-venv $(SANITIZED) $(EDITABLE)

lint: lint-quick tidy

lint-quick: build $(VENV)/.test
	@"$(BIN)/clang-format" --dry-run --Werror $(CXX_FILES)
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/python -m nanobind.stubgen --quiet --module ferry._native --output-file python/ferry/_native.pyi
	$(VENV)/bin/mypy
	$(VENV)/bin/python scripts/layers.py .

tidy: build $(VENV)/.test
	$(VENV)/bin/python scripts/tidy.py build/release $(TIDY_FILES)

# A page that is not read afresh would hide a link that has broken since.
docs: build $(VENV)/.test
	@$(INSTALL) --group docs
	"$(BIN)/sphinx-build" --quiet --fresh-env --fail-on-warning --conf-dir docs . build/docs

# auditwheel tags the wheel with the oldest manylinux that it runs on, which depends on this system's libraries.
wheel: $(VENV)/.build gtest
	@$(INSTALL) --group wheel
	rm -rf dist build/wheel
	$(UV_BUILD) --wheel --out-dir build/wheel $(RELEASE)
	"$(BIN)/auditwheel" repair --wheel-dir dist build/wheel/*.whl
	$(UV_BUILD) --sdist
	$(UV_BUILD) --wheel --out-dir dist packaging/deep_ep

clean:
	rm -rf $(VENV) build dist

build: $(VENV)/.build $(if $(filter ON,$(TESTS)),gtest)
	@echo "Building Ferry (minutes the first time, if there is CUDA code to compile)"
	@$(INSTALL) $(RELEASE) $(EDITABLE)

gtest: $(VENV)/.build
	@scripts/system-packages libgtest-dev

test-tools: $(VENV)/.test gtest
	@scripts/system-packages openmpi-bin spin libucx0 iproute2

$(VENV)/bin/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' || \
		{ echo "Ferry needs Python 3.10 or later; name one, as in: make PYTHON=python3.12" >&2; exit 1; }
	@scripts/system-packages g++ python3-venv python3-dev
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check "uv>=0.7"

$(VENV)/.build: pyproject.toml | $(VENV)/bin/uv
	@echo "Installing the build tools"
	@$(INSTALL) -r pyproject.toml --group build
	@touch $@

$(VENV)/.test: $(VENV)/.build
	@echo "Installing PyTorch, and the tools for tests and lint"
	@$(INSTALL) -r pyproject.toml --group test --group lint
	@touch $@

# Sees every package in .venv except its Ferry, whose hook there only .venv's own Python runs.
build/sanitize-venv: | $(VENV)/bin/uv
	$(VENV)/bin/python -m venv --without-pip $@
	echo "$(CURDIR)"/$(VENV)/lib/python*/site-packages > "$$(echo $@/lib/python*/site-packages)/shared.pth"

# Sees every package in .venv, and its Ferry too, because addsitedir runs the hooks there.
$(FRAMEWORKS)/.installed: pyproject.toml | $(VENV)/bin/uv
	@echo "Installing Megatron-Core and torchtitan"
	@$(VENV)/bin/python -m venv --without-pip $(@D)
	@echo "import site; site.addsitedir('$$(echo "$(CURDIR)"/$(VENV)/lib/python*/site-packages)')" \
		> "$$(echo $(@D)/lib/python*/site-packages)/shared.pth"
	@$(UV_INSTALL) --python $(@D) --group framework-imports
	@$(UV_INSTALL) --python $(@D) --group frameworks --no-deps
	@touch $@
