"""`python -m benchmarks.jobs MODULE.FUNCTION JSON_ARGUMENTS` runs one job, which is also the way to profile it."""

import importlib
import json
import sys

module, function = sys.argv[1].split(".")
print(json.dumps(getattr(importlib.import_module(f"benchmarks.jobs.{module}"), function)(**json.loads(sys.argv[2]))))
