"""One program, two libraries: `workloads.py {theseus|solver} NAME [FILE]` prints timings as JSON.

Everything goes through the Theseus interface, so the same lines time both. Theseus gets its fastest CPU
linear solver by name; `solver` gets its defaults.
"""

import importlib
import json
import resource
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

warnings.filterwarnings("ignore")
LIBRARY = sys.argv[1]
th = importlib.import_module(LIBRARY)
F64 = torch.float64
EXACT_ITERATIONS = {"abs_err_tolerance": 0.0, "rel_err_tolerance": 0.0}
Run = Callable[[], float]
IMPLICIT = {"backward_mode": "implicit"}
gradient: list[torch.Tensor] = []  # Of the last training step.
SPARSE = {}
if LIBRARY == "theseus":
    SPARSE = {"linearization_cls": th.SparseLinearization, "linear_solver_cls": th.CholmodSparseSolver}


def scale(value: float) -> Any:
    return th.ScaleCostWeight(torch.tensor(value, dtype=F64))


def se3(row: Sequence[str], name: str) -> Any:
    x, y, z, qx, qy, qz, qw = map(float, row)
    q = torch.tensor([qw, qx, qy, qz], dtype=F64)
    return th.SE3(x_y_z_quaternion=torch.cat([torch.tensor([x, y, z], dtype=F64), q / q.norm()])[None], name=name)


def solve_once(layer: Any, objective: Any, damping: float) -> Run:
    start = {name: var.tensor.clone() for name, var in objective.optim_vars.items()}

    def run() -> float:
        with torch.no_grad():
            layer.forward(start, optimizer_kwargs={"damping": damping, "adaptive_damping": False})
            return objective.error_metric().sum().item()

    return run


def pose_graph(path: str) -> Run:
    """10 iterations on a 3D g2o file, diagonal information only (all that Theseus takes)."""
    poses, objective = {}, th.Objective(dtype=F64)
    for k, line in enumerate(Path(path).read_text().splitlines()):
        tag, *row = line.split()
        if tag == "VERTEX_SE3:QUAT":
            poses[row[0]] = se3(row[1:], f"x{row[0]}")
        elif tag == "EDGE_SE3:QUAT":
            diagonal = torch.tensor([[float(row[9 + i]) for i in (0, 6, 11, 15, 18, 20)]], dtype=F64)
            weight = th.DiagonalCostWeight(th.Variable(diagonal.sqrt()))
            objective.add(th.Between(poses[row[0]], poses[row[1]], se3(row[2:9], f"z{k}"), weight))
    first = next(iter(poses.values()))
    objective.add(th.Difference(first, first.copy(new_name="anchor"), scale(1.0)))
    layer = th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=10, **EXACT_ITERATIONS, **SPARSE))
    return solve_once(layer, objective, 1e-6)


def bundle(path: str) -> Run:
    """3 iterations on a BAL file, intrinsics held fixed."""
    numbers = Path(path).read_text().split()
    n_cameras, n_points, n = map(int, numbers[:3])
    table = torch.tensor([float(v) for v in numbers[3:]], dtype=F64)
    seen, rest = table[: 4 * n].view(n, 4), table[4 * n :]
    raw, xyz = rest[: 9 * n_cameras].view(-1, 9), rest[9 * n_cameras :].view(-1, 3)
    matrices = torch.cat([th.SO3.exp_map(raw[:, :3]).tensor, raw[:, 3:6, None]], dim=2)
    cameras = [th.SE3(tensor=matrices[i : i + 1], name=f"c{i}") for i in range(n_cameras)]
    lens = [[th.Vector(tensor=raw[i, j].view(1, 1), name=f"l{i}_{j}") for j in (6, 7, 8)] for i in range(n_cameras)]
    points = [th.Point3(tensor=xyz[i : i + 1], name=f"p{i}") for i in range(n_points)]
    objective, weight = th.Objective(dtype=F64), scale(1.0)
    for k, (c, p) in enumerate(seen[:, :2].long().tolist()):
        pixel = th.Point2(tensor=seen[k : k + 1, 2:], name=f"u{k}")
        objective.add(th.eb.Reprojection(cameras[c], points[p], pixel, *lens[c], weight=weight))
    layer = th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=3, **EXACT_ITERATIONS, **SPARSE))
    return solve_once(layer, objective, 1.0)


def train_pose_graph(n: int = 256, batch: int = 32) -> Run:
    """One training step: 10 iterations on a batch of looped trajectories, implicit gradient of a loss radius."""

    def noise(size: float) -> Any:
        return th.SE3.exp_map(size * torch.randn(batch, 6, dtype=F64))

    truth = [noise(0.0)]
    for _ in range(n - 1):
        truth.append(truth[-1].compose(noise(0.3)))
    pairs = [(i, i + 1) for i in range(n - 1)] + [(i, i + 16) for i in range(0, n - 16, 2)]
    poses = [th.SE3(tensor=t.compose(noise(0.05)).tensor, name=f"x{i}") for i, t in enumerate(truth)]
    radius = th.Vector(tensor=torch.zeros(1, 1, dtype=F64), name="radius")
    objective, weight = th.Objective(dtype=F64), scale(10.0)
    for i, j in pairs:
        z = th.SE3(tensor=truth[i].between(truth[j]).compose(noise(0.02)).tensor, name=f"z{i}_{j}")
        edge = th.Between(poses[i], poses[j], z, weight)
        objective.add(edge if j == i + 1 else th.RobustCostFunction(edge, th.WelschLoss, radius))
    objective.add(th.Difference(poses[0], th.SE3(tensor=truth[0].tensor, name="anchor"), weight))
    layer = th.TheseusLayer(th.GaussNewton(objective, max_iterations=10, **EXACT_ITERATIONS, **SPARSE))
    start = {p.name: p.tensor.clone() for p in poses}
    target = torch.stack([t.tensor for t in truth])

    def run() -> float:
        log_radius = torch.full((1, 1), 2.0, dtype=F64, requires_grad=True)
        out, _ = layer.forward({**start, "radius": log_radius}, optimizer_kwargs=dict(IMPLICIT))
        loss = (torch.stack([out[p.name] for p in poses]) - target).square().mean()
        loss.backward()
        gradient[:] = [log_radius.grad]
        return loss.item()

    return run


