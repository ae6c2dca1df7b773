import contextlib
import os
from pathlib import Path

import pytest
import torch

with contextlib.suppress(ModuleNotFoundError):  # `make gpu-check` runs tests/cuda without it.
    import hypothesis

    hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
    hypothesis.settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # The workers already fill the cores; tests of threading ask for more themselves.


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data():
    """data("posegraph/intel.g2o") is the path of a public data set; the test is skipped where it is absent."""
    root = Path(__file__).parents[1] / os.environ.get("SOLVER_DATA", "data")

    def find(name):
        if not (root / name).exists():
            pytest.skip(f"{name} is not in {root}; run `make data`, or set SOLVER_DATA to a copy")
        return root / name

    return find


@pytest.fixture(params=[True, False], ids=["native", "eager"])
def native(request):
    """For Objective(native=...): runs a test on both paths."""
    return request.param
