import copy
import math
import pickle
import re
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

import solver as th

pytest.importorskip("urdf_parser_py")

F64 = torch.float64
EXACT = {"rtol": 0, "atol": 1e-12}


def joint(name, kind, parent, child, body=""):
    return f'<joint name="{name}" type="{kind}"><parent link="{parent}"/><child link="{child}"/>{body}</joint>'


def write(folder, links, *joints):
    path = folder / "robot.urdf"
    links = "".join(f'<link name="{name}"/>' for name in links.split())
    path.write_text(f'<?xml version="1.0" encoding="UTF-8"?><robot name="r">{links}{"".join(joints)}</robot>')
    return path


Z = '<axis xyz="0 0 1"/>'
pytestmark = pytest.mark.filterwarnings("ignore:.*missing or reversed limits")


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    """A planar arm with a slider, a finger that mimics the elbow, a tip that mimics the finger, and a tilted head."""
    return write(
        tmp_path_factory.mktemp("arm"),
        "base plate upper fore slider finger tip head",
        joint("slide", "prismatic", "fore", "slider", '<origin xyz="1 0 0"/><limit lower="0" upper="0.5"/>'),
        joint("bolt", "fixed", "base", "plate", '<origin xyz="0 0 0.5"/>'),
        joint("shoulder", "revolute", "plate", "upper", '<axis xyz="0 0 2"/><limit lower="-2" upper="3"/>'),
        joint("elbow", "continuous", "upper", "fore", f'<origin xyz="2 0 0"/>{Z}<dynamics vendor="1"/>'),
        joint("curl", "revolute", "slider", "finger", f'{Z}<mimic joint="elbow" multiplier="-2" offset="0.1"/>'),
        joint("flex", "revolute", "finger", "tip", f'{Z}<mimic joint="curl" multiplier="3" offset="0.2"/>'),
        joint("neck", "revolute", "base", "head", '<origin xyz="1 2 3" rpy="0.3 -0.4 0.5"/><axis xyz="1 -2 2"/>'),
        '<transmission name="t"><vendor/></transmission>',
        '<link name="lamp"><visual><geometry><mesh filename="package://absent.stl"/></geometry></visual></link>',
        joint("glue", "fixed", "base", "lamp", '<origin xyz="0 1 0"/>'),
    )


@pytest.fixture(scope="module")
def robot(arm):
    return th.eb.UrdfRobotModel(arm, dtype=F64)


def planar(x, y, angle):
    c, s = math.cos(angle), math.sin(angle)
    return torch.tensor([[[c, -s, 0, x], [s, c, 0, y], [0, 0, 1, 0.5]]], dtype=F64)


def test_joints_are_breadth_first_with_their_limits(arm, capfd):
    robot = th.eb.UrdfRobotModel(arm)
    assert (robot.dof, robot.joint_names) == (4, ["neck", "shoulder", "elbow", "slide"])
    assert robot.all_joint_names == [*robot.joint_names, "curl", "flex"]
    assert_close(robot.joint_limits[0], torch.tensor([[-math.inf, -2, -math.inf, 0]]))
    assert_close(robot.joint_limits[1], torch.tensor([[math.inf, 3, math.inf, 0.5]]))
    assert capfd.readouterr() == ("", "")


@given(st.tuples(*[st.floats(-7, 7)] * 4))
def test_poses_match_the_closed_form(robot, q):
    neck, a, b, slide = q
    poses = robot.forward_kinematics(th.Vector(tensor=torch.tensor([q], dtype=F64)))
    x, y = 2 * math.cos(a) + (1 + slide) * math.cos(a + b), 2 * math.sin(a) + (1 + slide) * math.sin(a + b)
    curl = -2 * b + 0.1
    assert_close(poses["base"].tensor, th.SE3(dtype=F64).tensor)
    assert_close(poses["plate"].tensor, planar(0, 0, 0), **EXACT)
    assert_close(poses["slider"].tensor, planar(x, y, a + b), **EXACT)
    assert_close(poses["tip"].tensor, planar(x, y, a + b + curl + 3 * curl + 0.2), **EXACT)

    head = Rotation.from_euler("xyz", [0.3, -0.4, 0.5]) * Rotation.from_rotvec(neck * np.array([1, -2, 2]) / 3)
    assert_close(poses["head"].tensor[0], torch.tensor(np.c_[head.as_matrix(), [1, 2, 3]]), **EXACT)


