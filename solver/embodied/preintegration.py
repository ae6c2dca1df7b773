"""Sums the samples of an inertial measurement unit into one relative motion, as Forster, Carlone, Dellaert and
Scaramuzza (2017) do. Their recursions are written as cumulative sums, so nothing here loops over the samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from solver.core import Array, MatrixCostWeight
from solver.core.number import as_tensor
from solver.geometry import SE3, Variable
from solver.lie import se3, so3
from solver.lie._blocks import matmul

from ._arguments import Data, mismatch, per_cost, require_class, require_vector

GRAVITY = (0.0, 0.0, -9.81)
_SIZES = (9, 3, 3, 1, 6, 54)  # Of the fields in `Preintegration.packed`.
PACKED = sum(_SIZES)

Noise = float | Sequence[float] | Tensor


@dataclass(frozen=True)
class Preintegration:
    """The motion over an interval, in the frame of its start and without gravity. Leading axes are (B,) or (B, K).

    Errors are ordered rotation, position, velocity, and are in the frame of the interval's end. Biases are ordered
    accelerometer, gyroscope.

    Attributes:
        rotation: ΔR, (..., 3, 3).
        position: Δp, (..., 3).
        velocity: Δv, (..., 3).
        duration: (..., 1).
        bias: What was taken off the samples, (..., 6).
        bias_jacobian: (..., 9, 6). With (θ, p, v) its product with a change of the bias, the deltas become
            ΔR·Exp(θ), Δp + ΔR·p and Δv + ΔR·v.
        covariance: (..., 9, 9).
    """

    rotation: Tensor
    position: Tensor
    velocity: Tensor
    duration: Tensor
    bias: Tensor
    bias_jacobian: Tensor
    covariance: Tensor

    def packed(self) -> Tensor:
        """(..., 76): all but the covariance, as an `InertialMotion` holds it."""
        parts = self.rotation.flatten(-2), self.position, self.velocity, self.duration, self.bias
        return torch.cat([*parts, self.bias_jacobian.flatten(-2)], dim=-1)

    def weight(self) -> MatrixCostWeight:
        """The weight that whitens the error of an `InertialMotion`."""
        root, failed = torch.linalg.cholesky_ex(self.covariance)
        # One sample moves the position and the velocity alike, which round-off may hide from the factorisation.
        floor = 16 * torch.finfo(root.dtype).eps * self.covariance.diagonal(dim1=-2, dim2=-1)
        if (failed := (failed > 0) | (root.diagonal(dim1=-2, dim2=-1).square() <= floor).any(-1)).any():
            if not self.bias[tuple(place := failed.nonzero()[0].tolist())].isfinite().all():
                raise ValueError(f"The bias of preintegration {place} is not finite; give the last estimate, or None.")
            if self.duration[tuple(place)] == 0:
                raise ValueError(
                    f"Preintegration {place} lasts no time, so its covariance is zero. If its sequence has ended, let "
                    "it go on with any samples, and leave the later estimates out of the loss."
                )
            raise ValueError(
                f"The covariance of preintegration {place} is singular, as that of fewer than two samples, or of no "
                "noise, is. Give more samples, or an integration_noise above zero."
            )
        identity = torch.eye(9, dtype=root.dtype, device=root.device)
        return MatrixCostWeight(per_cost(torch.linalg.solve_triangular(root, identity, upper=False), 2))

    def predict(
        self, pose: SE3, velocity: Any, bias: Variable | None = None, gravity: Data = GRAVITY
    ) -> tuple[SE3, Any]:
        """New variables for the pose and the velocity at the interval's end, from those at its start."""
        require_class(self, SE3, pose=pose)
        require_vector(self, 3, velocity=velocity)
        if self.duration.ndim == 2:
            pose, velocity, bias, gravity = map(_single, (pose, velocity, bias, gravity))
        given = (pose, velocity) if self.duration.ndim == 3 else (pose, velocity, bias, gravity)
        if any(isinstance(v, Array) != (self.duration.ndim == 3) for v in given):
            raise ValueError("predict takes arrays for a preintegration of K intervals, and variables for that of one.")
        if {pose.dtype, velocity.dtype} != {self.duration.dtype}:
            raise ValueError(
                f"The samples were {self.duration.dtype}, but the pose is {pose.dtype} and the velocity "
                f"{velocity.dtype}. Convert the samples before preintegrating them."
            )
        down = as_tensor(gravity.tensor if isinstance(gravity, Variable) else gravity, pose.dtype, pose.device)
        if down.shape[-1:] != (3,):
            raise mismatch(self, "gravity", f"a vector, such as {GRAVITY}", gravity)
        if isinstance(pose, Array) and down.ndim == 2:  # (B, 3), as an `InertialMotion` takes it.
            down = down.unsqueeze(1)
        now = self.bias if bias is None else _by_interval(bias, self.bias.shape[:-1])
        if isinstance(bias, Variable) and now.shape[-1] != 6:
            raise mismatch(self, "bias", "the accelerometer's and the gyroscope's, of dof 6", bias)
        found = predicted(self.packed(), pose.tensor, velocity.tensor, now, down)
        end, speed = (
            Array(v.kind, x) if isinstance(v, Array) else v._result(x) for v, x in zip((pose, velocity), found)
        )
        return end, speed  # type: ignore[return-value]


