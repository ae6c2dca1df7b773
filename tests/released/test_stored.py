"""What a release offered and stored keeps working, and what is stored today names nothing that may move."""

import copy
import copyreg
import functools
import importlib
import inspect
import io
import json
import lzma
import pickle
import pickletools
import re
import subprocess
import sys
import zipfile

import pytest
import torch

import solver as th
from solver import _moved, _pickling
from solver.core.structure import is_builtin
from tests.released import objects
from tests.released.objects import EXAMPLES, observe
from tests.released.record import HERE, arguments, interface, saved

RELEASES = sorted(path.parent.name for path in HERE.glob("*/objects.xz"))
OPTIONAL = {"CholmodSparseSolver": "sksparse", "UrdfRobotModel": "urdf_parser_py"}
pytestmark = pytest.mark.filterwarnings("ignore::solver.io.DataWarning")


@functools.cache
def stored(release):
    return pickle.loads(lzma.decompress((HERE / release / "objects.xz").read_bytes()))


def loaded(data):
    return torch.load(io.BytesIO(data), weights_only=False)


def example(name):
    if name in OPTIONAL:
        pytest.importorskip(OPTIONAL[name])
    torch.manual_seed(0)
    return EXAMPLES[name]()


def assert_kept(found, expected, tolerance):
    """A dictionary may have gained entries."""
    if isinstance(expected, dict):
        for name in expected:
            assert_kept(found[name], expected[name], tolerance)
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_kept(*pair, tolerance)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, equal_nan=True)
    else:
        assert found == expected


def strings(data):
    """Every string in a pickle. A global's module and name are among them."""
    return {word for _, word, _ in pickletools.genops(data) if isinstance(word, str)}


@pytest.mark.parametrize("release", RELEASES)
def test_public_names_and_their_arguments_are_kept(release):
    for key, wanted in json.loads((HERE / release / "interface.json").read_text()).items():
        path, names = key.split(":")
        thing = importlib.import_module(path)
        for name in names.split("."):
            thing = None if name in getattr(thing, "__dataclass_fields__", ()) else getattr(thing, name)
        assert [argument for argument in arguments(thing) if argument in wanted] == wanted, key


@pytest.mark.parametrize(("release", "name"), [(release, name) for release in RELEASES for name in stored(release)])
def test_what_a_release_stored_opens_and_works(release, name):
    entry, fresh = stored(release)[name], example(name)
    # Another minimiser stops at another point near the minimum.
    tolerance = 1e-4 if isinstance(fresh, (th.TheseusLayer, th.optimizer.Optimizer)) else 1e-6
    for thing in (pickle.loads(entry["pickle"]), loaded(entry["torch.save"])):
        assert type(thing) is type(fresh)
        assert [attribute for attribute in getattr(fresh, "__dict__", ()) if not hasattr(thing, attribute)] == []
        assert_kept(observe(thing), loaded(entry["observed"]), tolerance)
        if isinstance(thing, th.TheseusLayer):
            fresh.load_state_dict(thing.state_dict())
            assert thing(None, {"backward_mode": "implicit"})[0].keys() == thing.objective.optim_vars.keys()


@functools.cache
def public():
    return interface()


@functools.cache
def private_names():
    """The names of the library's classes and functions that no public module exports."""
    modules = [module for path, module in list(sys.modules.items()) if path.startswith("solver.")]
    defined = {name for m in modules for name, x in vars(m).items() if isinstance(x, type) and is_builtin(x)}
    return (defined | {"_sighting_error"}) - {key.partition(":")[2] for key in public()}


