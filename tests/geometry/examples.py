"""The built-in groups, a user's group and a user's manifold, each with a way to draw values."""

import torch

import solver.geometry as th

F64 = torch.float64


class Affine(th.LieGroup):
    """The maps p ↦ a·p + b with a > 0, written with nothing that can be derived."""

    @staticmethod
    def _init_tensor():
        return torch.tensor([[1.0, 0.0]])

    def dof(self):
        return 2

    @staticmethod
    def _phi(x):
        return sum(x**k / torch.tensor(k + 2.0, dtype=x.dtype).lgamma().exp() for k in range(1, 30)) + 1

    @staticmethod
    def exp_map(tangent_vector, jacobians=None):
        s, u = tangent_vector.unbind(1)
        return Affine(tensor=torch.stack([s.exp(), Affine._phi(s) * u], 1))

    def _log_map_impl(self, jacobians=None):
        s = self[:, 0].log()
        return torch.stack([s, self[:, 1] / self._phi(s)], 1)

    def _compose_impl(self, other):
        return Affine(tensor=torch.stack([self[:, 0] * other[:, 0], self[:, 0] * other[:, 1] + self[:, 1]], 1))

    def _inverse_impl(self):
        return Affine(tensor=torch.stack([1 / self[:, 0], -self[:, 1] / self[:, 0]], 1))


class Positive(th.Manifold):
    """Pairs of positive numbers, in a chart that is not a group's. It has a constraint and state of its own."""

    def __init__(self, rate=0.5, **kwargs):
        self.rate = rate
        super().__init__(**kwargs)

    @staticmethod
    def _init_tensor():
        return torch.ones(1, 2)

    @staticmethod
    def _check_tensor_impl(tensor):
        return bool((tensor > 0).all())

    @staticmethod
    def normalize(tensor):
        return tensor.clamp(min=1e-6)

    def dof(self):
        return 2

    def _retract_impl(self, delta):
        return Positive(self.rate, tensor=self.tensor * (self.rate * delta).exp())

    def _local_impl(self, variable2, jacobians=None):
        if jacobians is not None:
            raise NotImplementedError
        return (variable2.tensor / self.tensor).log() / self.rate


MATRIX_GROUPS = [th.SO2, th.SE2, th.SO3, th.SE3, th.Sim3]
GROUPS = [th.Vector, th.Point2, th.Point3, *MATRIX_GROUPS, Affine]
MANIFOLDS = [*GROUPS, Positive]


def normal(*shape, seed=0):
    return torch.randn(shape, dtype=F64, generator=torch.Generator().manual_seed(seed))


def draw(cls, batch, seed=0):
    origin = cls(4, dtype=F64) if cls is th.Vector else cls(dtype=F64)
    return origin.retract(0.6 * normal(batch, origin.dof(), seed=seed).clamp(-2, 2))


def finite_differences(function, *arguments):
    """Central differences of a tensor- or manifold-valued function, by right perturbation of each argument."""
    value, step, jacobians = function(*arguments), 1e-6, []
    for i, argument in enumerate(arguments):
        columns = []
        for delta in step * torch.eye(argument.dof(), dtype=F64)[:, None]:
            ends = [function(*arguments[:i], argument.retract(d), *arguments[i + 1 :]) for d in (delta, -delta)]
            ahead, behind = [value.local(end) if isinstance(value, th.Manifold) else end for end in ends]
            columns.append((ahead - behind) / (2 * step))
        jacobians.append(torch.stack(columns, -1))
    return jacobians
