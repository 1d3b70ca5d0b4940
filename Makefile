PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

# Values reach the shell through the environment, so spaces, quotes and $ in them stay text.
override DATA := $(value DATA)
override ROOT := $(value ROOT)
override ON := $(value ON)
override WORKERS := $(value WORKERS)
override SITE := $(value SITE)
override SCALE := $(value SCALE)
override BASELINES := $(value BASELINES)
export DATA ROOT ON WORKERS SITE SCALE BASELINES
PLACE = $(if $(ROOT),--root "$$ROOT") $(if $(ON),--on "$$ON") $(if $(SITE),--site "$$SITE")
FLAGS = $(if $(DATA),--data "$$DATA") $(if $(SCALE),--scale "$$SCALE") $(if $(WORKERS),--workers "$$WORKERS")
METHODS = $(if $(BASELINES),--baselines "$$BASELINES")

.PHONY: reproduce-small reproduce-owt reproduce-lm1b reproduce-owt-fast reproduce-lm1b-fast
.PHONY: study-compute study-compute-small study-claims study-few-steps
.PHONY: quickstart demo sweep-quick sweep-demo tensorboard chaos bench gpu-check install test test-clusters lint

quickstart demo study-compute study-compute-small study-claims study-few-steps: install
	$(BIN)/duo-scale reproduce $@ $(PLACE) $(FLAGS) $(METHODS) $(ARGS)

reproduce-small reproduce-owt reproduce-lm1b reproduce-owt-fast reproduce-lm1b-fast: reproduce-%: install
	$(BIN)/duo-scale reproduce $* $(PLACE) $(FLAGS) $(METHODS) $(ARGS)

sweep-quick sweep-demo: install
	$(BIN)/duo-scale sweep $@ $(PLACE) $(FLAGS) $(ARGS)

tensorboard: install
	$(BIN)/duo-scale tensorboard $(if $(ROOT),--root "$$ROOT") $(ARGS)

chaos: install
	$(BIN)/python -m tests.chaos $(ARGS)

bench: install
	$(BIN)/duo-scale bench $(if $(ROOT),--root "$$ROOT") $(ARGS)

# It installs nothing, as a GPU machine may have no network. Unless given PYTHON, it prefers `make install`'s.
CHECK_PYTHON = $(if $(and $(filter file,$(origin PYTHON)),$(wildcard $(VENV)/installed)),$(BIN)/python,$(PYTHON))
gpu-check:
	$(CHECK_PYTHON) -m duo_scale.tools.gpu_check $(if $(DATA),--data "$$DATA") $(ARGS)

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m quick $(ARGS)

# One process more than the cores, as these tests spend much of their time waiting.
test-clusters: install
	$(BIN)/pip install --quiet 'triton>=3.6,<3.8'
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m 'not quick and not exhaustive' $(ARGS)

lint: install
	$(BIN)/ruff check && $(BIN)/ruff format --check && $(BIN)/mypy && $(BIN)/lint-imports --no-logo

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "duo-scale needs Python 3.11 or later: run make with PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev,eval]'
	@touch $@
