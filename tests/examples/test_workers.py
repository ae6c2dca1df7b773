"""The layer with many threads, and in the forked workers of a DataLoader."""

import multiprocessing
import os

import pytest
import torch
from torch.utils.data import DataLoader

import solver as th

pytestmark = pytest.mark.slow

BATCH, POSES = 8, 1000  # Enough for the native code to share out its work.


class Chains:
    """Item i is the solution, and the truth, of a batch of pose graphs whose measurements are exact."""

    def __init__(self):
        self.first = torch.cat([torch.arange(POSES - 1), torch.arange(POSES - 7)])
        self.second = torch.cat([torch.arange(1, POSES), torch.arange(7, POSES)])
        poses = th.Array(th.SE2, th.SE2().tensor.repeat(1, POSES, 1), name="poses")
        measured = th.Array(th.SE2, poses[self.first].tensor, name="measured")
        objective = th.Objective()
        objective.add(th.Between(poses[self.first], poses[self.second], measured, th.ScaleCostWeight(1.0)))
        objective.fix(poses[0])
        self.layer = th.TheseusLayer(th.GaussNewton(objective, abs_err_tolerance=1e-20)).double()

    def __len__(self):
        return 4

    def __getitem__(self, i):
        generator = torch.Generator().manual_seed(i)
        tangent, noise = torch.randn(2, BATCH, POSES, 3, dtype=torch.float64, generator=generator)
        noise[:, 0] = 0

        def exp(x):
            return th.SE2.exp_map(x.flatten(0, 1))

        measured = exp(tangent[:, self.first]).between(exp(tangent[:, self.second]))
        inputs = {"poses": exp(tangent + 0.05 * noise), "measured": measured}
        values, _ = self.layer({name: x.tensor.view(BATCH, -1, 4) for name, x in inputs.items()})
        return values["poses"], exp(tangent).tensor.view(BATCH, -1, 4)


@pytest.fixture(autouse=True)
def _restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
def test_forked_workers_after_the_parent_has_used_threads():
    torch.set_num_threads(4)
    chains = Chains()
    torch.testing.assert_close(*chains[0])
    items = list(DataLoader(chains, batch_size=None, num_workers=2, multiprocessing_context="fork", timeout=120))
    assert len(items) == len(chains)
    for found, truth in [*items, chains[1]]:
        torch.testing.assert_close(found, truth)


def test_far_more_threads_than_cores():
    torch.set_num_threads(max(64, 4 * os.cpu_count()))
    torch.testing.assert_close(*Chains()[0])
