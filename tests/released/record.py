"""Records the installed `solver` as a release: `python -m tests.released.record NAME`.

The folder NAME gets the public names with their arguments, and each of `objects.EXAMPLES` as the release stored it,
with what the release observed of it.
"""

import importlib
import inspect
import io
import json
import lzma
import pickle
import sys
from pathlib import Path

import torch

from tests.released.objects import EXAMPLES, observe

HERE = Path(__file__).parent
MODULES = """solver solver.core solver.core.cost_function solver.geometry solver.geometry.lie_group solver.optimizer
solver.optimizer.linear solver.optimizer.linear.linear_solver solver.optimizer.nonlinear solver.embodied solver.utils
solver.io solver.plot solver.lie.so2 solver.lie.se2 solver.lie.so3 solver.lie.se3 solver.lie.sim3""".split()  # noqa: SIM905


def arguments(thing):
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def interface():
    """From "module:name" and "module:Class.member" to the names of the arguments."""
    found, seen = {}, set()
    for path in MODULES:
        module = importlib.import_module(path)
        defined = [n for n, thing in vars(module).items() if n[0] != "_" and getattr(thing, "__module__", "") == path]
        for name in getattr(module, "__all__", defined):
            thing = getattr(module, name)
            found[f"{path}:{name}"] = arguments(thing)
            if inspect.isclass(thing) and thing not in seen:
                seen.add(thing)
                bases = [base for base in thing.__mro__ if base.__module__.startswith("solver")]
                for member in {m for base in bases for m in vars(base) if m[0] != "_"}:
                    found[f"{path}:{name}.{member}"] = arguments(getattr(thing, member, None))
    return found


def saved(thing):
    torch.save(thing, buffer := io.BytesIO())
    return buffer.getvalue()


if __name__ == "__main__":
    folder, stored = HERE / sys.argv[1], {}
    folder.mkdir(exist_ok=True)
    rows = ",\n".join(f'"{key}": {json.dumps(names)}' for key, names in sorted(interface().items()))
    (folder / "interface.json").write_text(f"{{\n{rows}\n}}\n")
    for name, build in EXAMPLES.items():
        torch.manual_seed(0)
        thing = build()
        stored[name] = {"pickle": pickle.dumps(thing), "torch.save": saved(thing), "observed": saved(observe(thing))}
    (folder / "objects.xz").write_bytes(lzma.compress(pickle.dumps(stored)))
