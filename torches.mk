# The tests on the oldest torch that pyproject.toml allows, and on the newest that pip finds. Each gets an environment
# in TORCHES, and both use the checkout's extensions, which do not link torch. On Linux, PyPI's builds bring about 6 GB
# of CUDA each; PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu selects the CPU builds.
TORCHES ?= build/torches
TESTS ?= tests
TORCH_oldest := torch==$(shell sed -n 's/^dependencies.*"torch>=\([0-9.]*\)".*/\1/p' pyproject.toml)
TORCH_newest := torch

.PHONY: test-torches test-torch-oldest test-torch-newest torch-oldest torch-newest

test-torches: ## Run the tests on the oldest and the newest torch (TESTS=... for some of them)
	$(MAKE) -j1 --keep-going test-torch-oldest test-torch-newest

test-torch-oldest test-torch-newest: test-torch-%: torch-% $(VENV)
	$(TORCHES)/$*/bin/python -c "import torch; print('torch', torch.__version__)"
	PYTHONPATH=$(CURDIR) $(TORCHES)/$*/bin/python -m pytest -q -n auto --dist loadfile $(TESTS)

# No stamp file, since the newest torch changes while the checkout does not.
torch-oldest torch-newest: torch-%:
	test -x $(TORCHES)/$*/bin/python || $(PYTHON) -m venv $(TORCHES)/$*
	$(TORCHES)/$*/bin/python -m pip install --quiet "pip>=25.1"
	$(TORCHES)/$*/bin/python -m pip install --quiet --no-compile --upgrade "$(TORCH_$*)" numpy scipy --group test
