"""Inverse kinematics within joint limits, for a batch of reachable poses, from one start and from several.

python examples/inverse_kinematics.py panda.urdf
"""

import argparse
import time
import warnings

import torch

import solver as th


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urdf", help="such as urdf/panda.urdf in the folder that `make data` fills")
    parser.add_argument("--link", default="panda_hand")
    parser.add_argument("--poses", type=int, default=1000)
    parser.add_argument("--starts", type=int, default=32)
    options = parser.parse_args(arguments)
    torch.manual_seed(0)

    robot = th.eb.UrdfRobotModel(options.urdf, dtype=torch.float64, link_names=[options.link])
    lower, upper = (limits[0] for limits in robot.joint_limits)
    targets = robot.forward_kinematics(lower + (upper - lower) * torch.rand(options.poses, robot.dof))[options.link]
    middle = ((lower + upper) / 2).expand(options.poses, -1)

    def error(q, target):
        return target.local(robot.forward_kinematics(q[None])[options.link])

    shares = []
    for starts in (1, options.starts):
        began = time.perf_counter()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # Some starts end against a limit, and are counted below.
            fit = th.least_squares(error, middle, (targets,), (lower, upper), starts=starts, max_iterations=100)
        assert ((lower <= fit.x) & (fit.x <= upper)).all()
        shares.append((fit.cost < 1e-12).double().mean().item())
        print(f"starts={starts}: {shares[-1]:.1%} of the poses reached, in {time.perf_counter() - began:.2f} s")
    return shares


if __name__ == "__main__":
    main()
