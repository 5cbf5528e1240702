# Each target first sets up what it needs, in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
CONDA ?= micromamba
BIN := $(VENV)/bin
BENCHMARKS := $(filter-out benchmarks/_%,$(sort $(wildcard benchmarks/*.py)))

EXTRAS_lab := lab
EXTRAS_dev := lab,timm,hf,test,lint
EXTRAS_targets := tensorrt,coreml,openvino
EXTRAS_bench := lab,timm,hf,test,bench

.PHONY: help lab targets test test-detectron2 lint bench

help:
	@echo "make lab     open the first notebook in JupyterLab (your copies are in scratch/)"
	@echo "make targets install TensorRT-RTX, LiteRT, Core ML and OpenVINO"
	@echo "make test    run the tests"
	@echo "make test-detectron2   export real detectron2, in its own conda environment"
	@echo "make lint    check style, types and layers"
	@echo "make bench   measure speed beside other tools"
	@echo 'ARGS="..." goes on to JupyterLab or pytest.'

lab: $(VENV)/.installed-lab
	$(BIN)/python -m kit lab scratch $(ARGS)

targets: $(VENV)/.installed-targets
	$(BIN)/python -m kit setup litert

# Exporting is mostly Python, so two processes of one thread beat one of two.
test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

test-detectron2: .venv-detectron2/.installed
	.venv-detectron2/bin/python -m pytest tests/detectors/test_detectron2.py $(ARGS)

# detectron2 is on conda-forge and not on PyPI, and it is built against one version of torch.
.venv-detectron2/.installed: pyproject.toml
	@command -v $(CONDA) >/dev/null || { echo "This needs micromamba, or CONDA=conda."; exit 1; }
	rm -rf $(@D)
	$(CONDA) create -y -q -p $(CURDIR)/$(@D) --override-channels -c conda-forge \
		python=3.12 "detectron2=0.6=*cpu*" torchvision pip
	$(@D)/bin/python -m pip install -q -e . pytest
	$(@D)/bin/python -c "import detectron2"
	@touch $@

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
