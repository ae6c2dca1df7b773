"""Forward kinematics: from a robot's configuration to the poses of its links."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from solver.core.structure import Opaque
from solver.geometry import SE3, LieGroup, Vector
from solver.lie import se3
from solver.lie._blocks import matmul

from . import _urdf
from ._arguments import mismatch


class KinematicsModel(ABC):
    """A map from a robot's configuration to named poses."""

    @abstractmethod
    def forward_kinematics(self, robot_pose: Any) -> dict[str, LieGroup]: ...


class IdentityModel(KinematicsModel):
    """A point robot in the plane, whose configuration is its position."""

    def forward_kinematics(self, robot_pose: Vector) -> dict[str, LieGroup]:
        """{"state": robot_pose}, for a Vector of dof 2."""
        if not isinstance(robot_pose, Vector):
            raise NotImplementedError(f"IdentityModel takes a th.Vector of dof 2, not a {type(robot_pose).__name__}.")
        if robot_pose.dof() != 2:
            raise mismatch(self, "robot_pose", "a th.Vector of dof 2", robot_pose)
        return {"state": robot_pose}


class _Mount(NamedTuple):
    """Where a frame is: at a constant (4, 4) offset from the child of the last of these moving joints."""

    chain: tuple[int, ...]
    offset: np.ndarray


class UrdfRobotModel(KinematicsModel, Opaque):
    """A tree of joints, read from a URDF file. Meshes are not read.

    A planar joint "j" counts as the joints "j/x", "j/y" and "j/angle", and a floating one as "j/x", "j/y", "j/z",
    "j/yaw", "j/pitch" and "j/roll", with R = Rz(yaw)·Ry(pitch)·Rx(roll).

    Attributes:
        link_names: The links whose poses are computed; all of them by default.
        joint_names: The `dof` independent joints, breadth first from the root, with siblings in the file's order.
        all_joint_names: Every moving joint in that order, the mimic joints too.
        joint_limits: The lower and upper limits, each (1, dof), of `dtype` on `device`. Infinite for a joint
            whose limits are missing or reversed.

    The geometry is kept as float64 constants, so poses have the dtype and device of the joint states.
    """

    def __init__(
        self,
        urdf_path: str | os.PathLike[str],
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float32,
        link_names: Sequence[str] | None = None,
    ) -> None:
        root, joints = _urdf.read(urdf_path)
        moving: list[_urdf.Joint] = []
        bases: list[_Mount] = []
        mounts = {root: _Mount((), np.eye(4))}
        for joint in joints:
            chain, offset = mounts[joint.parent]
            mounts[joint.child] = _Mount(chain, _snapped(offset @ joint.origin))
            if joint.twist is not None:
                bases.append(mounts[joint.child])
                mounts[joint.child] = _Mount((*chain, len(moving)), np.eye(4))
                moving.append(joint)

        if isinstance(link_names, str):
            raise ValueError(f"link_names is a list of names; write link_names=[{link_names!r}].")
        self.link_names = list(mounts if link_names is None else link_names)
        for name in self.link_names:
            if name not in mounts:
                raise KeyError(f"The robot in {os.fspath(urdf_path)!r} has no link {name!r}; it has {list(mounts)}.")
        free = [joint for joint in moving if joint.mimic is None]
        self.dof = len(free)
        self.joint_names, self.all_joint_names = [joint.name for joint in free], [joint.name for joint in moving]
        lower, upper = (torch.tensor([[j.limits[i] for j in free]], dtype=dtype, device=device) for i in (0, 1))
        self.joint_limits = lower, upper

        self._mounts, self._bases = mounts, bases
        self._twists = np.array([joint.twist for joint in moving]).reshape(-1, 6)
        self._motions = np.array([_motion(b.offset, t) for b, t in zip(bases, self._twists)]).reshape(-1, 4, 4, 4)
        self._coupling = _coupling(moving, self.joint_names)

    def forward_kinematics(  # type: ignore[override]
        self, joint_states: Tensor | Vector, jacobians: dict[str, Tensor] | None = None, use_body_jacobians: bool = True
    ) -> dict[str, SE3]:
        """The pose of each link in the root's frame.

        `joint_states` is (B, dof), in the order of `joint_names`. Given a column for each of `all_joint_names`
        instead, as Theseus is, mimic joints move independently.

        An empty `jacobians` dict gains a (B, 6, columns) matrix for each link, translation first. The body Jacobian
        has T(q + δ) ≈ T(q)·Exp(J·δ), and the spatial one T(q + δ) ≈ Exp(J·δ)·T(q).
        """
        states = self._checked(joint_states)
        if jacobians is not None and (not isinstance(jacobians, dict) or jacobians):
            raise ValueError("jacobians must be an empty dict, which forward_kinematics fills.")
        mounts = {name: self._mounts[name] for name in self.link_names}
        used = sorted({j for mount in mounts.values() for j in mount.chain})
        count = len(self.all_joint_names)
        gains, offsets = self._coupling if states.shape[1] == self.dof else (np.eye(count), np.zeros(count))
        gains = gains[used]

        # Poses are homogeneous matrices and all joints are treated at once, since the cost of recording a residual,
        # and of running it eagerly, is its number of torch calls. A program folds away the extra zeros and ones.
        q = states[:, [int(np.abs(row).argmax()) for row in gains]]
        q = (q * _constant(gains.sum(1), q) + _constant(offsets[used], q))[:, :, None, None]
        constant, linear, sine, cosine = _constant(self._motions[used], q).unbind(1)
        steps = constant + q * linear + q.sin() * sine + q.cos() * cosine
        frames: dict[int, Tensor] = {}
        for j, step in zip(used, steps.unbind(1)):
            frames[j] = matmul(frames[chain[-1]], step) if (chain := self._bases[j].chain) else step

        poses = {}
        for name, (chain, offset) in mounts.items():
            fixed = _constant(offset, q)
            poses[name] = matmul(frames[chain[-1]][:, :3], fixed) if chain else fixed[:3].repeat(len(q), 1, 1)
        if jacobians is not None:
            placed = (torch.stack(list(frames.values()), dim=1) if used else steps)[:, :, :3]
            axes = _constant(self._twists[used].reshape(-1, 2, 3).swapaxes(1, 2), q)
            v, omega = matmul(placed[..., :3], axes).unbind(3)
            twists = torch.cat([v + torch.linalg.cross(placed[..., 3], omega), omega], dim=2).mT
            for name, mount in mounts.items():
                spatial = matmul(twists, _constant(gains * np.isin(used, mount.chain)[:, None], q))
                jacobians[name] = _in_body(poses[name], spatial) if use_body_jacobians else spatial
        return {name: SE3._wrap(pose) for name, pose in poses.items()}

    def _checked(self, joint_states: Tensor | Vector) -> Tensor:
        states = joint_states.tensor if isinstance(joint_states, Vector) else joint_states
        widths = (self.dof, len(self.all_joint_names))
        if isinstance(states, Tensor) and states.is_floating_point() and states.ndim == 2 and states.shape[1] in widths:
            return states
        needed = f"a th.Vector or floating-point tensor of shape (B, {self.dof}), for the joints {self.joint_names}"
        raise mismatch(self, "joint_states", needed, joint_states)


