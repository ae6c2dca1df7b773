# Checks of the CUDA back end; docs/gpu.md describes them. Needs $(PY), the project's Python, and $(VENV), its stamp.

.PHONY: cuda-check cuda-compile cuda-host cuda-asan gpu-check gpu-build gpu-test gpu-benchmark gpu-sanitize

cuda-check: $(VENV) ## Prove the CUDA kernels without a GPU (needs nvcc)
	$(MAKE) -j2 --output-sync cuda-host cuda-asan

cuda-compile: $(VENV)
	SOLVER_BUILD=cuda SOLVER_WERROR=1 $(PY) setup.py -q build_ext --inplace
	$(PY) -c "import solver._cuda_native"

cuda-host: cuda-compile
	$(PY) -m tests.cuda.host
	$(PY) -m pytest -q tests/cuda -m "not cuda"
	SOLVER_PRETEND_GPU=1 $(PY) -m pytest -q tests/cuda/test_layer.py tests/cuda/test_loading.py \
	    -m cuda -k "not spellings and not GaussNewton"

# Python itself is not instrumented, so the sanitizer is preloaded; it needs libstdc++ by then to follow exceptions.
cuda-asan: $(VENV)
	$(PY) -m tests.cuda.host --sanitize
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:detect_stack_use_after_return=0 OMP_NUM_THREADS=1 \
	$(PY) -m pytest -q --capture=sys tests/cuda/test_sparse.py tests/cuda/test_program.py \
	    -m "not cuda" -k "not barrier"

# The rest uses the system's Python, and downloads nothing.
GPU_PY ?= python3
GPU_TEST = $(GPU_PY) -m pytest -q -p no:cacheprovider -m cuda
SMALL_CASE = tests/cuda/test_sparse.py tests/cuda/test_program.py -k "(awkward and lists) or tall_costs or opcode or rows"

gpu-check: gpu-build ## Build offline, then test, time and sanitize on a GPU
	$(MAKE) -j1 --keep-going gpu-test gpu-benchmark gpu-sanitize

# Away from pyproject.toml, which an older setuptools cannot read.
gpu-build:
	$(GPU_PY) -c "import sys, torch; torch.cuda.is_available() or sys.exit('gpu-check needs a GPU; torch finds none')"
	mkdir -p build/gpu && ln -sf $(addprefix ../../,setup.py csrc solver) build/gpu/
	cd build/gpu && SOLVER_BUILD=all SOLVER_CUDA_ARCHS=$${SOLVER_CUDA_ARCHS:-native} \
	    $(GPU_PY) setup.py -q build_ext --inplace --force

gpu-test:
	SOLVER_REQUIRE_GPU=1 timeout 120 $(GPU_TEST) tests/cuda

gpu-benchmark:
	timeout 150 $(GPU_PY) -u -m benchmarks.gpu

# Torch's caching allocator would hide overruns inside its large blocks. Our own calls to CUDA are all checked, and
# a harmless error inside torch's must not fail the run.
gpu-sanitize:
	@if ! command -v compute-sanitizer >/dev/null; then echo "NOT RUN: compute-sanitizer is not on the PATH"; exit; fi; \
	for tool in memcheck racecheck; do \
	    SOLVER_REQUIRE_GPU=1 PYTORCH_NO_CUDA_MEMORY_CACHING=1 timeout 60 compute-sanitizer --tool $$tool \
	        --report-api-errors no --error-exitcode 1 --kernel-name kns=solver $(GPU_TEST) $(SMALL_CASE) || exit; \
	done
