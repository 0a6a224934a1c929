# ARGS takes Hydra overrides: make table3 ARGS="dataset=tng dataset.root=data"
VENV ?= .venv
ARGS ?=
# Any version works, since it only installs uv. It is resolved outside the checkout, where pyenv
# would read .python-version and, if that version is missing, select the system's Python.
PYTHON ?= $(shell cd / && python3 -c 'import sys; print(sys.executable)')

BIN := $(VENV)/bin
HALO_RF := $(BIN)/python -m halo_rf
UV_BOOTSTRAP := $(shell uv --version >/dev/null 2>&1 || echo .uv/bin/uv)
UV := $(or $(UV_BOOTSTRAP),uv)
INSTALL := $(UV) pip install --quiet --python $(BIN)/python --compile-bytecode --constraint requirements.lock

PYTHON_VERSION := $(shell cat .python-version)
VENV_VERSION := $(shell $(BIN)/python -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null)
INSTALL_INPUTS := pyproject.toml requirements.lock $(if $(filter $(PYTHON_VERSION),$(VENV_VERSION)),,create-venv)

# Disables globbing, which would expand the brackets in features.ranks=[1,2,7].
.SHELLFLAGS := -fc
.DEFAULT_GOAL := help
.PHONY: help setup run sample train efs tune compare predict groups fetch ui
.PHONY: paper tables table1 table2 table3 figures test test-slow lint bench weights lock create-venv

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z].*## / {printf "  %-23s %s\n", $$1, $$2}' Makefile
	@echo 'ARGS takes Hydra overrides: make table3 ARGS="dataset=tng dataset.root=data"'

setup: $(VENV)/.installed ## Install into .venv; the other targets do so automatically

run: efs ## Search the feature subsets of the default dataset, the mock

efs train tune compare: setup ## Run that command on the mock, unless ARGS names a dataset
	@$(HALO_RF) $@ $(ARGS)

predict groups: setup ## Predict masses of groups, or find groups: ARGS="dataset=table dataset.path=FILE"
	@$(HALO_RF) $@ $(ARGS)

sample fetch ui: setup ## Select halos, download TNG, or browse the runs
	@$(HALO_RF) $@ $(ARGS)

paper: setup ## Write the paper's tables and figures, and report.html
	@$(HALO_RF) paper $(ARGS)

tables figures: setup ## Write only that part of the paper
	@$(HALO_RF) paper parts=[$@] $(ARGS)

table1 table2 table3: setup ## Write one table
	@$(HALO_RF) paper parts=[$@] $(ARGS)

test: $(VENV)/.installed-dev ## Run the tests
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 -m "not slow" $(ARGS)

test-slow: $(VENV)/.installed-dev ## Run the slow tests: browser, servers, signals, installation
	$(BIN)/python -m pytest -q -n auto --maxprocesses 2 -m slow $(ARGS)

lint: $(VENV)/.installed-dev ## Check style, types and import layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.installed-bench ## Run the benchmarks; ARGS=engine runs one
	$(BIN)/python -m benchmarks $(ARGS)

weights: setup ## Retrain the built-in group finder, into halo_rf/finder/weights or ARGS=DIR
	$(BIN)/python -m halo_rf.finder $(ARGS)

lock: | $(UV_BOOTSTRAP) ## Rewrite requirements.lock, keeping its pins; ARGS=--upgrade upgrades them
	$(UV) pip compile pyproject.toml --quiet --universal --python-version $(PYTHON_VERSION) --all-extras \
		--no-header --no-annotate --output-file requirements.lock $(ARGS)

.uv/bin/uv:
	$(if $(PYTHON),,$(error Neither uv nor python3 is on PATH. Install one, or set PYTHON=PATH))
	@echo "Installing uv into .uv ..."
	@"$(PYTHON)" -m venv .uv
	@.uv/bin/python -m pip install --quiet --disable-pip-version-check --constraint requirements.lock uv

# Runs if VENV is missing, broken or of another Python version. uv reads .python-version, and
# downloads that version if it is not installed.
create-venv: | $(UV_BOOTSTRAP)
	@if [ -f $(VENV)/pyvenv.cfg ]; then \
		echo "Replacing $(VENV), which does not run Python $(PYTHON_VERSION) ..."; \
	elif [ -n "$$(ls -A $(VENV) 2>/dev/null)" ]; then \
		echo "Error: VENV=$(VENV) exists and is not a virtual environment. Move it, or set VENV=DIR." >&2; \
		exit 1; \
	fi
	@$(UV) venv --quiet --clear $(VENV)

$(VENV)/.installed: $(INSTALL_INPUTS) | $(UV_BOOTSTRAP)
	@echo "Installing halo_rf into $(VENV) ..."
	@$(INSTALL) --editable .
	@touch $@

$(VENV)/.installed-%: $(INSTALL_INPUTS) | $(UV_BOOTSTRAP)
	@echo "Installing halo_rf[$*] into $(VENV) ..."
	@$(INSTALL) --editable ".[$*]"
	@touch $@ $(VENV)/.installed