def _constant(values: np.ndarray, like: Tensor) -> Tensor:
    """A tensor made at each call. A residual program takes it as a constant, and a stored one as an input."""
    return torch.tensor(values, dtype=like.dtype, device=like.device)


def _in_body(pose: Tensor, twists: Tensor) -> Tensor:
    """Ad(pose⁻¹)·twists, for (B, 6, n) twists."""
    (rotation, position), (v, omega) = pose.split(3, dim=2), twists.split(3, dim=1)
    shifted = torch.stack([v - torch.linalg.cross(position, omega, dim=1), omega], dim=1)
    return matmul(rotation.mT[:, None], shifted).flatten(1, 2)


def _snapped(matrix: np.ndarray) -> np.ndarray:
    """Entries that are 0 or ±1 up to rounding, such as cos(π/2), made exact so that products with them fold."""
    whole = matrix.round()
    return np.where(np.abs(matrix - whole) < 4 * np.finfo(float).eps, whole, matrix)


def _motion(origin: np.ndarray, twist: np.ndarray) -> np.ndarray:
    """(4, 4, 4): the coefficients of 1, q, sin q and cos q in origin·Exp(q·twist), by Rodrigues' formula."""
    generator, zero = se3.hat(torch.from_numpy(twist)).numpy(), np.zeros((4, 4))
    square = generator @ generator
    terms = (np.eye(4) + square, zero, generator, -square) if twist[3:].any() else (np.eye(4), generator, zero, zero)
    return origin @ np.stack(terms)


def _coupling(moving: list[_urdf.Joint], free: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """G and c such that the moving joints are at G·q + c. A row of G has one entry at most."""
    named = {joint.name: joint for joint in moving}
    gains, offsets = np.zeros((len(moving), len(free))), np.zeros(len(moving))
    for row, joint in enumerate(moving):
        gain, followers = 1.0, []
        while joint.mimic is not None:
            followers.append(joint.name)
            leader, multiplier, offset = joint.mimic
            if leader not in named or leader in followers:
                fault = "follows it in turn" if leader in named else "is not a moving joint of the robot"
                raise ValueError(f"Joint {joint.name!r} mimics {leader!r}, which {fault}.")
            offsets[row] += gain * offset
            gain, joint = gain * multiplier, named[leader]
        gains[row, free.index(joint.name)] = gain
    return gains, offsets