def predicted(packed: Tensor, pose: Tensor, velocity: Tensor, bias: Tensor, gravity: Tensor) -> tuple[Tensor, Tensor]:
    """The pose and velocity after the interval, with the deltas corrected to first order for this bias."""
    turn, shift, gain, duration, used, jacobian = packed.split(_SIZES, dim=-1)
    turn, change = turn.unflatten(-1, (3, 3)), (jacobian.unflatten(-1, (9, 6)) * (bias - used).unsqueeze(-2)).sum(-1)
    shift, gain = shift + so3.act(turn, change[..., 3:6]), gain + so3.act(turn, change[..., 6:])
    rotation, fall = pose[..., :3], gravity * duration
    position = pose[..., 3] + (velocity + 0.5 * fall) * duration + so3.act(rotation, shift)
    end = se3.from_parts(matmul(rotation, matmul(turn, so3.exp(change[..., :3]))), position)
    return end, velocity + fall + so3.act(rotation, gain)


def preintegrate(
    gyroscope: Tensor,
    accelerometer: Tensor,
    dt: float | Tensor,
    gyroscope_noise: Noise,
    accelerometer_noise: Noise,
    bias: Tensor | Variable | None = None,
    integration_noise: Noise = 0.0,
) -> Preintegration:
    """Integrates N samples, each held for its `dt`. The result is differentiable in every argument.

    The samples are angular rates and specific forces in the body frame: (B, N, 3), or (B, K, N, 3) for K intervals.
    `dt` broadcasts to (..., N); a sample whose step is zero is padding, and may hold anything. The noises are
    densities, in rad/s/√Hz, m/s²/√Hz and m/√s, which broadcast to (..., N, 3), so that each sample may have its own.
    `bias`, (..., 6), is taken off the samples.
    """
    if not all(isinstance(x, Tensor) for x in (gyroscope, accelerometer)):
        raise ValueError("gyroscope and accelerometer must be tensors; convert them with torch.as_tensor.")
    shapes = [tuple(x.shape) for x in (gyroscope, accelerometer)]
    if not (shapes[0] == shapes[1] and len(shapes[0]) in (3, 4) and shapes[0][-1] == 3 and shapes[0][-2]):
        raise ValueError(
            f"gyroscope and accelerometer must both be of shape (B, N, 3) or (B, K, N, 3), with N above zero, "
            f"but have {shapes[0]} and {shapes[1]}. For one sequence, pass samples[None]."
        )
    leading, samples = shapes[0][:-2], torch.cat([accelerometer, gyroscope], dim=-1)
    if not samples.is_floating_point():
        raise ValueError(f"The inertial samples are {samples.dtype}. Convert them to floats, in rad/s and m/s².")
    step = _fitted("dt", dt, shapes[0][:-1], samples).unsqueeze(-1)
    used = _fitted("bias", 0.0 if bias is None else _by_interval(bias, leading), (*leading, 6), samples)
    noises = {"accelerometer": accelerometer_noise, "gyroscope": gyroscope_noise, "integration": integration_noise}
    densities = [_fitted(f"{name}_noise", value, shapes[0], samples) for name, value in noises.items()]
    for name, density in zip(noises, densities):
        if (~density.isfinite() & (step > 0)).any():
            raise ValueError(f"{name}_noise is not finite; to skip a sample, make its dt zero.")
    samples = samples.expand(max(map(len, [samples, step, used, *densities])), *samples.shape[1:])
    _check_samples(samples, step)
    force, rate = torch.where(step > 0, samples - used.unsqueeze(-2), 0).split(3, dim=-1)

    after = _running_products(so3.exp(rate * step))
    rotation, identity = after[..., -1, :, :], so3.identity(*after.shape[:-3], 1, dtype=step.dtype, device=step.device)
    before = torch.cat([identity, after[..., :-1, :, :]], dim=-3)
    gain, lever = so3.act(before, force) * step, _after(step) + step / 2  # A gain acts for `lever` seconds.
    # How the result follows each sample, for each second of its step. A turn swings all that is gained after it.
    turn, swung = matmul(after, so3.right_jacobian(rate * step)), (_after(gain * lever), _after(gain))
    rows = [
        (torch.zeros_like(before), turn),
        (before * lever.unsqueeze(-1), matmul(so3.hat(-swung[0]), turn)),
        (before, matmul(so3.hat(-swung[1]), turn)),
    ]
    back = rotation.mT.unsqueeze(-3)
    slopes = torch.cat([matmul(back, torch.cat(row, dim=-1)) for row in rows], dim=-2)
    variances = [torch.where(step > 0, density, 0).square() * step for density in densities]
    of_samples = torch.cat(torch.broadcast_tensors(*variances[:2]), dim=-1).unsqueeze(-2)
    covariance = matmul(slopes * of_samples, slopes.mT).sum(-3)
    drift = matmul(rotation.mT * variances[2].sum(-2, keepdim=True), rotation)
    batch = gain.shape[:-2]
    return Preintegration(
        rotation,
        (gain * lever).sum(-2),
        gain.sum(-2),
        step.sum(-2).expand(*batch, 1),
        used.expand(*batch, 6).clone(),  # The caller may go on to change its bias in place.
        -(slopes * step.unsqueeze(-1)).sum(-3),
        covariance + torch.nn.functional.pad(drift, (3, 3, 3, 3)),
    )


