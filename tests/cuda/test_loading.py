"""The real extension, with or without a GPU, and what happens in its absence."""

import contextlib
import importlib.util
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from solver import BlockCholeskySolver, _build_info, _cuda
from solver import _program as program
from solver import _sparse as sparse
from tests.cuda.test_layer import pose_graph, train
from tests.sparse import problems as p

BUILT = importlib.util.find_spec("solver._cuda_native") is not None
GPU = torch.device("cuda", 0)


@pytest.fixture
def fresh():
    for cached in _cuda.extension, _cuda._works:
        cached.cache_clear()
    yield
    for cached in _cuda.extension, _cuda._works:
        cached.cache_clear()


@pytest.fixture
def not_built(fresh, monkeypatch):
    monkeypatch.setitem(sys.modules, "solver._cuda_native", None)


def test_importing_the_package_loads_no_cuda():
    check = "import sys, solver; assert 'solver._cuda_native' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_without_the_extension_one_warning_gives_the_remedy(not_built):
    with pytest.warns(RuntimeWarning, match="not built.*nvcc.*SOLVER_BUILD") as caught:
        assert not program.available(GPU) and not sparse.backend.serves(GPU)
        assert sparse.backend.products(p.grid_pattern(2), GPU) is None
    assert len(caught) == 1
    assert "not built (needs nvcc" in _build_info.describe()


@pytest.mark.skipif(not BUILT, reason="the CUDA extension is not built")
def test_an_error_from_cuda_becomes_the_warning(fresh, monkeypatch):
    """There is no thousandth GPU, and perhaps no driver."""
    stream = SimpleNamespace(device=GPU, device_index=1000, cuda_stream=0)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    with pytest.warns(RuntimeWarning, match="CUDA failed while selecting the device"):
        assert not _cuda.serves(GPU)


def test_the_description():
    rows = dict(line.split("  ", 1) for line in _build_info.describe().splitlines())
    assert torch.__version__ in rows["torch"] and "instruction set" in rows["block Cholesky"]
    assert ("sm_" if BUILT else "not built") in rows["CUDA kernels"]


@pytest.mark.cuda
@pytest.mark.parametrize("solver", [None, BlockCholeskySolver])
def test_a_gpu_works_without_the_extension(gpu, not_built, solver):
    options = {"linear_solver_cls": solver}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actual = train(*pose_graph(gpu, **options), backward_mode="implicit")
    assert sum("has no kernels" in str(warning.message) for warning in caught) == 1
    torch.testing.assert_close(actual, train(*pose_graph("cpu", **options), backward_mode="implicit"))
