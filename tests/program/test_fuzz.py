"""A short run of the fuzzer. `make fuzz` is a long one."""

import pytest

from tests.program.fuzz import check


@pytest.mark.parametrize("seed", range(60))
def test_random_residuals_equal_torch(seed):
    check(seed)
