"""Run by .ci/install-check against an installed package: `installed.py native` or `installed.py eager`."""

import sys
import warnings
from pathlib import Path

import torch

import solver as th

package = Path(th.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists(), package

# A chain of unit steps from a fixed origin, long enough to need a sparse solver: pose i lies at i times the step.
n, step = 600, torch.tensor([[1.0, 0.0, 0.0]], dtype=torch.float64, requires_grad=True)
poses, objective = th.Array(th.SE2, th.SE2().tensor.double().repeat(1, n, 1), "poses"), th.Objective(torch.float64)
objective.add(th.Between(poses[:-1], poses[1:], th.SE2(step), th.ScaleCostWeight(1.0)))
objective.fix(poses[0])
layer = th.TheseusLayer(th.GaussNewton(objective))
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        end = layer({}, {"backward_mode": "implicit"})[0]["poses"][0, -1, 0]
end.backward()
assert abs(end.item() - (n - 1)) < 1e-6 and abs(step.grad[0, 0] - (n - 1)) < 1e-4, (end, step.grad)
assert f"): {sys.argv[1]}" in layer.optimizer.explain(), layer.optimizer.explain()
assert len(caught) == (sys.argv[1] == "eager"), [str(warning.message) for warning in caught]
print(f"The installed package solves on the {sys.argv[1]} path.", *(warning.message for warning in caught))
