# Each target sets up what it needs. PYTHON is the interpreter from which the virtual environment is made.
PYTHON ?= python3
PY := .venv/bin/python
PIP := $(PY) -m pip install --quiet --constraint constraints.txt
NATIVE := $(wildcard csrc/common/* csrc/program/* csrc/cholesky/* csrc/text/*)
VENV := .venv/.installed
DEV := .venv/.dev
THESEUS ?= build/theseus

.PHONY: demo test test-all parity lint docs install-check

demo: $(VENV) ## Train a small network through the solver, and save a picture
	$(PY) examples/demo.py

test: $(DEV) ## Run the quick tests
	$(PY) -m pytest -q -n auto --dist loadfile -m "not slow"

test-all: $(DEV) ## Run the slow ones too
	$(PY) -m pytest -q -n auto --dist loadfile

parity: $(THESEUS)/.installed ## Run the same programs here and on Theseus (needs SuiteSparse's headers)
	SOLVER_REQUIRE_THESEUS=1 PYTHONPATH=$(THESEUS) $(PY) -m pytest -q -n auto tests/parity

lint: $(DEV) ## Check style, types and layers
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	.venv/bin/lint-imports
	.venv/bin/clang-format --dry-run --Werror $$(git ls-files '*.h' '*.cpp' '*.cu' '*.cuh')

docs: $(DEV) ## Build the manual into site/
	$(PY) -m mkdocs build --strict --quiet

install-check: $(DEV) ## Build an sdist and a wheel from it, and use the wheel outside the checkout
	PY=$(abspath $(PY)) bash .ci/install-check

$(PY):
	$(PYTHON) -m venv .venv

# The CUDA kernels are slow to compile, and neither the demo nor most tests use them: see cuda.mk.
$(VENV): pyproject.toml setup.py constraints.txt $(NATIVE) | $(PY)
	$(PIP) torch
	SOLVER_BUILD=program,cholesky,text $(PIP) --editable ".[plot,progress]"
	touch $@

$(DEV): pyproject.toml constraints.txt | $(VENV)
	$(PIP) --upgrade "pip>=25.1"
	$(PIP) --group dev
	touch $@

# Theseus's build imports torch. It stays out of the environment, where its URDF parser would replace ours.
$(THESEUS)/.installed: | $(DEV)
	$(PIP) scikit-sparse==0.4.16
	$(PIP) --upgrade --target $(THESEUS) --no-deps --no-build-isolation \
	    theseus-ai==0.2.3 torchlie==0.1.0 torchkin==0.1.1 semantic-version==2.10.0
	touch $@

include cuda.mk
include torches.mk
include fuzz.mk
-include benchmarks.mk
