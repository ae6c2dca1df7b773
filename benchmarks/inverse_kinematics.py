"""One program, two libraries: `inverse_kinematics.py {solver|theseus} PANDA_URDF` prints timings as JSON.

It moves the Panda's hand to 1,000 reachable poses at once, by 20 Levenberg-Marquardt iterations in float64. Everything
goes through the Theseus interface, so the same lines time both. `value` is the sum of the final costs.
"""

import argparse
import importlib
import json
import resource
import time
import warnings

import torch

F64 = torch.float64
HAND, TARGETS, ITERATIONS = "panda_hand", 1000, 20
READY = [0.0, -0.785, 0.0, -2.356, 0.0, 1.571, 0.785, 0.0, 0.0]  # Seven arm joints and two fingers.


def autodiff_cost(th, robot, q, target):
    def residual(optim_vars, aux_vars):
        return aux_vars[0].local(robot.forward_kinematics(optim_vars[0])[HAND])

    weight = th.ScaleCostWeight(torch.tensor(1.0, dtype=F64))
    return th.AutoDiffCostFunction([q], residual, 6, weight, [target])


def analytic_cost(th, robot, q, target):
    """The same cost with the robot's own Jacobians, which is the faster way to use Theseus."""

    class Reach(th.CostFunction):
        def __init__(self, q, target, weight, name=None):
            super().__init__(weight, name)
            self.q, self.target = q, target
            self.register_optim_var("q")
            self.register_aux_var("target")

        def dim(self):
            return 6

        def error(self):
            return self.target.local(robot.forward_kinematics(self.q)[HAND])

        def jacobians(self):
            of_links, of_local = {}, []
            error = self.target.local(robot.forward_kinematics(self.q, of_links)[HAND], of_local)
            return [of_local[1] @ of_links[HAND]], error

        def _copy_impl(self, new_name=None):
            return Reach(self.q.copy(), self.target.copy(), self.weight.copy(), new_name)

    return Reach(q, target, th.ScaleCostWeight(torch.tensor(1.0, dtype=F64)))


def build(th, urdf, make_cost):
    robot = th.eb.UrdfRobotModel(urdf, dtype=F64, link_names=[HAND])
    start = torch.tensor([READY], dtype=F64).repeat(TARGETS, 1)
    goal = robot.forward_kinematics(start + torch.rand_like(start) - 0.5)[HAND]
    objective = th.Objective(dtype=F64)
    objective.add(make_cost(th, robot, th.Vector(tensor=start, name="q"), th.SE3(tensor=goal.tensor, name="target")))
    optimizer = th.LevenbergMarquardt(objective, max_iterations=ITERATIONS, abs_err_tolerance=0, rel_err_tolerance=0)
    layer = th.TheseusLayer(optimizer)

    def run():
        with torch.no_grad():
            layer.forward({"q": start}, optimizer_kwargs={"damping": 0.1, "adaptive_damping": False})
            return objective.error_metric().sum().item()

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["solver", "theseus"])
    parser.add_argument("urdf")
    parser.add_argument("--analytic", action="store_true", help="use a cost with its own jacobians()")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore")
    th = importlib.import_module(arguments.library)
    torch.manual_seed(0)

    began = time.perf_counter()
    job = build(th, arguments.urdf, analytic_cost if arguments.analytic else autodiff_cost)
    built = time.perf_counter() - began
    times = []
    while len(times) < 2 or (sum(times) < 6 and len(times) < 30):
        tick = time.perf_counter()
        value = job()
        times.append(time.perf_counter() - tick)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    timings = {"build": round(built, 4), "first": round(times[0], 4), "best": round(min(times), 5)}
    print(json.dumps({**timings, "value": value, "peak_mb": peak}))


if __name__ == "__main__":
    main()
