PYTHON ?= python3
BIN := .venv/bin
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo test test-all lint benchmark docs

demo: .venv/demo-ready
	$(BIN)/mae pretrain demo

test: .venv/dev-ready
	$(BIN)/pytest -n 2 -m "not slow"

test-all: .venv/dev-ready
	$(BIN)/pytest -n 2 -m "not soak" --durations 10

lint: .venv/dev-ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck .ci/run launch/slurm.sbatch benchmarks/gpu.sh
	$(BIN)/hadolint docker/Dockerfile

benchmark: .venv/dev-ready
	$(BIN)/python -m benchmarks

docs: .venv/demo-ready
	$(BIN)/python -m mae.config.reference > docs/settings.md

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo-ready: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/dev-ready: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e ".[dev]"
	touch $@ .venv/demo-ready
