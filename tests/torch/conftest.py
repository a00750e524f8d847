import pytest


@pytest.fixture(params=["lazify", "sparse"])
def way(request):
    """The two ways to catch-up: one line on a stock model, or the option and `sparse=True`."""
    return request.param
