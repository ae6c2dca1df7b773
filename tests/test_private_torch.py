"""The package survives a torch that has dropped any of its private names, and `native=False` needs none of them."""

import ast
import contextlib
import importlib
import itertools
import operator
import re
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

pytestmark = pytest.mark.slow

PACKAGE = Path(__file__).parents[1] / "solver"
MODES = ("unroll", "truncated", "implicit", "dlm")


def private_names():
    """The paths below `torch` that `solver._torch` looks up."""
    for node in ast.walk(ast.parse((PACKAGE / "_torch.py").read_text())):
        count = isinstance(node, ast.Call) and {"_find": 1, "_getter": 2}.get(ast.unparse(node.func))
        if count and isinstance(node.args[0], ast.Constant):
            yield ".".join(arg.value for arg in node.args[:count])


@contextlib.contextmanager
def hidden(paths):
    """Torch itself uses these names and some cannot be deleted, so they are hidden from the package's look-up."""
    attrgetter = operator.attrgetter
    with mock.patch("operator.attrgetter", lambda *names: attrgetter(*("absent" if n in paths else n for n in names))):
        yield


def results(native):
    """Solutions and gradients that between them need every substitute for a private name."""
    import solver as th
    from tests.problems import F64, TIGHT, Graph, exponential, exponential_data, vector_problem

    def overwrites(p, y):
        out = (gain * exponential(p, y)).exp()
        return out.sub_(1) if y[0, 0] > 0 else out

    found = []
    gain, y = torch.ones(1, dtype=F64, requires_grad=True), exponential_data(2).requires_grad_()
    for residual in (overwrites, lambda p, y: exponential(th.Vector(tensor=gain * p).tensor, y)):
        for mode in MODES:
            objective = vector_problem(residual, [[1.5, 1.5]], 6, native, {"y": y})
            layer = th.TheseusLayer(th.GaussNewton(objective, max_iterations=8, **TIGHT))
            # Each call starts from the last one's solution, whose graph is first retained and then freed.
            for retain in (True, False, False):
                x = layer({"y": y * 1}, {"backward_mode": mode, "backward_num_iterations": 2})[0]["x"]
                found += [x, *torch.autograd.grad(x.square().sum(), (y, gain), retain_graph=retain)]
    found.append(th.DenseLinearization(Graph(n=3).objective(native, th.HuberLoss)).A)

    found.append(torch.vmap(lambda q: th.SO3(quaternion=q[None]).tensor)(torch.eye(4, dtype=F64)))
    pose = th.LieGroupTensor(th.SO2(theta=torch.ones(1, 1, dtype=F64))).requires_grad_()
    pose[:, 0].sum().backward()
    with th.enable_lie_tangent(), torch.no_grad():
        found.append(pose.add_(pose.grad, alpha=-0.1).clone())

    parameter = torch.nn.Parameter(torch.ones(1))
    objective = vector_problem(lambda x, a: x - a * a, torch.ones(1, 1), 1, native, {"a": parameter[None]})
    th.TheseusLayer(th.GaussNewton(objective)).double()()[0]["x"].sum().backward()
    return [x.detach() for x in (*found, parameter.grad)]


def without_private_names(path):
    """Runs in a process of its own, since it imports the package again and again."""
    paths = list(private_names())
    for absent in [*([path] for path in paths), paths]:
        for name in [name for name in sys.modules if name.partition(".")[0] == "solver" and "_native" not in name]:
            del sys.modules[name]
        with hidden(absent):
            th = importlib.import_module("solver")
        assert sorted(th._torch.MISSING) == sorted(f"torch.{name}" for name in absent)

        objective = th.Objective()
        objective.add(th.Difference(th.SO2(), th.SO2(theta=torch.ones(1, 1)), th.ScaleCostWeight(1.0)))
        optimizer = th.GaussNewton(objective)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            optimizer.optimize(), optimizer.optimize()
        (warning,) = caught
        assert str(warning.message).startswith(f"torch {torch.__version__} lacks") and absent[0] in str(warning.message)
        assert "eager" in optimizer.explain() and objective.error_metric() < 1e-10
    torch.save(results(native=True), path)


@pytest.fixture(scope="module")
def expected():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return results(native=True)


def test_this_torch_lacks_nothing():
    assert importlib.import_module("solver._torch").MISSING == []


def test_without_any_private_name_there_is_one_warning_and_the_same_results(expected, tmp_path):
    program = f"from tests.test_private_torch import *; without_private_names({str(tmp_path / 'found')!r})"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=PACKAGE.parent)
    torch.testing.assert_close(torch.load(tmp_path / "found"), expected, atol=1e-9, rtol=1e-9)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_native_false_traces_nothing(expected):
    with mock.patch("solver._torch.DispatchMode.__enter__") as entered:
        found = results(native=False)
    entered.assert_not_called()
    torch.testing.assert_close(found, expected, atol=1e-9, rtol=1e-9)


def test_no_other_file_names_a_private_part_of_torch():
    operator_ = torch.ops.aten.add.Tensor
    members = {name for owner in (torch.Tensor, operator_, torch.autograd.forward_ad) for name in dir(owner)}
    private, offences = re.compile(r"(^|\.)_(?!_)"), []
    files = {f: list(ast.walk(ast.parse(f.read_text()))) for f in PACKAGE.rglob("*.py") if f.name != "_torch.py"}
    for node in itertools.chain(*files.values()):  # The package has members of its own with some of those names.
        if isinstance(node, ast.FunctionDef):
            members.discard(node.name)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            members.discard(node.attr)
    for file, nodes in files.items():
        roots, names = {"torch"}, []
        for node in nodes:
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported = [alias for alias in node.names if (prefix + alias.name).partition(".")[0] == "torch"]
                roots |= {alias.asname or alias.name for alias in imported}
                names += [prefix + alias.name for alias in imported]
            elif isinstance(node, ast.Constant) and re.fullmatch(r"torch(\.\w+)+", str(node.value)):
                names.append(node.value)
        for node in nodes:
            if isinstance(node, ast.Attribute):
                dotted = ast.unparse(node)
                if (re.fullmatch(r"[\w.]+", dotted) and dotted.partition(".")[0] in roots) or node.attr in members:
                    names.append(node.attr)
        offences += [f"{file.name}: {name}" for name in names if private.search(name)]
    assert offences == []
