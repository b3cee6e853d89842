# Each target installs what it needs into .venv. ARGS goes to the target's program:
#   make test ARGS="-k replay"      make bench ARGS="bus --rounds 5"      make soak ARGS="--seed 7"
PYTHON ?= python3
BIN := .venv/bin
# The tests start many processes, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

# A strict editable install links each file, which lets mypy and import-linter see the package.
# It is made again when a file is added or removed, since that changes the file's folder.
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --config-settings editable_mode=strict
LAYOUT := pyproject.toml $(shell find app backends consumers contracts producers -type d -not -name __pycache__)

.PHONY: demo test test-slow lint soak bench servers

demo: .venv/.plain
	$(BIN)/python examples/big_file/demo.py

test: .venv/.dev
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

test-slow: .venv/.dev
	$(BIN)/pytest -m slow --timeout 1800 $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: .venv/.dev
	$(BIN)/python -m tests.faults $(ARGS)

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(ARGS)

servers: .venv/.dev
	$(BIN)/python -m tests.servers

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Tokenbus needs Python 3.11 or later: name one, as in make demo PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.plain: $(LAYOUT) build/.linked | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

.venv/.dev: $(LAYOUT) build/.linked | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/.plain

# The links live in build/, so removing that folder also calls for a new install.
build/.linked:
	@mkdir -p build && touch $@