@pytest.mark.parametrize("name", EXAMPLES)
def test_new_pickles_have_a_version_name_nothing_private_and_open(name):
    thing = example(name)
    pickles, archive = [pickle.dumps(thing, protocol) for protocol in (0, pickle.HIGHEST_PROTOCOL)], saved(thing)
    for data in (*pickles, zipfile.ZipFile(io.BytesIO(archive)).read("archive/data.pkl")):
        words = strings(data)
        assert words & {"resolve_stored", "solver resolve_stored"}
        assert not words & private_names()
        ours = {word for word in words if re.match(r"solver\b", word)} - {"solver", "solver resolve_stored"}
        assert ours - public().keys() - _pickling._UNEXPORTED.keys() == set()
    twins = [*map(pickle.loads, pickles), loaded(archive)]
    expected = observe(thing)
    for twin in twins:
        assert type(twin) is type(thing)
        assert_kept(observe(twin), expected, 1e-12)


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_copies_hold_classes_and_not_references_to_them(name, duplicate):
    thing = example(name)
    twin = duplicate(thing)
    assert type(twin) is type(thing)
    for attribute, value in getattr(thing, "__dict__", {}).items():
        if isinstance(value, type) or inspect.isfunction(value):
            assert vars(twin)[attribute] is value


def test_every_class_that_holds_something_has_an_example():
    words = set().union(*(strings(pickle.dumps(example(name))) for name in EXAMPLES))
    covered = [th.resolve_stored(1, word) for word in words if re.match(r"solver[.\w]*:", word)]
    exported = {x for x in _pickling._targets.values() if isinstance(x, type) and x.__name__[0].isupper()}
    missing = {x.__name__ for x in exported if not any(isinstance(c, type) and issubclass(c, x) for c in covered)}
    assert missing == {"DataWarning", "Profiler", "Vectorize"}


def test_a_default_tolerance_stays_one():
    params = th.GaussNewton(objects.linear()).params
    assert type(pickle.loads(pickle.dumps(params)).rel_err_tolerance) is type(params.rel_err_tolerance) is not float


@pytest.mark.parametrize("name", ["graph", "BackwardMode", "bal", "Variable-of-a-subclass", "LieGroupTensor"])
def test_a_newer_format_is_refused(name, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(_pickling, "FORMAT", _pickling.FORMAT + 1)
        data = pickle.dumps(example(name))
    with pytest.raises(pickle.UnpicklingError, match=f"format {_pickling.FORMAT + 1}, by a newer release.*Upgrade"):
        pickle.loads(data)


def test_a_class_of_a_newer_release_is_refused():
    with pytest.raises(pickle.UnpicklingError, match="'solver:SE9'.*Upgrade"):
        pickle.loads(pickle.dumps(th.SE3()).replace(b"solver:SE3", b"solver:SE9"))


def test_a_process_that_has_not_imported_the_library_opens_old_and_new_pickles():
    program = "import pickle, sys; print(*(type(pickle.loads(x)).__name__ for x in pickle.load(sys.stdin.buffer)))"
    old = b"csolver.engine.minimize\nBackwardMode\n(I1\ntR."
    data = pickle.dumps([old, pickle.dumps(example("bal"))])
    result = subprocess.run([sys.executable, "-c", program], input=data, capture_output=True, cwd=HERE.parents[1])
    assert result.stdout.split() == [b"BackwardMode", b"BALProblem"], result.stderr.decode()


def test_a_row_is_all_that_a_moved_module_needs(monkeypatch):
    data = b"csolver.io._former\nPoseGraph\n."
    with pytest.raises(ModuleNotFoundError):
        pickle.loads(data)
    monkeypatch.setitem(_moved.MOVED, "solver.io._former", "solver.io")
    assert pickle.loads(data) is th.io.PoseGraph
    del sys.modules["solver.io._former"], th.io._former


def test_torch_loads_what_the_user_allows_and_no_more():
    data = saved(pose := th.SE3.rand(1))
    with torch.serialization.safe_globals([th.resolve_stored, copyreg.__newobj__]):
        with pytest.raises(pickle.UnpicklingError, match="SE3"):
            torch.load(io.BytesIO(data), weights_only=True)
        with torch.serialization.safe_globals([th.SE3]):
            assert torch.equal(torch.load(io.BytesIO(data), weights_only=True).tensor, pose.tensor)


@pytest.mark.parametrize("cls", [th.SE3, th.BackwardMode, th.io.PoseGraph, th.LevenbergMarquardt])
def test_classes_still_say_where_they_are_defined(cls):
    assert f"class {cls.__name__}" in inspect.getsource(cls) and is_builtin(cls)
