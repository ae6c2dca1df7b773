import pytest

from examples import inverse_kinematics


def test_several_starts_reach_nearly_every_pose(data):
    pytest.importorskip("urdf_parser_py")
    one, several = inverse_kinematics.main([str(data("urdf/panda.urdf")), "--poses", "200"])
    assert one < 0.9 and several >= 0.99
