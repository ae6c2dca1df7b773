"""Two processes under DistributedDataParallel, joined by gloo over the loopback interface, against one process."""

import datetime
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from examples import distributed

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32" or not dist.is_available(), reason="needs gloo on loopback"),
]

# The series that lose a reading. Rank 1 has the odd ones.
LOST = {"none fails": [], "one fails": [3], "a whole rank fails": [1, 3, 5], "none fails again": []}


def model_and_batch():
    torch.manual_seed(1)
    model, (readings, quality, truth) = distributed.Fitter(), distributed.series(7)
    return model, (readings.nan_to_num(1), quality, truth)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


def run_rank(rank, folder):
    address, timeout = (folder / "rendezvous").as_uri(), datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=address, rank=rank, world_size=2, timeout=timeout)
    model, (readings, *rest) = model_and_batch()
    parallel, results = torch.nn.parallel.DistributedDataParallel(model), {}
    for case, lost in LOST.items():
        spoilt = readings.clone()
        spoilt[lost, 0] = torch.nan
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results[case] = gradients(model, distributed.share_of_loss(parallel, (spoilt, *rest)))
        assert any("The solve failed" in str(w.message) for w in caught) == (rank == 1 and bool(lost))
    results["errors"] = distributed.main(["--steps", "20"])
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """What each rank found."""
    folder, loopback = tmp_path_factory.mktemp("ranks"), "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    command, root = [sys.executable, "-m", "tests.examples.test_distributed"], Path(__file__).parents[2]
    processes = [subprocess.Popen([*command, str(rank), folder], cwd=root, env=environment) for rank in range(2)]
    try:
        assert [process.wait(timeout=180) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", LOST)
def test_gradients_equal_those_of_one_process_on_the_good_series(ranks, case):
    model, batch = model_and_batch()
    good = [i for i in range(7) if i not in LOST[case]]
    expected = gradients(model, distributed.errors(model, *(x[good] for x in batch)).mean())
    assert expected["offset"].all()  # The parameter that only the err_fn captures.
    for results in ranks:
        torch.testing.assert_close(results[case], expected)


def test_the_ranks_learn_and_stay_in_step(ranks):
    before, after = ranks[0]["errors"]
    assert 0 < after < 0.7 * before and ranks[1]["errors"] == (before, after)


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