def test_a_column_for_every_joint_frees_the_mimics(robot):
    tip = robot.forward_kinematics(torch.tensor([[0, 0, 0, 0, 0.3, 0.4]], dtype=F64))["tip"]
    assert_close(tip.tensor, planar(3, 0, 0.7), **EXACT)


@pytest.mark.parametrize("columns", [4, 6])
def test_jacobians_match_finite_differences(robot, columns):
    q, body, spatial = th.Vector.randn(3, columns, dtype=F64), {}, {}
    robot.forward_kinematics(q, spatial, use_body_jacobians=False)
    for name, pose in robot.forward_kinematics(q, body).items():
        (expected,) = th.utils.numeric_jacobian(lambda x, n=name: robot.forward_kinematics(x[0])[n], [q], 6, 1e-6)
        assert_close(body[name], expected, rtol=0, atol=1e-8)
        assert_close(spatial[name], pose.adjoint() @ expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize("links", [["tip"], ["head", "fore"], ["lamp"]])
def test_chosen_links_equal_those_of_the_whole_tree(arm, robot, links):
    q, some, every = torch.randn(2, 4, dtype=F64), {}, {}
    poses = th.eb.UrdfRobotModel(arm, link_names=links).forward_kinematics(q, some)
    expected = robot.forward_kinematics(q, every)
    assert list(poses) == list(some) == links
    for name in links:
        assert_close((poses[name].tensor, some[name]), (expected[name].tensor, every[name]), **EXACT)


def test_a_robot_without_moving_joints(tmp_path):
    robot, jacobians = th.eb.UrdfRobotModel(write(tmp_path, "only")), {}
    assert_close(robot.forward_kinematics(torch.zeros(1, 0), jacobians)["only"].tensor, th.SE3().tensor)
    assert jacobians["only"].shape == (1, 6, 0)


def test_copies_give_the_same_poses(robot):
    q = torch.randn(2, 4)
    for twin in (copy.deepcopy(robot), pickle.loads(pickle.dumps(robot))):
        assert torch.equal(twin.forward_kinematics(q)["tip"].tensor, robot.forward_kinematics(q)["tip"].tensor)


def reach(robot, link, start, goal, native=True):
    def residual(optim_vars, aux_vars):
        return aux_vars[0].local(robot.forward_kinematics(optim_vars[0])[link])

    objective = th.Objective(dtype=F64, native=native)
    target = th.SE3(tensor=goal, name="target")
    objective.add(th.AutoDiffCostFunction([th.Vector(tensor=start, name="q")], residual, 6, aux_vars=[target]))
    return th.LevenbergMarquardt(objective, max_iterations=50, abs_err_tolerance=1e-24, rel_err_tolerance=0)


@pytest.mark.parametrize("native", [True, False])
def test_inverse_kinematics_recovers_the_joints(robot, native):
    truth = torch.tensor([0, 0.2, 0.9, 0.2], dtype=F64) + 0.1 * torch.rand(5, 4, dtype=F64)
    optimizer = reach(robot, "slider", truth + 0.1, robot.forward_kinematics(truth)["slider"].tensor, native)
    assert ("native" if native else "under vmap") in optimizer.explain()
    values, _ = th.TheseusLayer(optimizer).forward()
    assert_close(values["q"][:, 1:], truth[:, 1:], rtol=0, atol=1e-9)


def test_fixed_joints_fold_away(tmp_path):
    def instructions(fixed):
        links = [f"l{i}" for i in range(fixed + 2)]
        bolts = [joint(b, "fixed", a, b, '<origin xyz="1 2 3" rpy="1 2 3"/>') for a, b in zip(links[1:], links[2:])]
        robot = th.eb.UrdfRobotModel(write(tmp_path, " ".join(links), joint("j", "revolute", "l0", "l1", Z), *bolts))
        explanation = reach(robot, links[-1], torch.zeros(1, 1, dtype=F64), th.SE3(dtype=F64).tensor).explain()
        return int(re.search(r"(\d+) instructions", explanation)[1])

    assert instructions(0) < instructions(20) == instructions(2)


@pytest.mark.parametrize("mimic", [False, True])
@pytest.mark.parametrize("name", ["panda", "baxter", "ur5_robot"])
def test_stock_robots_match_pinocchio(data, name, mimic):
    pinocchio = pytest.importorskip("pinocchio", minversion="3.5")
    path = data(f"urdf/{name}.urdf")
    robot, model = th.eb.UrdfRobotModel(path, dtype=F64), pinocchio.buildModelFromUrdf(str(path), mimic=mimic)
    state = model.createData()
    order = [model.joints[model.getJointId(n)].idx_q for n in (robot.joint_names if mimic else robot.all_joint_names)]
    assert sorted(order) == list(range(model.nq))
    if mimic:
        for mine, theirs in zip(robot.joint_limits, (model.lowerPositionLimit, model.upperPositionLimit)):
            assert_close(mine[0], torch.tensor(theirs[order]), **EXACT)

    q, body, spatial = torch.randn(3, model.nq, dtype=F64), {}, {}
    poses = robot.forward_kinematics(q[:, order], body)
    robot.forward_kinematics(q[:, order], spatial, use_body_jacobians=False)
    assert set(poses) == {frame.name for frame in model.frames if frame.type == pinocchio.BODY}
    for i, row in enumerate(q.numpy()):
        pinocchio.computeJointJacobians(model, state, row)
        pinocchio.updateFramePlacements(model, state)
        for link, pose in poses.items():
            frame = model.getFrameId(link, pinocchio.BODY)
            assert_close(pose.tensor[i], torch.tensor(state.oMf[frame].homogeneous[:3]), **EXACT)
            for mine, axes in ((body, pinocchio.LOCAL), (spatial, pinocchio.WORLD)):
                theirs = pinocchio.getFrameJacobian(model, state, frame, axes)[:, order]
                assert_close(mine[link][i], torch.tensor(theirs), **EXACT)


@pytest.mark.parametrize(
    ("links", "joints", "message"),
    [
        ("a b", [], r"without one are \['a', 'b'\]"),
        ("a a", [], "two links are named 'a'"),
        ("a", [joint("j", "fixed", "a", "b")], "names the link 'b'"),
        ("a b", [joint("j", "screw", "a", "b")], "screw"),
        ("a b", [joint("j", "revolute", "a", "b", '<axis xyz="0 0 0"/>')], "axis of joint 'j'"),
        ("a b", [joint("j", "revolute", "a", "b", '<axis xyz="0 1"/>')], "'j'./axis .* three numbers"),
        ("a b", [joint("j", "revolute", "a", "b", '<axis xyz="0, 0, 1"/>')], "'j'./axis .* three numbers"),
        ("a b", [joint("j", "fixed", "a", "b", '<origin rpy="0 0 0 1"/>')], "'j'./origin has rpy"),
        ("a b", [joint("j", "fixed", "a", "b", '<origin xyz="nan 0 0"/>')], "origin of joint 'j'"),
        ("a b", [joint("j", "fixed", "a", "b", '<origin xyz="${x} 0 0"/>')], r"joint\[@name='j'\]"),
        ("a b", [joint("j", "fixed", "a", "b"), joint("k", "fixed", "a", "b")], "'b' is the child of two"),
        ("a b c", [joint("j", "fixed", "b", "c"), joint("k", "fixed", "c", "b")], "loop"),
        ("a b", [joint("j", "revolute", "a", "b", '<mimic joint="k"/>')], "'k', which is not a moving joint"),
        ("a b", [joint("j", "revolute", "a", "b", '<mimic joint="j"/>')], "follows it in turn"),
        ("a", ['<xacro:arm xmlns:xacro="http://ros.org/wiki/xacro"/>'], "expand them first"),
        ("a", ["<joint"], "Cannot read the robot in .*robot.urdf"),
    ],
)
def test_faulty_files_are_explained(tmp_path, links, joints, message):
    with pytest.raises(ValueError, match=message):
        th.eb.UrdfRobotModel(write(tmp_path, links, *joints))


@pytest.mark.parametrize("before", ["\n", "\ufeff\r\n  ", "<!-- A licence. -->\n"])
def test_text_before_the_declaration_and_an_empty_axis(tmp_path, before):
    path = write(tmp_path, "a b", joint("j", "prismatic", "a", "b", "<axis/>"))
    path.write_text(before + path.read_text(), encoding="utf-8")
    pose = th.eb.UrdfRobotModel(path).forward_kinematics(torch.tensor([[2.0]]))["b"]
    assert pose.translation().tensor.tolist() == [[2, 0, 0]]


def test_floating_and_planar_joints(tmp_path):
    lift = '<origin xyz="0 0 1"/>'
    joints = (
        joint("j", "floating", "a", "b", lift),
        joint("k", "planar", "a", "c", Z + lift),
        joint("m", "planar", "a", "d"),
    )
    robot, q = th.eb.UrdfRobotModel(write(tmp_path, "a b c d", *joints)), torch.randn(1, 12, dtype=F64)
    assert robot.joint_names[2:9] == ["j/z", "j/yaw", "j/pitch", "j/roll", "k/x", "k/y", "k/angle"]
    poses, v = robot.forward_kinematics(q), q[0].numpy()
    for link, turn, place in (
        ("b", Rotation.from_euler("ZYX", v[3:6]), v[:3] + [0, 0, 1]),
        ("c", Rotation.from_rotvec([0, 0, v[8]]), [*v[6:8], 1]),
        ("d", Rotation.from_rotvec([v[11], 0, 0]), [0, *v[9:11]]),
    ):
        assert_close(poses[link].tensor[0], torch.tensor(np.column_stack([turn.as_matrix(), place])), **EXACT)


@pytest.mark.parametrize(
    ("limit", "upper", "message"),
    [
        ("", math.inf, "missing"),
        ('<limit effort="1"/>', math.inf, "missing"),
        ('<limit lower="0" upper="-1"/>', math.inf, "reversed"),
        ('<limit lower="0" upper="0"/>', 0, "equal"),
    ],
)
def test_no_joint_is_frozen_or_freed_silently(tmp_path, limit, upper, message):
    with pytest.warns(UserWarning, match=rf"\['j'\] have .*{message}"):
        robot = th.eb.UrdfRobotModel(write(tmp_path, "a b", joint("j", "revolute", "a", "b", limit)))
    assert [bound.item() for bound in robot.joint_limits] == [-upper, upper]


def test_faulty_arguments_are_explained(arm, robot):
    with pytest.raises(KeyError, match="no link 'hand'"):
        th.eb.UrdfRobotModel(arm, link_names=["hand"])
    with pytest.raises(ValueError, match="list of names"):
        th.eb.UrdfRobotModel(arm, link_names="tip")
    for states in (torch.zeros(1, 5), torch.zeros(4), torch.zeros(1, 4, dtype=torch.long), [0.0] * 4):
        with pytest.raises(ValueError, match=r"\(B, 4\), for the joints \['neck'"):
            robot.forward_kinematics(states)
    with pytest.raises(ValueError, match="empty dict"):
        robot.forward_kinematics(torch.zeros(1, 4), {"tip": None})


def test_a_missing_parser_names_the_extra(arm, monkeypatch):
    monkeypatch.setitem(sys.modules, "urdf_parser_py", None)
    with pytest.raises(ImportError, match=r"pip install urdfdom-py.*\[urdf\]"):
        th.eb.UrdfRobotModel(arm)


def test_identity_model():
    point = th.Point2.rand(2)
    assert th.eb.IdentityModel().forward_kinematics(point) == {"state": point}
    with pytest.raises(ValueError, match="dof 2"):
        th.eb.IdentityModel().forward_kinematics(th.Point3())
    with pytest.raises(NotImplementedError, match="SE2"):
        th.eb.IdentityModel().forward_kinematics(th.SE2())


def test_more_iterations_reach_no_fewer_goals_within_the_limits(data):
    """A step that is taken back must not cost a short solve more than it has time to make up."""
    torch.manual_seed(0)
    robot = th.eb.UrdfRobotModel(data("urdf/panda.urdf"), dtype=torch.float64, link_names=["panda_hand"])
    lower, upper = robot.joint_limits

    def hand(q):
        return robot.forward_kinematics(q)["panda_hand"].tensor[:, :, 3]

    goal = th.Variable(hand(lower + (upper - lower) * torch.rand(200, robot.dof, dtype=torch.float64)))
    q, objective = th.Vector(robot.dof, name="q", dtype=torch.float64), th.Objective(dtype=torch.float64)
    objective.add(th.AutoDiffCostFunction([q], lambda v, a: hand(v[0].tensor) - a[0].tensor, 3, aux_vars=[goal]))
    objective.set_bounds(q, lower, upper)
    layers = [th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=n)) for n in (7, 8, 10, 15, 20)]
    reached = [int((layer({"q": (lower + upper) / 2})[1].last_err < 1e-6).sum()) for layer in layers]
    assert reached == sorted(reached) and reached[-1] > 180


