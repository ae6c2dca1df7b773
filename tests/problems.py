"""Small seeded problems that several test modules share."""

import re

import numpy as np
import torch

import solver as th

F64 = torch.float64
TIGHT = {"abs_err_tolerance": 0.0, "rel_err_tolerance": 0.0}


def tensor(values):
    return torch.tensor(values, dtype=F64)


def vector_problem(residual, start, dim, native=True, data=None, **options):
    """The objective ½‖residual(x, *data)‖² in the Vector "x", with `data` a dict of named tensors."""
    start = start if isinstance(start, torch.Tensor) else tensor(start)
    objective = th.Objective(dtype=start.dtype, native=native)

    def err_fn(optim_vars, aux_vars):
        return residual(optim_vars[0].tensor, *(v.tensor for v in aux_vars))

    aux = [th.Variable(value, name) for name, value in (data or {}).items()]
    x = th.Vector(tensor=start, name="x")
    objective.add(th.AutoDiffCostFunction([x], err_fn, dim, aux_vars=aux, name="fit", **options))
    return objective


def two_parabolas(x, a):
    """r = (x² − a, x − 3), whose residual is not zero at the optimum."""
    return torch.cat([x**2 - a, x - 3], dim=1)


def exponential(p, y):
    t = torch.linspace(0, 2, y.shape[1], dtype=y.dtype)
    return p[:, :1] * torch.exp(-p[:, 1:2] * t) - y


def exponential_data(batch, points=6, seed=0):
    generator = torch.Generator().manual_seed(seed)
    truth = 1 + torch.rand(batch, 2, dtype=F64, generator=generator)
    zeros = torch.zeros(batch, points, dtype=F64)
    return exponential(truth, zeros) + 0.1 * torch.randn(batch, points, dtype=F64, generator=generator)


class Graph:
    """A noisy pose graph over arrays "poses" and "measured", with a loop."""

    def __init__(self, kind=th.SE3, n=5, batch=2, noise=0.15, seed=0):
        self.kind, self.batch, self.dof = kind, batch, kind().dof()
        self.generator = torch.Generator().manual_seed(seed)
        pairs = [(i, i + 1) for i in range(n - 1)] + [(i, i + 2) for i in range(n - 2)] + [(n - 1, 0)]
        self.first, self.second = map(list, zip(*pairs))
        self.truth = self.moved(kind(dtype=F64).tensor.expand(batch, n, *kind().shape[1:]), self.noise(n, 0.6))
        relative = self.flat(self.truth[:, self.first]).between(self.flat(self.truth[:, self.second]))
        self.measured = self.moved(relative.tensor.unflatten(0, (batch, -1)), self.noise(len(pairs), noise))
        self.start = self.moved(self.truth, self.noise(n, 0.1))

    def noise(self, count, size):
        return size * torch.randn(self.batch, count, self.dof, dtype=F64, generator=self.generator)

    def flat(self, values):
        with th.no_lie_group_check(silent=True):
            return self.kind(tensor=values.flatten(0, 1))

    def moved(self, values, steps):
        return self.flat(values).retract(steps.flatten(0, 1)).tensor.unflatten(0, values.shape[:2])

    def objective(self, native=True, loss=None, anchored=True):
        objective = th.Objective(dtype=F64, native=native)
        poses = th.Array(self.kind, self.start, "poses")
        measured = th.Array(self.kind, self.measured, "measured")
        edges = th.Between(poses[self.first], poses[self.second], measured, th.ScaleCostWeight(2.0), "edges")
        if loss is not None:
            edges = th.RobustCostFunction(edges, loss, th.Variable(tensor([[-1.0]]), "radius"), name="robust")
        objective.add(edges)
        if anchored:
            anchor = self.kind(tensor=self.truth[:, 0], name="anchor")
            objective.add(th.Difference(poses[0], anchor, th.ScaleCostWeight(1.0), "prior"))
        return objective


