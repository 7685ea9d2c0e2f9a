# Each target sets up what it needs. ARGS goes to the command that the target runs.
PYTHON ?= python3
VENV ?= .venv
OLDEST ?= .venv-oldest
OLDEST_PYTHON ?= python3.10
NEWEST ?= .venv-newest
NEWEST_PYTHON ?= python3.14
BIN := $(VENV)/bin
# The tests start many processes, which share their bytecode even in an image that turns that off.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

# A change to one of these needs a new install; Python sources are picked up in place.
BUILD_INPUTS := pyproject.toml $(wildcard CMakeLists.txt) $(shell find csrc -type f)

.PHONY: demo test test-pretend lint docs test-oldest test-newest test-asan test-aarch64 test-install wheel bench tune gpu-check

demo: $(VENV)/.core-installed
	$(BIN)/fastdg train $(ARGS)

# The second pass is on the pretend GPU. Status 5 means that ARGS chose none of its tests.
test: $(VENV)/.dev-installed
	$(PYTEST) $(ARGS)
	$(PYTEST) --pretend-cuda -m repeated $(ARGS) $(if $(ARGS),|| [ $$? = 5 ])

test-pretend: $(VENV)/.dev-installed
	$(PYTEST) --pretend-cuda -m repeated $(ARGS)

lint: $(VENV)/.dev-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# A broken link or anchor fails the build.
docs: $(VENV)/.dev-installed
	$(BIN)/mkdocs build $(ARGS)

test-oldest: $(OLDEST)/.installed
	OMP_NUM_THREADS=1 $(OLDEST)/bin/python -m pytest $(ARGS)

test-newest:
	$(MAKE) test PYTHON=$(NEWEST_PYTHON) VENV=$(NEWEST)

# The C++ passes under AddressSanitizer, in a copy of the package that leaves the installed one alone. Needs GCC.
test-asan: $(VENV)/.dev-installed
	rm -rf build/asan
	$(BIN)/python -m pip install --no-deps --target build/asan . \
		-Ccmake.define.FASTDG_SANITIZE=ON -Ccmake.define.FASTDG_CUDA=OFF -Cinstall.strip=false
	cd build/asan && LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 PYTHONPATH="$$($(abspath $(BIN))/python -c 'import site; print(site.getsitepackages()[0])')" \
		$(abspath $(BIN))/python -S -m pytest $(CURDIR)/tests/ops -s -k '(native or vector or CPU) and not (triton or native_op)' $(ARGS)

test-aarch64: $(VENV)/.dev-installed
	PYTHON=$(BIN)/python tools/test-aarch64.sh $(ARGS)

# ARGS goes to pip, as in ARGS=torch==2.11.0.
test-install:
	PYTHON=$(PYTHON) tools/test-install.sh $(ARGS)

wheel:
	tools/wheel.sh $(ARGS)

# The tables are redrawn even if a row fails, so that they show the failure.
bench: $(VENV)/.dev-installed
	$(BIN)/python -m pytest bench/test_ops.py --benchmark-quiet $(ARGS); \
	status=$$?; $(BIN)/python -m bench.report && exit $$status

tune:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m bench.timing.tune $(ARGS)

# Offline: uses the packages that PYTHON already has, and installs nothing into it.
# STEPS='build nccl' runs only those steps, and DEADLINE_SCALE=2 doubles every deadline.
gpu-check:
	$(PYTHON) -m bench.gpu_check $(if $(STEPS),--steps $(STEPS)) $(if $(DEADLINE_SCALE),--deadline-scale $(DEADLINE_SCALE)) $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(OLDEST)/bin/uv:
	$(OLDEST_PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install uv

$(VENV)/.core-installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/python -m pip install -e .
	touch $@

# pytorch-adapt, a peer in the tests, would hold pytorch-metric-learning at 1.x and torchmetrics at 0.9.
# It works with pytorch-metric-learning 2, and does not import with 3.
$(VENV)/.dev-installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/python -m pip install -e '.[dev]'
	$(BIN)/python -m pip install --no-deps pytorch-adapt
	touch $@ $(VENV)/.core-installed

# uv takes the lower bounds from pyproject.toml. The tests' own tools then join them, and move none.
$(OLDEST)/.installed: $(BUILD_INPUTS) | $(OLDEST)/bin/uv
	$(OLDEST)/bin/uv pip compile --python $(OLDEST) --resolution lowest-direct --quiet pyproject.toml \
		$(addprefix --extra ,cpu export lora molecules slurm tensorboard text vision wilds) > $(OLDEST)/oldest.txt
	$(OLDEST)/bin/uv pip install --python $(OLDEST) --constraints $(OLDEST)/oldest.txt -e '.[dev]'
	touch $@
