PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint

demo: .venv/demo
	$(BIN)/evalbook demo

test: .venv/development
	$(BIN)/python -m pytest

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[server]"
	touch $@

.venv/development: pyproject.toml constraints.txt requirements-dev.txt | $(BIN)/python
	$(INSTALL) --editable ".[all]" --requirement requirements-dev.txt
	touch $@ .venv/demo
