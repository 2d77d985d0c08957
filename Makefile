# Each target installs what it needs into $(VENV), and after that needs no package index.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
WORKERS ?= 2
FREE_VENV ?= .venv-free-threaded
FREE_TORCH ?= torch==2.14.1

# Packages are compiled as they are imported, which is quicker than compiling all of them, if it is done once.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
# Named after the contents of setup.cfg: an edit installs again, and a mere checkout does not.
STAMP := $(VENV)/stamps/$(firstword $(shell cksum < setup.cfg))
# In their own order: sorted by size, the files with a few slow tests would come last, and leave a worker idle.
SPREAD := -n $(WORKERS) --dist loadfile --no-loadscope-reorder

.PHONY: env env-torch-only demo test test-hub test-free-threaded lint format docs dist

env: $(STAMP)/test $(STAMP)/dev $(STAMP)/docs

demo: $(STAMP)/core
	$(BIN)/pipehelper demo $(ARGS)

test: $(STAMP)/test
	$(BIN)/pytest $(SPREAD) $(ARGS)

test-hub: $(STAMP)/test
	$(BIN)/pytest -m hub $(ARGS)

# With torch alone, so the tests of other packages skip, which CI=true would forbid.
# Importing Triton, as torch's optimizers do, would turn the GIL on again.
test-free-threaded:
	@$(PYTHON) -c 'import sys; sys.exit("t" not in sys.abiflags and "Set PYTHON to a free-threaded Python.")'
	$(MAKE) env-torch-only VENV='$(FREE_VENV)' TORCH='$(FREE_TORCH)'
	CI= PYTHON_GIL=0 $(FREE_VENV)/bin/pytest $(SPREAD) $(ARGS)

env-torch-only: $(STAMP)/test-core

lint: $(STAMP)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

format: $(STAMP)/dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: $(STAMP)/docs
	$(BIN)/mkdocs build --strict

# The wheel is built from the sdist, which so is checked too.
dist: $(STAMP)/dev
	rm -rf dist
	$(BIN)/python -m build

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# torch comes first, or pip would pick its newest release. It warns at import when numpy is absent.
$(STAMP)/core: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile '$(TORCH)'
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' numpy --editable .
	@rm -rf $(VENV)/stamps && mkdir -p $(@D) && touch $@

$(STAMP)/test $(STAMP)/test-core $(STAMP)/dev $(STAMP)/docs: $(STAMP)/core
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' --editable '.[$(@F)]'
	@touch $@