def _by_interval(bias: Tensor | Variable, leading: Sequence[int]) -> Tensor:
    """A plain variable's first axis is the batch, which broadcasting would take for the K intervals."""
    if not isinstance(bias, Variable):
        if len(leading) == 2 and leading[0] > 1 and tuple(getattr(bias, "shape", ())) == (leading[0], 6):
            raise ValueError(
                f"bias has shape {tuple(bias.shape)}, and would be taken for that of the intervals. Give bias[:, None] "
                "for one for each batch element, or bias[None] for one for each interval."
            )
        return bias
    bias = _single(bias)
    return bias.tensor.unsqueeze(1) if len(leading) == 2 and not isinstance(bias, Array) else bias.tensor


def _single(variable: Any) -> Any:
    """An array of one, such as `poses[t]` or its estimate, stands for its element, as it does in a cost."""
    return variable.flatten() if isinstance(variable, Array) and len(variable) == 1 else variable


def _fitted(name: str, value: Any, shape: Sequence[int], like: Tensor) -> Tensor:
    """The value, expanded to the shape. Its batch may be the larger, where that of the shape is one."""
    if isinstance(value, Variable):
        raise ValueError(
            f"{name} is the variable {value.name!r}; give a number, or a tensor that broadcasts to {shape}."
        )
    tensor = as_tensor(value, like.dtype, like.device)
    try:
        return tensor.expand(len(tensor) if tensor.ndim == len(shape) and shape[0] == 1 else shape[0], *shape[1:])
    except RuntimeError:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, which does not broadcast to {shape}.") from None


def _check_samples(samples: Tensor, step: Tensor) -> None:
    for bad, fault in (
        (~(step.isfinite() & (step >= 0)), "has a dt that is negative or not finite; sort the samples by time"),
        (~samples.isfinite() & (step > 0), "is not finite; to skip it, make its dt zero"),
    ):
        if bad.any():
            raise ValueError(f"Inertial sample {bad.nonzero()[0, :-1].tolist()} {fault}.")


def _after(x: Tensor) -> Tensor:
    """For each of the (..., N, c) rows, the sum of the later ones."""
    return torch.nn.functional.pad(x[..., 1:, :].flip(-2).cumsum(-2).flip(-2), (0, 0, 0, 1))


def _running_products(rotations: Tensor) -> Tensor:
    """R₀, R₀R₁, R₀R₁R₂, ... of (..., N, 3, 3), in log N rounds."""
    span = 1
    while span < rotations.shape[-3]:
        head, tail = rotations[..., :span, :, :], rotations[..., span:, :, :]
        rotations, span = torch.cat([head, matmul(rotations[..., :-span, :, :], tail)], dim=-3), 2 * span
    return rotations
