# `make test-pythons` runs the capture tests on each supported Python, in a .venv-3.N of its own.
# Each brings its own PyTorch, a download of several gigabytes. 3.12 gets the oldest that is supported.

PYTHONS ?= 3.11 3.12 3.13 3.14
TORCH_3.12 := torch==2.11.*

# A Python that has the version of .venv uses .venv.
OWN_PYTHON := $(shell .venv/bin/python -c 'import sys; print(*sys.version_info[:2], sep=".")' 2>/dev/null)
venv_for = $(if $(filter $(OWN_PYTHON),$(1)),.venv,.venv-$(1))

.PHONY: test-pythons
test-pythons: $(foreach version,$(filter-out $(OWN_PYTHON),$(PYTHONS)),.venv-$(version)/.installed)
	$(foreach version,$(PYTHONS),$(call venv_for,$(version))/bin/python -m pytest -q -m "not slow" tests/capture &&) true

.venv-%/.installed:
	@test -x .venv-$*/bin/python || { \
		for python in python$* "$$(uv python find $* 2>/dev/null)" "$${PYENV_ROOT:-$$HOME/.pyenv}"/versions/$*.*/bin/python; do \
			"$$python" -m venv .venv-$* 2>/dev/null && exit 0; \
		done; \
		conda=$$(command -v micromamba || command -v mamba || command -v conda) \
			&& "$$conda" create --yes --quiet --prefix $(CURDIR)/.venv-$* --channel conda-forge python=$* pip; \
	} || { echo "Please install Python $* (uv python install $*), or leave it out: make test-pythons PYTHONS=3.12"; exit 1; }
	.venv-$*/bin/python -m pip install --quiet "$(or $(TORCH_$*),torch)" bytecode numpy pygments pytest setuptools
	touch $@
