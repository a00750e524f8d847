"""The fused kernels give the bits that release 0.1 gave, to a table alone or among others."""

import json

import pytest

from tests.data.bits.record import RUNS, digest, file_of


@pytest.mark.parametrize("together", [True, False], ids=["grouped", "alone"])
@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("kernel", ["numba", pytest.param("triton", marks=pytest.mark.interpreter)])
def test_recorded_bits(kernel, name, together):
    assert digest(name, kernel, together) == json.loads(file_of(kernel).read_text())[name]
