PYTHON ?= python3
BIN := .venv/bin
CORE_TESTS := tests/binding $(addprefix tests/engine/test_,running.py resuming.py paid_work.py) \
	tests/analysis/test_checking.py tests/cli
# uv is used where it is installed. `make UV=` does without it.
UV ?= $(shell command -v uv)
ifeq ($(UV),)
# A current pip installs in half the time of the one bundled with Python, which is the fallback.
VENV := $(PYTHON) -m venv --without-pip .venv \
	&& $(PYTHON) -m pip --python $(BIN)/python install --quiet --no-compile pip 2>/dev/null \
	|| $(PYTHON) -m venv .venv
INSTALL := $(BIN)/python -m pip install --no-compile
else
VENV := "$(UV)" venv --quiet --seed --python $(PYTHON) .venv
INSTALL := "$(UV)" pip install --python $(BIN)/python
endif
INSTALL += --quiet --constraint constraints.txt
# Many tests start a Python, and each would compile the source anew where bytecode is not kept.
PYTEST := $(BIN)/python -m compileall -q src && $(BIN)/python -m pytest --numprocesses auto

.PHONY: demo test test-slow coverage test-core test-instrumentors lint docs

# Installing compiles nothing, so the demo keeps the bytecode of the few modules that it uses.
demo: .venv/demo
	PYTHONDONTWRITEBYTECODE= $(BIN)/evalbook demo

# The quick loop.
test: .venv/development
	$(PYTEST) -m "not slow"

# The rest: other databases, the browser, worker processes and long simulations.
test-slow: .venv/development
	$(PYTEST) -m slow

coverage: .venv/development
	$(PYTEST) --cov

# The library alone, on another Python and with its newest dependencies.
test-core:
	$(PYTHON) -m venv --clear .venv-core
	.venv-core/bin/python -m pip install --quiet --only-binary :all: --editable ".[openai,pandas]" \
		hypothesis pytest pytest-timeout pytest-xdist uvloop
	.venv-core/bin/python -m pytest --numprocesses auto $(CORE_TESTS)

# Real SDKs under LangChain's and OpenLLMetry's instrumentors, which the other tests do without.
test-instrumentors:
	$(PYTHON) -m venv --clear .venv-instrumentors
	.venv-instrumentors/bin/python -m pip install --quiet --constraint constraints.txt \
		--editable ".[openai]" --requirement tests/instrumentors/requirements.txt
	REQUIRE_INSTRUMENTORS=1 .venv-instrumentors/bin/python -m pytest tests/instrumentors

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual, as site/index.html. A broken link fails it.
docs: .venv/development
	PATH=$(CURDIR)/$(BIN):$$PATH $(BIN)/mkdocs build

$(BIN)/python:
	$(VENV)

.venv/demo: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[server]"
	touch $@

# Some packages hold files that are not meant to compile.
.venv/development: pyproject.toml constraints.txt requirements-dev.txt | $(BIN)/python
	$(INSTALL) --editable ".[all]" --requirement requirements-dev.txt
	$(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib || true
	touch $@ .venv/demo
