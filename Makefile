# Needs only make and Python 3.11 or later. Each target installs what it uses into .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PACKAGE := .venv/.package-installed
TOOLS := .venv/.tools-installed
PEERS := .venv/.peers-installed
OLD_CELERY := .venv/old-celery
NEW_PYTHON ?= python3.14
MODEL_SERVER := .venv-model/.installed

.PHONY: help demo test old-celery new-python lint format bench chaos real-model lock tools bytecode

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-11s %s\n", $$1, $$2 }' Makefile

demo: $(PACKAGE) bytecode ## Run the demonstration, which needs no API key
	$(BIN)/python examples/demo.py

test: $(TOOLS) bytecode ## Run the tests; ARGS="-k name" picks some
	$(BIN)/pytest --numprocesses 4 --dist worksteal $(ARGS)

old-celery: $(OLD_CELERY)/.installed bytecode ## Run a few real workers on the oldest Celery that is allowed
	PYTHONPATH=$(CURDIR)/$(OLD_CELERY) $(BIN)/pytest --numprocesses 2 tests/workers/test_stock_workers.py -k "only_slot or with_ours"

new-python: $(TOOLS) ## Check that keys are the same on the newest Python; NEW_PYTHON=PATH says where that is
	$(INSTALL) uv
	$(BIN)/uv venv --quiet --clear --python $(NEW_PYTHON) .venv-new
	$(BIN)/uv pip install --quiet --python .venv-new/bin/python --constraint requirements-dev.txt --editable . pytest pytest-timeout
	.venv-new/bin/pytest --noconftest tests/compositions/test_keys.py tests/unit/test_fingerprint.py tests/unit/test_annotations.py

lint: $(TOOLS) ## Check style, formatting, types and the layers of imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(TOOLS) ## Sort imports and format the code
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

bench: $(PEERS) bytecode ## Measure speed beside the peers; ARGS=--help lists the benchmarks
	$(BIN)/python -m tests.bench $(ARGS)

chaos: $(TOOLS) bytecode ## Run batches while workers and servers are killed
	$(BIN)/python -m tests.chaos $(ARGS)

real-model: $(TOOLS) $(MODEL_SERVER) ## Run a batch on a small real model; downloads PyTorch and the model
	$(BIN)/python -m tests.real_model .venv-model/bin/transformers

lock: | $(BIN)/python ## Bring requirements-dev.txt into line with pyproject.toml; ARGS=--upgrade takes newer versions
	$(INSTALL) uv
	echo "-e ." | $(BIN)/uv pip compile - --group dev --universal --python-version 3.11 --quiet --no-annotate \
		--no-emit-package lazybridge-worker --custom-compile-command "make lock" -o requirements-dev.txt $(ARGS)

tools: $(TOOLS)

# Each of these starts many processes. Where Python is told to write no bytecode, each would compile the package anew.
bytecode: | $(BIN)/python
	@$(BIN)/python -m compileall -q lazybridge_worker

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

$(PACKAGE): pyproject.toml | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

$(TOOLS): pyproject.toml requirements-dev.txt | $(BIN)/python
	$(INSTALL) --requirement requirements-dev.txt --editable .
	@touch $@ $(PACKAGE)

$(PEERS): $(TOOLS)
	$(INSTALL) "pip>=25.1"
	$(INSTALL) --group bench
	@touch $@

$(OLD_CELERY)/.installed: $(TOOLS)
	$(INSTALL) --no-deps --upgrade --target $(OLD_CELERY) celery==5.5.0 kombu==5.5.2 redis==5.2.1
	@touch $@

$(MODEL_SERVER):
	$(PYTHON) -m venv .venv-model
	.venv-model/bin/python -m pip install --quiet torch==2.13.0 "transformers[serving]" requests pillow
	@touch $@
