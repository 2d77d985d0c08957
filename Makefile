# Each target installs what it needs into $(VENV), and after that needs no package index.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
WORKERS ?= 2

# Packages are compiled as they are imported, which is quicker than compiling all of them, if it is done once.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
# Named after the contents of setup.cfg: an edit installs again, and a mere checkout does not.
STAMP := $(VENV)/stamps/$(firstword $(shell cksum < setup.cfg))

.PHONY: env demo test test-hub lint format docs dist

env: $(STAMP)/test $(STAMP)/dev $(STAMP)/docs

demo: $(STAMP)/core
	$(BIN)/pipehelper demo $(ARGS)

# In their own order: sorted by size, the files with a few slow tests would come last, and leave a worker idle.
test: $(STAMP)/test
	$(BIN)/pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder $(ARGS)

test-hub: $(STAMP)/test
	$(BIN)/pytest -m hub $(ARGS)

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

$(STAMP)/test $(STAMP)/dev $(STAMP)/docs: $(STAMP)/core
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' --editable '.[$(@F)]'
	@touch $@