def directional_check(function, inputs, step=1e-5, seed=0):
    """The relative gap between autograd and central differences, for a random loss along a random direction."""
    generator = torch.Generator().manual_seed(seed)
    leaves = [x.detach().clone().requires_grad_() for x in inputs]
    output = function(*leaves)
    weights = torch.randn(output.shape, dtype=F64, generator=generator)
    gradients, gaps = torch.autograd.grad((output * weights).sum(), leaves), []
    for i, gradient in enumerate(gradients):
        direction = torch.randn(gradient.shape, dtype=F64, generator=generator)
        with torch.no_grad():
            plus, minus = (function(*inputs[:i], inputs[i] + s * direction, *inputs[i + 1 :]) for s in (step, -step))
        expected = ((plus - minus) * weights).sum() / (2 * step)
        assert expected.abs() > 1e-6, "the loss does not depend on this input, so the check would be empty"
        gaps.append(float(((gradient * direction).sum() - expected).abs() / expected.abs()))
    return max(gaps)


def _gaussians(b, x):
    bumps = b[2] * torch.exp(-((x - b[3]) ** 2) / b[4] ** 2) + b[5] * torch.exp(-((x - b[6]) ** 2) / b[7] ** 2)
    return b[0] * torch.exp(-b[1] * x) + bumps


def _enso(b, x):
    waves = [(12, b[1], b[2]), (b[3], b[4], b[5]), (b[6], b[7], b[8])]
    return b[0] + sum(c * torch.cos(2 * np.pi * x / t) + s * torch.sin(2 * np.pi * x / t) for t, c, s in waves)


def _cubics(b, x):
    return (b[0] + b[1] * x + b[2] * x**2 + b[3] * x**3) / (1 + b[4] * x + b[5] * x**2 + b[6] * x**3)


def _decays(b, x):
    return b[0] * torch.exp(-b[1] * x) + b[2] * torch.exp(-b[3] * x) + b[4] * torch.exp(-b[5] * x)


NIST = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": lambda b, x: b[0] * (1 - torch.exp(-b[1] * x)),
    "Chwirut1": lambda b, x: torch.exp(-b[0] * x) / (b[1] + b[2] * x),
    "Chwirut2": lambda b, x: torch.exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * torch.exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1": _gaussians,
    "Gauss2": _gaussians,
    "Gauss3": _gaussians,
    "Hahn1": _cubics,
    "Kirby2": lambda b, x: (b[0] + b[1] * x + b[2] * x**2) / (1 + b[3] * x + b[4] * x**2),
    "Lanczos1": _decays,
    "Lanczos2": _decays,
    "Lanczos3": _decays,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * torch.exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * torch.exp(-x * b[3]) + b[2] * torch.exp(-x * b[4]),
    "Misra1a": lambda b, x: b[0] * (1 - torch.exp(-b[1] * x)),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x, z: b[0] - b[1] * x * torch.exp(-b[2] * z),
    "Rat42": lambda b, x: b[0] / (1 + torch.exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + torch.exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - torch.atan(b[2] / (x - b[3])) / np.pi,
    "Thurber": _cubics,
}


def nist_problem(path):
    """The objective, with NIST's two starts as its batch, and the certified values and standard deviations."""
    lines = path.read_text().splitlines()
    table = tensor([[float(v) for v in line.split()[2:6]] for line in lines if re.match(r"\s*b\d+\s*=", line)])
    first = max(i for i, line in enumerate(lines) if line.startswith("Data:")) + 1
    y, *xs = tensor([[float(v) for v in line.split()] for line in lines[first:] if line.strip()]).T[:, None]
    data = {"y": y.log() if path.stem == "Nelson" else y, **{f"x{i}": x for i, x in enumerate(xs)}}

    def residual(b, y, *xs):
        return NIST[path.stem](b.split(1, dim=1), *xs) - y

    return vector_problem(residual, table[:, :2].T.contiguous(), y.shape[1], data=data), table[:, 2], table[:, 3]
