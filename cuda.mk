# Checks of the CUDA back end; docs/gpu.md describes them. Needs $(PY), the project's Python, and $(VENV), its stamp.

.PHONY: cuda-check cuda-compile cuda-host cuda-asan gpu-check

cuda-check: $(VENV) ## Prove the CUDA kernels without a GPU (needs nvcc)
	$(MAKE) -j2 --output-sync cuda-host cuda-asan

cuda-compile: $(VENV)
	SOLVER_BUILD=cuda SOLVER_CUDA_ARCHS=all SOLVER_WERROR=1 $(PY) setup.py -q build_ext --inplace
	$(PY) -c "import solver._cuda_native"

cuda-host: cuda-compile
	$(PY) -m tests.cuda.host
	$(PY) -m pytest -q tests/cuda -m "not cuda"
	$(PY) tests/cuda/check.py --pretend

# Python itself is not instrumented, so the sanitizer is preloaded; it needs libstdc++ by then to follow exceptions.
cuda-asan: $(VENV)
	$(PY) -m tests.cuda.host --sanitize
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:detect_stack_use_after_return=0 OMP_NUM_THREADS=1 \
	$(PY) -m pytest -q --capture=sys tests/cuda/test_sparse.py tests/cuda/test_program.py \
	    -m "not cuda" -k "not barrier"

# This uses the system's Python, and downloads nothing.
GPU_PY ?= python3

gpu-check: ## Build offline, then test, time and sanitize on a GPU
	$(GPU_PY) tests/cuda/check.py
