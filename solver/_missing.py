"""Says, once, what an installation without its native extensions lacks."""

import functools
import warnings

from solver._messages import caller

REMEDY = "install a C++ compiler (GCC or Clang), then reinstall the package with `pip install .`"


@functools.cache
def warn_not_built() -> None:
    warnings.warn(
        "solver was installed without its native extensions, so residuals run through torch and sparse systems through "
        f"SciPy. The results are the same, but many times slower. For the fast path, {REMEDY}.",
        RuntimeWarning,
        stacklevel=caller(),
    )
