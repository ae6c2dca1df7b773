"""Reads the kinematic tree of a URDF file."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

import numpy as np
import torch

from solver.lie import so3

_KINDS = ("revolute", "continuous", "prismatic", "fixed")
# The parser rejects or complains about the vendor extensions that stock files are full of, so it sees only these.
_JOINT_TAGS = {
    "parent": ("link",),
    "child": ("link",),
    "origin": ("xyz", "rpy"),
    "axis": ("xyz",),
    "limit": ("lower", "upper"),
    "mimic": ("joint", "multiplier", "offset"),
}


@dataclass(frozen=True)
class Joint:
    name: str
    parent: str
    child: str
    origin: np.ndarray  # (4, 4): the child's frame in the parent's, with the joint at zero.
    twist: np.ndarray | None  # (6,): the child's motion in its own frame, for a unit of the joint. None if fixed.
    limits: tuple[float, float]
    mimic: tuple[str, float, float] | None  # The joint that it follows, the multiplier and the offset.


def read(path: str | os.PathLike[str]) -> tuple[str, list[Joint]]:
    """The root link, and the joints breadth first from it, with siblings in the file's order."""
    try:
        from urdf_parser_py import urdf, xml_reflection
    except ImportError as error:
        raise ImportError("Reading URDF needs a parser: `pip install urdfdom-py`, the extra [urdf].") from error
    try:
        robot = urdf.Robot.from_xml_string(_kinematics_only(ElementTree.parse(path).getroot()))
        return _tree([link.name for link in robot.links], [_joint(joint) for joint in robot.joints])
    except (ElementTree.ParseError, xml_reflection.ParseError, ValueError) as error:
        raise ValueError(f"Cannot read the robot in {os.fspath(path)!r}: {error}") from error


def _kinematics_only(source: ElementTree.Element) -> bytes:
    def attach(parent: ElementTree.Element, node: ElementTree.Element, keys: tuple[str, ...]) -> ElementTree.Element:
        return ElementTree.SubElement(parent, node.tag, {key: node.attrib[key] for key in keys if key in node.attrib})

    if source.tag != "robot":
        raise ValueError(f"its top element is <{source.tag}>, and a URDF file's is <robot>.")
    if any("xacro" in node.tag for node in source):
        raise ValueError("it has xacro macros; expand them first, with `xacro FILE > robot.urdf`.")
    robot = ElementTree.Element("robot", name=source.get("name", ""))
    for link in source.findall("link"):
        attach(robot, link, ("name",))
    for node in source.findall("joint"):
        joint = attach(robot, node, ("name", "type"))
        for tag, keys in _JOINT_TAGS.items():
            if (part := node.find(tag)) is not None:
                attach(joint, part, keys).attrib.update({"effort": "0", "velocity": "0"} if tag == "limit" else {})
    return ElementTree.tostring(robot)


def _joint(joint: Any) -> Joint:
    if joint.type not in _KINDS:
        raise ValueError(
            f"joint {joint.name!r} is {joint.type}, and only {', '.join(_KINDS)} joints are supported. For a free "
            "base, make the joint fixed and compose an SE3 variable with the link poses."
        )
    origin = np.eye(4)
    if joint.origin is not None:
        roll, pitch, yaw = so3.exp(torch.tensor(np.diag(joint.origin.rpy), dtype=torch.float64, device="cpu")).numpy()
        origin[:3, :3], origin[:3, 3] = yaw @ pitch @ roll, joint.origin.xyz
    if not np.isfinite(origin).all():
        raise ValueError(f"the origin of joint {joint.name!r} is not finite.")
    twist, limits, mimic = None, (-math.inf, math.inf), None
    if joint.type != "fixed":
        axis = np.array(joint.axis or [1.0, 0.0, 0.0])
        if not 0 < (length := np.linalg.norm(axis)) < math.inf:
            raise ValueError(f"the axis of joint {joint.name!r} is {axis.tolist()}, which is not a direction.")
        twist = np.pad(axis / length, (0, 3) if joint.type == "prismatic" else (3, 0))
        if joint.type != "continuous" and joint.limit is not None:
            limits = (joint.limit.lower, joint.limit.upper)
        if (rule := joint.mimic) is not None:
            mimic = (rule.joint, 1.0 if rule.multiplier is None else rule.multiplier, rule.offset or 0.0)
    return Joint(joint.name, joint.parent, joint.child, origin, twist, limits, mimic)


def _tree(links: list[str], joints: list[Joint]) -> tuple[str, list[Joint]]:
    for names, fault in (
        (links, "two links are named {!r}."),
        ([joint.name for joint in joints], "two joints are named {!r}."),
        ([joint.child for joint in joints], "link {!r} is the child of two joints, but URDF describes only trees."),
    ):
        if len(set(names)) < len(names):
            raise ValueError(fault.format(max(names, key=names.count)))
    below: dict[str, list[Joint]] = {link: [] for link in links}
    for joint in joints:
        for link in (joint.parent, joint.child):
            if link not in below:
                raise ValueError(f"joint {joint.name!r} names the link {link!r}, which the file does not define.")
        below[joint.parent].append(joint)
    roots = sorted(set(links) - {joint.child for joint in joints})
    if len(roots) != 1:
        raise ValueError(f"exactly one link must have no parent, but those without one are {roots}.")
    ordered = list(below[roots[0]])
    for joint in ordered:
        ordered += below[joint.child]
    if looped := sorted({joint.name for joint in joints} - {joint.name for joint in ordered}):
        raise ValueError(f"the joints {looped} hang on a loop that does not reach the root link {roots[0]!r}.")
    return roots[0], ordered
