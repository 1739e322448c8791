PYTHON ?= $(shell cat .python-version)
VENV ?= .venv
WORKERS ?= 2
BENCHMARK_FLAGS ?=
BIN := $(VENV)/bin
UV_VENV := $(abspath $(VENV))-uv
UV := $(UV_VENV)/bin/uv
INSTALL := $(UV) pip install --quiet --system-certs --python $(BIN)/python
PYTEST := $(BIN)/pytest -n $(WORKERS) --dist=worksteal

.PHONY: demo test test-slow test-gpu lint benchmark gpu gpu-offline

demo: $(VENV)/.base
	$(BIN)/pcjax attack --attack=scp --options=rounds=2 --limit=4 --out=out/demo/scp --overwrite
	$(BIN)/pcjax attack --attack=cosa --options=steps=500 --limit=4 --out=out/demo/cosa --overwrite
	@echo "Open out/demo/scp/report.html and out/demo/cosa/report.html."

test: $(VENV)/.dev
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.dev $(VENV)/.torch
	$(PYTEST) -m slow

# The tests compare repeated runs bitwise, and toy models with float32 oracles.
test-gpu: $(VENV)/.dev $(VENV)/.cuda
	JAX_PLATFORMS=cuda,cpu JAX_DEFAULT_MATMUL_PRECISION=highest \
	  XLA_FLAGS=--xla_gpu_deterministic_ops=true $(PYTEST) -m "not slow"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.torch
	$(BIN)/python -m experiments.benchmark --out=out/benchmark --overwrite $(BENCHMARK_FLAGS)

gpu: test-gpu $(VENV)/.torch
	$(BIN)/python -m experiments.benchmark --out=out/gpu --overwrite $(BENCHMARK_FLAGS)

# For a machine without network access, whose python3 already has JAX and PyTorch.
gpu-offline:
	python3 -m pip install --quiet --no-index --no-deps --no-build-isolation --editable .
	python3 -m experiments.benchmark --out=out/gpu --overwrite $(BENCHMARK_FLAGS)

# Run from /, since pyenv's python3 fails here if it lacks the version in .python-version.
$(UV):
	cd / && python3 -m venv $(UV_VENV)
	$(UV_VENV)/bin/pip install --quiet uv

# uv finds an installed interpreter of that version, or downloads one.
$(VENV)/.base: pyproject.toml .python-version | $(UV)
	$(UV) venv --quiet --system-certs --allow-existing --python $(PYTHON) $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev $(VENV)/.torch $(VENV)/.cuda: $(VENV)/.%: $(VENV)/.base
	$(INSTALL) --editable ".[$*]"
	touch $@
