"""Reads the kinematic tree of a URDF file."""

from __future__ import annotations

import itertools
import math
import os
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.parsers import expat

import numpy as np
import torch

from solver._messages import caller
from solver.lie import so3

_KINDS = ("revolute", "continuous", "prismatic", "fixed", "planar", "floating")
_UNLIMITED = (-math.inf, math.inf)
_FLOATING = dict(zip(("x", "y", "z", "yaw", "pitch", "roll"), np.eye(6)[[0, 1, 2, 5, 4, 3]]))
_COMMENT = re.compile(rb"<!--.*?-->", re.DOTALL)
_DECLARATION = re.compile(rb"\A(?:\xef\xbb\xbf)?(.*?)(<\?xml\s.*?\?>)", re.DOTALL)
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
    """The root link, and the joints breadth first from it, with siblings in the file's order.

    A planar or floating joint becomes a chain of joints with one coordinate each, which all name its child.
    """
    try:
        from urdf_parser_py import urdf, xml_reflection
    except ImportError as error:
        raise ImportError("Reading URDF needs a parser: `pip install urdfdom-py`, the extra [urdf].") from error
    try:
        source = _elements(Path(path).read_bytes())
        robot = urdf.Robot.from_xml_string(_kinematics_only(source))
        root, ordered = _tree([link.name for link in robot.links], robot.joints)
        joints = [part for joint in ordered for part in _parts(joint)]
    except (expat.ExpatError, xml_reflection.ParseError, ValueError) as error:
        raise ValueError(f"Cannot read the robot in {os.fspath(path)!r}: {error}") from error
    _warn_of_limits(os.fspath(path), source, joints)
    return root, joints


def _elements(text: bytes) -> ElementTree.Element:
    """ROS's parser is laxer than XML. It ignores namespaces, and takes dashes in a comment, and a blank line or a
    licence before the declaration."""
    parser, builder = expat.ParserCreate(), ElementTree.TreeBuilder()
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    uncommented = _COMMENT.sub(lambda comment: b"\n" * comment[0].count(b"\n"), text)
    parser.Parse(_DECLARATION.sub(rb"\2\1", uncommented), True)
    return builder.close()


def _warn_of_limits(path: str, source: ElementTree.Element, joints: list[Joint]) -> None:
    kinds = ("revolute", "prismatic")
    limited = {node.get("name") for node in source.findall("joint") if node.get("type") in kinds}
    free = [joint for joint in joints if joint.name in limited and joint.mimic is None]
    for names, fault in (
        ([j.name for j in free if j.limits == _UNLIMITED], "missing or reversed limits, and are taken to have none"),
        (
            [j.name for j in free if j.limits[0] == j.limits[1]],
            "equal limits, so bounds from joint_limits hold them still",
        ),
    ):
        if names:
            warnings.warn(f"In {path!r}, the joints {names} have {fault}.", stacklevel=caller())


def _kinematics_only(source: ElementTree.Element) -> bytes:
    def attach(parent: ElementTree.Element, node: ElementTree.Element, keys: tuple[str, ...]) -> ElementTree.Element:
        return ElementTree.SubElement(
            parent, node.tag, {key: node.attrib[key] for key in keys if node.get(key, "").strip()}
        )

    if source.tag != "robot":
        raise ValueError(f"its top element is <{source.tag}>, and a URDF file's is <robot>.")
    if any("xacro" in node.tag for node in (*source, *source.iterfind("joint//*"))):
        raise ValueError("it has xacro macros; expand them first, with `xacro FILE > robot.urdf`.")
    robot = ElementTree.Element("robot", name=source.get("name", ""))
    for link in source.findall("link"):
        attach(robot, link, ("name",))
    for node in source.findall("joint"):
        joint = attach(robot, node, ("name", "type"))
        for tag, keys in _JOINT_TAGS.items():
            # An axis or a limit without its numbers says nothing, where the parser would fail or make up zeros.
            if (part := node.find(tag)) is not None and (
                tag not in ("axis", "limit") or any(part.get(key, "").strip() for key in keys)
            ):
                attach(joint, part, keys).attrib.update({"effort": "0", "velocity": "0"} if tag == "limit" else {})
        _check_vectors(joint)
    return ElementTree.tostring(robot)


