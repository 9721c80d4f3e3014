# `make lab` opens the tour and `make test` checks everything. Each does its own set-up, in .venv.

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

INSTALLED := .venv/.installed
NODE_MODULES := extension/node_modules/.package-lock.json
BUNDLE := compiler_lab/labextension/package.json
LINK := .venv/share/jupyter/labextensions/compiler-lab

# Two workers. OpenMP threads that spin while they wait would take the other worker's core.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist loadfile
# This one file takes as long as all the others, so its tests are shared between the workers.
SWEEPS := tests/operators/test_opinfo.py

.PHONY: lab test test-all lint setup extension chromium clang fuzz dist clean
.DEFAULT_GOAL := lab

lab: setup
	$(BIN)/jupyter lab $(if $(filter 0,$(shell id -u)),--allow-root) $(LAB_FLAGS) notebooks/tour.ipynb

test: lint chromium clang
	$(PYTEST) -m "not slow"

test-all: lint chromium clang
	$(BIN)/python -m pip install --editable ".[dev,libraries]"
	$(PYTEST) --ignore $(SWEEPS)
	$(PYTEST) --dist load --maxschedchunk 1 $(SWEEPS)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	cd extension && npm run --silent lint

# The link lets JupyterLab see each new build of the extension without another install.
setup: $(INSTALLED) extension
	@$(BIN)/python -m compileall -q compiler_lab
	@test -L $(LINK) || { rm -rf $(LINK) && mkdir -p $(dir $(LINK)) && ln -s $(CURDIR)/$(dir $(BUNDLE)) $(LINK); }
	@$(call provide,command -v $${CXX:-g++} || command -v clang++,g++) || \
		echo "Without a C++ compiler every stage still shows, but code for the CPU runs eagerly."

extension: $(BUNDLE)

chromium:
	@$(call provide,test -n "$$CHROMIUM" || command -v chromium || command -v chromium-browser \
		|| command -v google-chrome,chromium) || { echo "Or set CHROMIUM to the path of a Chrome."; exit 1; }

clang:
	@$(call provide,command -v clang++,clang) || echo "The test of kernels built by clang will be skipped."

# make fuzz FUZZ="--count 2000 --interpret --jobs 16"
fuzz: setup
	$(BIN)/python -m tests.operators.fuzz_many $(FUZZ)

# The sdist and the wheel, in dist/. Neither needs Node.js to install.
dist: setup
	$(BIN)/python -m build

clean:
	rm -rf dist extension/lib extension/node_modules compiler_lab/labextension compiler_lab/report/static test-results

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Compiler Lab needs Python 3.11 or later. Install it, then run: make PYTHON=python3.11"; exit 1; }
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml | $(BIN)/python $(NODE_MODULES)
	rm -rf $(LINK)
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@

$(NODE_MODULES): extension/package-lock.json
	@node -e 'const [a, b] = process.versions.node.split(".").map(Number); process.exit(a * 100 + b < 2019 ? 1 : 0)' \
		|| { echo "Building the extension needs Node.js 20.19 or later, with npm: https://nodejs.org"; exit 1; }
	cd extension && npm ci --no-audit --no-fund

$(BUNDLE): $(NODE_MODULES) extension/build.mjs $(shell find extension/src -type f) | $(INSTALLED)
	cd extension && npm run --silent build

# $(call provide,CHECK,PACKAGE): unless CHECK passes, install Debian's PACKAGE if we may, or else say how to.
provide = { { $(1); } >/dev/null 2>&1 \
	|| { test "$$(id -u)" = 0 && command -v apt-get >/dev/null && apt-get update -qq \
		&& DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $(2); } \
	|| { echo "Please install $(2). On Debian: sudo apt-get install $(2)"; false; }; }

-include tests/capture/pythons.mk
