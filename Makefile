# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-long lint

demo: .venv/installed
	$(BIN)/dasgd demo

# Tests start many processes, which would each compile the package where bytecode is not kept.
test: .venv/installed-dev
	$(BIN)/python -m compileall -q dasgd_node
	$(BIN)/pytest -n 2 --dist worksteal -m 'not long'

test-long: .venv/installed-dev
	$(BIN)/pytest -n 2 -m long

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	scripts/generate --check

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[dev]'
	touch $@ .venv/installed
