# Each target first sets up what it needs, in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
CONDA ?= micromamba
NEWEST ?= .venv-newest
BIN := $(VENV)/bin
# On Linux, PyPI's PyTorch brings gigabytes of CUDA libraries. So where there is no NVIDIA GPU,
# `make lab` gives a new .venv conda-forge's CPU build. The other targets take PyPI's, as CI does.
LINUX := $(filter Linux,$(shell uname -s))
NO_GPU := $(if $(filter GPU,$(shell nvidia-smi -L 2>/dev/null)),,yes)
TORCH_FROM ?= $(if $(and $(LINUX),$(NO_GPU),$(filter lab,$(MAKECMDGOALS))),conda-forge,pypi)
BENCHMARKS := $(filter-out benchmarks/_%,$(sort $(wildcard benchmarks/*.py)))

# Exporting is mostly Python, so two processes of one thread beat one of two.
WORKERS ?= 2
PYTEST = -m pytest -n $(WORKERS) --dist worksteal
# The hosts have no converter, not even this user's LiteRT, and CI=true would make that a failure.
# uv compiles nothing ahead, so Python must be free to keep what it compiles.
ON_HOST := CI= KIT_LITERT_ENV=$(CURDIR)/.venv-no-litert PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1
NEED_CONDA = @command -v $(CONDA) >/dev/null || { echo "This needs micromamba, or CONDA=mamba."; exit 1; }
CREATE = $(CONDA) create -y -q -p $(CURDIR)/$(@D) --override-channels -c conda-forge

EXTRAS_lab := lab
EXTRAS_dev := lab,timm,hf,test,lint
EXTRAS_targets := tensorrt,coreml,openvino
EXTRAS_bench := lab,timm,hf,test,bench

.PHONY: help lab targets test test-colab test-binder test-detectron2 test-newest newest lint bench

help:
	@echo "make lab     open the first notebook in JupyterLab (your copies are in scratch/)"
	@echo "make targets install TensorRT-RTX, LiteRT, Core ML and OpenVINO"
	@echo "make test    run the tests"
	@echo "make test-colab        run the tests and notebooks with Colab's versions"
	@echo "make test-binder       build binder/, and run the notebooks in it"
	@echo "make test-detectron2   export real detectron2, in its own conda environment"
	@echo "make test-newest       run the tests with the newest release of every package"
	@echo "make lint    check style, types and layers"
	@echo "make bench   measure speed beside other tools"
	@echo 'ARGS="..." goes on to JupyterLab or pytest.'
	@echo "TORCH_FROM=pypi or conda-forge says where a new .venv gets PyTorch."

lab: $(VENV)/.installed-lab
	$(BIN)/python -m kit lab scratch $(ARGS)

targets: $(VENV)/.installed-targets
	$(BIN)/python -m kit setup litert

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) $(ARGS)

test-colab: .venv-colab/.installed
	$(ON_HOST) KIT_TEST_HOST=colab .venv-colab/bin/python $(PYTEST) -m "not slow" $(ARGS)

test-binder: .venv-binder/.installed
	$(ON_HOST) KIT_TEST_HOST=binder .venv-binder/bin/python $(PYTEST) \
		tests/project/test_notebooks.py tests/hosts/test_binder.py $(ARGS)

# The oldest Python that the kit supports.
.venv-python/.installed:
	$(NEED_CONDA)
	rm -rf $(@D)
	$(CREATE) python=3.11
	@touch $@

# A Colab runtime before the first cell: its packages, without the kit.
.venv-colab-bare/.installed: tests/hosts/colab.txt
	$(NEED_CONDA)
	rm -rf $(@D)
	$(CREATE) python=3.13 uv
	$(@D)/bin/uv pip install -q --python $(@D)/bin/python -r $<
	@touch $@

# The kit on top of it. Jupyter looks for the widgets' front ends in etc/ and share/.
.venv-colab/.installed: .venv-colab-bare/.installed pyproject.toml
	rm -rf $(@D)
	$(<D)/bin/python -m venv --system-site-packages --without-pip $(@D)
	ln -s ../$(<D)/etc ../$(<D)/share $(@D)
	$(@D)/bin/python -m pip install -q --no-compile -c tests/hosts/colab.txt -e . \
		build hypothesis playwright pytest-xdist
	@touch $@

# As repo2docker does it: the environment, then postBuild from the repository's root.
.venv-binder/.installed: binder/environment.yml binder/postBuild pyproject.toml
	$(NEED_CONDA)
	rm -rf $(@D)
	$(CONDA) create -y -q -p $(CURDIR)/$(@D) -f binder/environment.yml
	PATH="$(CURDIR)/$(@D)/bin:$$PATH" binder/postBuild
	$(@D)/bin/python -m pip install -q nbclient pytest pytest-xdist
	@touch $@

test-detectron2: .venv-detectron2/.installed
	.venv-detectron2/bin/python -m pytest tests/exporting/test_detectron2.py $(ARGS)

# detectron2 is on conda-forge and not on PyPI, and it is built against one version of torch.
.venv-detectron2/.installed: pyproject.toml
	$(NEED_CONDA)
	rm -rf $(@D)
	$(CREATE) python=3.12 "detectron2=0.6=*cpu*" torchvision pip
	$(@D)/bin/python -m pip install -q -e . pytest
	$(@D)/bin/python -c "import detectron2"
	@touch $@

test-newest: newest
	$(ON_HOST) $(NEWEST)/bin/python $(PYTEST) $(ARGS)

# Upgraded at every call. The empty list of constraints replaces any that this machine sets for pip.
newest:
	$(PYTHON) -m venv $(NEWEST)
	PIP_CONSTRAINT=/dev/null $(NEWEST)/bin/python -m pip install -q --no-compile \
		--upgrade --upgrade-strategy eager -e ".[$(EXTRAS_dev)]"

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-bench
	@status=0; for script in $(BENCHMARKS); do \
		echo "== $$script"; $(BIN)/python $$script || status=1; \
	done; exit $$status

# conda-forge's Python and PyTorch go in a folder inside .venv, and .venv is built on them.
# py-rattler, the conda project's installer library, fetches them, so that nobody needs conda.
CPU_TORCH := $(VENV)/cpu-torch
INSTALLER := $(VENV)/installer
CPU_PACKAGES := $(shell grep -Eo '(python|pytorch-cpu|torchvision)>?=.*' environment.yml | sed 's/.*/"&"/')
define INSTALL_FROM_CONDA_FORGE
import asyncio, pathlib, sys, rattler
prefix, cache = (pathlib.Path(folder).absolute() for folder in sys.argv[1:3])
async def install():
    machine = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], sys.argv[3:], virtual_packages=machine)
    await rattler.install(packages, prefix, cache_dir=cache)
asyncio.run(install())
endef
export INSTALL_FROM_CONDA_FORGE

# pip is the last thing that venv writes, so a set-up that broke off is done again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Python 3.11 or newer is needed. Name one: make $(MAKECMDGOALS) PYTHON=python3.12"; exit 1; }
ifeq ($(TORCH_FROM),conda-forge)
	@echo "Installing PyTorch for the CPU from conda-forge. The whole set-up takes about 2 GB of disk."
	rm -rf $(CPU_TORCH) $(INSTALLER)
	$(PYTHON) -m venv $(INSTALLER)
	$(INSTALLER)/bin/python -m pip install -q "py-rattler>=0.30,<0.31"
	@$(INSTALLER)/bin/python -c "$$INSTALL_FROM_CONDA_FORGE" $(CPU_TORCH) $(INSTALLER)/cache $(CPU_PACKAGES) || \
		{ echo "Installing from conda-forge failed. To use PyPI alone: make $(MAKECMDGOALS) TORCH_FROM=pypi"; exit 1; }
	rm -rf $(INSTALLER)
	$(CPU_TORCH)/bin/python -m venv --system-site-packages $(VENV)
else ifeq ($(TORCH_FROM),pypi)
	$(if $(LINUX),@echo "Installing PyTorch with CUDA from PyPI. The whole set-up takes about 6 GB of disk.")
	$(if $(LINUX),@echo "For the smaller CPU build: Ctrl-C; rm -rf $(VENV); make $(MAKECMDGOALS) TORCH_FROM=conda-forge")
	$(PYTHON) -m venv $(VENV)
else
	@echo "TORCH_FROM is pypi or conda-forge."; exit 1
endif

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install -e ".[$(EXTRAS_$*)]"
	@touch $@
