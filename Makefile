# Each target first sets up .venv, and installs again when the compiled sources or the dependencies change.
# ARGS goes to the command or to pytest: make train ARGS="--data.path clicks.csv --data.label clicked"
# PIP_ARGS goes to pip.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
BUILD_INPUTS := pyproject.toml setup.py \
	$(wildcard lightning_rec/_compat/*.c lightning_rec/tbe/host/*.cpp lightning_rec/tbe/host/*.h cuda_ext/csrc/*.h)

.PHONY: train test lint gpu-check install

train: $(INSTALLED)
	$(BIN)/lightning-rec fit $(ARGS)

# Two files run at a time, so idle OpenMP threads must sleep, not spin.
test: $(INSTALLED)
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

# Where there is no network to set up .venv, run .ci/gpu itself, with an interpreter that has the dependencies.
gpu-check: $(INSTALLED)
	PYTHON="$(abspath $(BIN))/python" .ci/gpu $(ARGS)

install: $(INSTALLED)

$(INSTALLED): $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check $(PIP_ARGS) --editable ".[dev]"
	touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
