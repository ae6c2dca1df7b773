FUZZ_SEED ?= 1000
FUZZ_COUNT ?= 1700

.PHONY: fuzz

fuzz: $(DEV) ## Hold random residuals against plain torch, for about five minutes
	$(PY) -m tests.program.fuzz $(FUZZ_SEED) $(FUZZ_COUNT)
