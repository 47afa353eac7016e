# Each target sets up what it needs in .venv. `make test VENV=/somewhere/else` uses another place.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(shell find csrc -type f)

.PHONY: demo test test-hub lint gpu

demo: $(VENV)/.installed
	$(BIN)/packweight generate HuggingFaceTB/SmolLM2-135M-Instruct --format q8_0 --prompt "What is the capital of France?"

# Waiting threads must sleep, or they take the cores from the other test process.
test: $(VENV)/.development
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest --numprocesses auto --dist worksteal -m "not hub"

# These tests download a few small models.
test-hub: $(VENV)/.development
	$(BIN)/python -m pytest -m hub

lint: $(VENV)/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(shell find csrc tests -name '*.h' -o -name '*.cpp')

# Uses the torch and Triton of $(PYTHON) as they are, and no network.
gpu:
	PYTHONPATH=src $(PYTHON) benchmarks/gpu.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.torch: constraints.txt | $(BIN)/python
	$(PIP) torch
	touch $@

$(VENV)/.installed: $(VENV)/.torch $(BUILD_INPUTS)
	$(PIP) --editable .
	touch $@

$(VENV)/.development: $(VENV)/.torch $(BUILD_INPUTS)
	$(PIP) --editable '.[dev]'
	touch $@ $(VENV)/.installed
