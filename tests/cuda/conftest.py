import contextlib
import importlib.util
import os
import shutil
import sys

import pytest
import torch

from solver import _cuda
from solver import _program as program
from solver._sparse import symbolic


@pytest.fixture(scope="session", autouse=True)
def _cpu_extensions():
    if not (symbolic.BUILT and program.available(torch.device("cpu"))):
        pytest.skip("the CUDA back end needs the CPU extensions, which are not built")


@pytest.fixture(scope="session")
def host():
    if sys.platform != "linux" or not importlib.util.find_spec("pybind11"):
        pytest.skip("the host build of the kernels needs Linux and pybind11")
    from tests.cuda import host

    if not shutil.which(host.COMPILER):
        pytest.skip(f"the host build of the kernels needs {host.COMPILER}")
    return host


@pytest.fixture(scope="session")
def gpu():
    if os.environ.get("SOLVER_PRETEND_GPU"):
        return importlib.import_module("tests.cuda.pretend").DEVICE
    if not torch.cuda.is_available():
        (pytest.fail if os.environ.get("SOLVER_REQUIRE_GPU") else pytest.skip)("torch finds no GPU")
    assert not _cuda.obstacle(0)
    return torch.device("cuda")


@pytest.fixture(autouse=True)
def _no_device_asserts():
    """Catching the exception is of no use on CUDA."""
    yield
    if pretend := sys.modules.get("tests.cuda.pretend"):
        met, pretend.state.device_asserts = pretend.state.device_asserts, []
        assert not met


@pytest.fixture(scope="session", params=["host", pytest.param("gpu", marks=pytest.mark.cuda)])
def kernels(request):
    """`with kernels(seed) as device`: tensors on that device are served by the CUDA kernels."""
    target = request.getfixturevalue(request.param)
    return target.serving if request.param == "host" else lambda seed=0: contextlib.nullcontext(target)
