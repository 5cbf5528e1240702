# Each target first sets up what it needs, in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BENCHMARKS := $(filter-out benchmarks/_%,$(sort $(wildcard benchmarks/*.py)))

EXTRAS_lab := lab
EXTRAS_dev := lab,timm,hf,test,lint
EXTRAS_bench := lab,timm,hf,test,bench

.PHONY: help lab test lint bench

help:
	@echo "make lab     open the first notebook in JupyterLab (your copies are in scratch/)"
	@echo "make test    run the tests"
	@echo "make lint    check style, types and layers"
	@echo "make bench   measure speed beside other tools"
	@echo 'ARGS="..." goes on to JupyterLab or pytest.'

lab: $(VENV)/.installed-lab
	$(BIN)/python -m kit lab scratch $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-bench
	@status=0; for script in $(BENCHMARKS); do \
		echo "== $$script"; $(BIN)/python $$script || status=1; \
	done; exit $$status

# pip is the last thing that venv writes, so a set-up that broke off is done again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Python 3.11 or newer is needed. Name one: make $(MAKECMDGOALS) PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install -e ".[$(EXTRAS_$*)]"
	@touch $@
