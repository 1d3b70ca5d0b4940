PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

# Values reach the shell through the environment, so spaces, quotes and $ in them stay text.
override DATA := $(value DATA)
override ROOT := $(value ROOT)
override ON := $(value ON)
override WORKERS := $(value WORKERS)
export DATA ROOT ON WORKERS
FLAGS = $(if $(ROOT),--root "$$ROOT") $(if $(ON),--on "$$ON") $(if $(WORKERS),--workers "$$WORKERS") $(ARGS)

.PHONY: demo bench install test lint

demo: install
	$(BIN)/duo-scale reproduce demo $(if $(DATA),--data "$$DATA") $(FLAGS)

bench: install
	$(BIN)/duo-scale bench $(if $(ROOT),--root "$$ROOT") $(ARGS)

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

lint: install
	$(BIN)/ruff check && $(BIN)/ruff format --check && $(BIN)/mypy && $(BIN)/lint-imports --no-logo

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "duo-scale needs Python 3.11 or later: run make with PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	@touch $@
