# The benchmarks; docs/performance.md describes them. Needs $(PY), the project's Python, and $(VENV), its stamp.

PEERS_VENV ?= build/peers
CERES_DRIVER ?= build/ceres/driver
BENCHMARKS = $(PY) -m benchmarks --peers-venv $(PEERS_VENV) --ceres-driver $(CERES_DRIVER) $(if $(ONLY),--only $(ONLY))

.PHONY: data benchmarks benchmarks-quick

data: ## Download the public data sets into data/, or into $SOLVER_DATA
	$(PYTHON) -m benchmarks.data

benchmarks: $(VENV) ## Set up the peers, measure beside them, and rewrite docs/performance.md (ONLY=a,b for some sections)
	$(BENCHMARKS)

benchmarks-quick: $(VENV) ## Run the benchmarks at small sizes, and leave the docs alone
	$(BENCHMARKS) --quick
