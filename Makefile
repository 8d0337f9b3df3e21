# On Windows the recipes need a POSIX shell, such as Git Bash.
ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := .venv/Scripts
else
PYTHON ?= python3
BIN := .venv/bin
endif
TORCH := torch==2.13.0
# ArviZ 1.x asks for Python 3.12. These releases run on 3.11 all the same.
ARVIZ_1 := arviz==1.3.0 arviz-base==1.3.1 arviz-plots==1.3.2 arviz-stats==1.3.3 lazy-loader
# Users get the Triton of their PyTorch. This is the one that CI checks.
TRITON := triton==3.7.1

.PHONY: test long quick layouts demo lint docs wheel arviz triton arm gpu bench soak

test: .venv/dev.installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not long and not soak"

long: .venv/dev.installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "long and not soak"

quick: .venv/dev.installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow and not long and not soak"

# Either layout of kernels runs on any processor. numba would load the other one from its usual cache.
layouts: .venv/dev.installed
	RIEMOPT_LAYOUT=avx512 NUMBA_CACHE_DIR=.venv/numba-avx512 $(MAKE) test
	RIEMOPT_LAYOUT=avx2 NUMBA_CACHE_DIR=.venv/numba-avx2 MKL_CBWR=COMPATIBLE $(MAKE) test

demo: .venv/all.installed
	$(BIN)/python examples/embed_mammals.py
	$(BIN)/python examples/sphere_posterior.py

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/dev.installed
	$(BIN)/mkdocs build --strict --quiet

wheel: .venv/dev.installed
	TORCH=$(TORCH) PYTHON=$(PYTHON) bash .ci/check-install wheel

# `make test` has ArviZ 0.x. This repeats the tests that use it, with 1.x in front.
arviz: .venv/arviz-1/installed
	PYTHONPATH=.venv/arviz-1 ARVIZ_VERSION=1. $(BIN)/python -m pytest -q tests/samplers/bayes/test_loo.py \
		tests/samplers/trace/test_arviz.py tests/samplers/trace/test_trace.py -k "loo or arviz"

# Triton's kernels with no GPU: under its interpreter, and compiled for NVIDIA and AMD.
triton: .venv/triton/installed
	PYTHONPATH=.venv/triton $(BIN)/python -c "import triton"
	PYTHONPATH=.venv/triton $(BIN)/python -m pytest -q -n 2 --dist worksteal tests/compiler/devices/test_triton.py \
		tests/compiler/devices/test_bundles.py tests/compiler/devices/test_targets.py

# The README's examples and the tests of kernels on an emulated ARM processor. It needs qemu and micromamba.
arm: .venv/dev.installed
	PYTHON=$(BIN)/python bash .ci/arm

gpu: .venv/dev.installed
	$(BIN)/python -c "import torch; torch.cuda.is_available() or exit('this PyTorch sees no CUDA or ROCm device')"
	$(BIN)/python -m pytest -q tests/compiler/devices --ignore tests/compiler/devices/test_targets.py
	$(BIN)/python -m pytest -q tests --ignore tests/compiler/devices -k cuda
	$(BIN)/python -m benchmarks.gpu
	$(BIN)/python -m benchmarks.maps --device cuda

bench: .venv/bench.installed
	$(BIN)/python -m benchmarks

soak: .venv/dev.installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m soak
	$(BIN)/python -m benchmarks.soak

.venv/arviz-1/installed: Makefile .venv/dev.installed
	$(BIN)/python -m pip install -q --upgrade --no-deps --ignore-requires-python --target $(@D) $(ARVIZ_1)
	touch $@

# In a folder of its own, so that PyTorch does not find it in the other tests.
.venv/triton/installed: Makefile .venv/dev.installed
	$(BIN)/python -m pip install -q --upgrade --no-deps --target $(@D) $(TRITON)
	touch $@

# One stamp for each extra of the package.
.venv/%.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q $(TORCH)
	$(BIN)/python -m pip install -q $(TORCH) -e ".[$*]"
	touch $@