ONE_JOINT = """<robot name="r" {}>{}<link name="a"/><link name="b"/><joint name="j" type="continuous">
<parent link="a"/><child link="b"/>{}</joint></robot>"""


@pytest.mark.parametrize(
    ("attribute", "extra"),
    [("", "<!-- ---- arm ---- -->"), ("", "<gazebo><sensor:camera/></gazebo>"), ('xmlns="http://www.ros.org"', "")],
)
def test_what_ros_reads_is_read(tmp_path, attribute, extra):
    (path := tmp_path / "r.urdf").write_text(ONE_JOINT.format(attribute, extra, '<origin xyz="0 0 5"/>'))
    assert th.eb.UrdfRobotModel(path).forward_kinematics(torch.ones(1, 1))["b"].tensor[0, :, 3].tolist() == [0, 0, 5]


def test_xacro_inside_a_joint_is_refused(tmp_path):
    (path := tmp_path / "r.urdf").write_text(ONE_JOINT.format("", "", '<xacro:insert_block name="origin"/>'))
    with pytest.raises(ValueError, match="expand them first"):
        th.eb.UrdfRobotModel(path)


def test_autocast_does_not_round_poses(arm):
    arm = th.eb.UrdfRobotModel(arm)
    angles, samples, bias = torch.randn(3, arm.dof), torch.randn(2, 3, 20, 3), torch.randn(3, 6)
    a, b = th.SE3.rand(3), th.SE3.rand(3)

    def results():
        jacobians, summed = {}, th.eb.preintegrate(*samples, 0.01, 0.1, 0.1, bias)
        poses = [*arm.forward_kinematics(angles, jacobians).values(), a.between(b), a.retract(bias)]
        return [pose.tensor for pose in poses], jacobians, a.local(b), summed.rotation, summed.covariance

    with torch.autocast("cpu"):
        found = results()
    assert_close(found, results())