def _check_vectors(joint: ElementTree.Element) -> None:
    """The parser's own complaint about an axis is a bare assertion, which names no joint."""
    for part, key in itertools.product(joint, ("xyz", "rpy")):
        try:
            _, _, _ = map(float, (text := part.get(key, "0 0 0")).split())
        except ValueError:
            place = f"joint[@name={joint.get('name')!r}]/{part.tag}"
            raise ValueError(f"{place} has {key}={text!r}; write three numbers with spaces between them.") from None


def _parts(joint: Any) -> list[Joint]:
    if joint.type not in _KINDS:
        raise ValueError(f"joint {joint.name!r} is {joint.type}, which is not one of {', '.join(_KINDS)}.")
    origin = np.eye(4)
    if joint.origin is not None:
        roll, pitch, yaw = so3.exp(torch.tensor(np.diag(joint.origin.rpy), dtype=torch.float64, device="cpu")).numpy()
        origin[:3, :3], origin[:3, 3] = yaw @ pitch @ roll, joint.origin.xyz
    if not np.isfinite(origin).all():
        raise ValueError(f"the origin of joint {joint.name!r} is not finite.")
    if joint.type == "fixed":
        return [Joint(joint.name, joint.parent, joint.child, origin, None, _UNLIMITED, None)]
    if joint.type in ("planar", "floating"):
        twists = _planar(_axis(joint)) if joint.type == "planar" else _FLOATING
        return [
            Joint(
                f"{joint.name}/{name}",
                joint.child if k else joint.parent,
                joint.child,
                np.eye(4) if k else origin,
                twist,
                _UNLIMITED,
                None,
            )
            for k, (name, twist) in enumerate(twists.items())
        ]
    twist, limits, mimic = np.pad(_axis(joint), (0, 3) if joint.type == "prismatic" else (3, 0)), _UNLIMITED, None
    # Bullet writes a lower limit above the upper for a joint that has none.
    if joint.type != "continuous" and joint.limit is not None and joint.limit.lower <= joint.limit.upper:
        limits = (joint.limit.lower, joint.limit.upper)
    if (rule := joint.mimic) is not None:
        mimic = (rule.joint, 1.0 if rule.multiplier is None else rule.multiplier, rule.offset or 0.0)
    return [Joint(joint.name, joint.parent, joint.child, origin, twist, limits, mimic)]


def _axis(joint: Any) -> np.ndarray:
    axis = np.array(joint.axis or [1.0, 0.0, 0.0])
    if not 0 < (length := np.linalg.norm(axis)) < math.inf:
        raise ValueError(f"the axis of joint {joint.name!r} is {axis.tolist()}, which is not a direction.")
    return axis / length


def _planar(normal: np.ndarray) -> dict[str, np.ndarray]:
    """Two shifts across the normal, which for the z axis are along x and y, and then a turn about it."""
    second = np.cross(normal, np.roll(np.eye(3)[np.abs(normal).argmax()], 1))
    second /= np.linalg.norm(second)
    return {"x": np.pad(np.cross(second, normal), (0, 3)), "y": np.pad(second, (0, 3)), "angle": np.pad(normal, (3, 0))}


def _tree(links: list[str], joints: list[Any]) -> tuple[str, list[Any]]:
    for names, fault in (
        (links, "two links are named {!r}."),
        ([joint.name for joint in joints], "two joints are named {!r}."),
        ([joint.child for joint in joints], "link {!r} is the child of two joints, but URDF describes only trees."),
    ):
        if len(set(names)) < len(names):
            raise ValueError(fault.format(max(names, key=names.count)))
    below: dict[str, list[Any]] = {link: [] for link in links}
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