def curve_fit(batch: int = 256, points: int = 100) -> Run:
    """One training step through an autodiff cost: a * exp(b x) + c, 10 iterations, implicit gradient."""
    x = torch.linspace(0, 2, points, dtype=F64).expand(batch, -1).clone()
    truth = torch.rand(batch, 3, dtype=F64) + 0.5
    y = truth[:, :1] * torch.exp(-truth[:, 1:2] * x) + truth[:, 2:] + 0.02 * torch.randn_like(x)

    def residual(optim_vars: Any, aux_vars: Any) -> torch.Tensor:
        p, (xs, ys) = optim_vars[0].tensor, aux_vars
        return p[:, :1] * torch.exp(-p[:, 1:2] * xs.tensor) + p[:, 2:] - ys.tensor

    objective = th.Objective(dtype=F64)
    data = [th.Variable(x, name="x"), th.Variable(y, name="y")]
    unknown = th.Vector(3, name="p", dtype=F64)
    objective.add(th.AutoDiffCostFunction([unknown], residual, points, aux_vars=data, cost_weight=scale(1.0)))
    layer = th.TheseusLayer(th.GaussNewton(objective, max_iterations=10, **EXACT_ITERATIONS))

    def run() -> float:
        inputs = {"p": torch.ones(batch, 3, dtype=F64), "y": y.clone().requires_grad_()}
        out, _ = layer.forward(inputs, optimizer_kwargs=dict(IMPLICIT))
        loss = (out["p"] - truth).square().mean()
        loss.backward()
        gradient[:] = [inputs["y"].grad]
        return loss.item()

    return run


def smoother(n: int = 100, batch: int = 16) -> Run:
    """One training step, unrolled: 2D state estimation with a learned weight per position fix."""
    path = torch.randn(n, batch, 2, dtype=F64).cumsum(0)
    states = [th.Point2(tensor=torch.zeros(batch, 2, dtype=F64), name=f"x{i}") for i in range(n)]
    objective, odometry = th.Objective(dtype=F64), scale(3.0)
    for i, state in enumerate(states):
        fix = th.Point2(tensor=path[i] + 0.5 * torch.randn_like(path[i]), name=f"g{i}")
        objective.add(
            th.Difference(state, fix, th.ScaleCostWeight(th.Variable(torch.ones(batch, 1, dtype=F64), name=f"w{i}")))
        )
        if i:
            step = th.Point2(tensor=path[i] - path[i - 1] + 0.2 * torch.randn_like(path[i]), name=f"o{i}")
            objective.add(th.Between(states[i - 1], state, step, odometry))
    layer = th.TheseusLayer(th.GaussNewton(objective, max_iterations=10, step_size=0.5, **EXACT_ITERATIONS))

    def run() -> float:
        weights = torch.ones(n, batch, 1, dtype=F64, requires_grad=True)
        inputs = {f"w{i}": w for i, w in enumerate(weights.unbind())}
        inputs.update({s.name: torch.zeros(batch, 2, dtype=F64) for s in states})
        out, _ = layer.forward(inputs, optimizer_kwargs={"backward_mode": "unroll"})
        loss = (torch.stack([out[s.name] for s in states]) - path).square().mean()
        loss.backward()
        gradient[:] = [weights.grad]
        return loss.item()

    return run


def tiny_fit() -> Run:
    return curve_fit(batch=1, points=20)


def main() -> None:
    torch.manual_seed(0)
    torch.set_default_dtype(F64)  # Otherwise gradients through Theseus's CHOLMOD solver have only float32's precision.
    began = time.perf_counter()
    job = globals()[sys.argv[2]](*sys.argv[3:])
    built = time.perf_counter()
    value = job()
    times = [time.perf_counter() - built]
    while len(times) < 2 and times[0] < 15 or (sum(times) < 6 and len(times) < 30):
        tick = time.perf_counter()
        job()
        times.append(time.perf_counter() - tick)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    if gradient and LIBRARY == "solver":
        IMPLICIT["implicit_hessian"] = "gauss_newton"  # Theseus's approximation, so that the gradients can be compared.
        job()
    sample = gradient[0].flatten()[:20].tolist() if gradient else []
    print(
        json.dumps(
            {
                "build": round(built - began, 4),
                "first": round(times[0], 4),
                "best": round(min(times), 5),
                "value": value,
                "peak_mb": peak,
                "gradient": sample,
            }
        )
    )


if __name__ == "__main__":
    main()
