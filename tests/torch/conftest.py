import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch


@pytest.fixture
def on_device_thread():
    """On a GPU, backward runs on a thread of autograd's that never ends. This stands in for it."""
    with ThreadPoolExecutor(1) as thread:
        yield lambda function: thread.submit(function).result()


@pytest.fixture(params=["lazify", "sparse", "lazify with a device thread"])
def way(request, monkeypatch, on_device_thread):
    """The two ways to catch-up: one line on a stock model, or the option and `sparse=True`."""
    backward = torch.Tensor.backward

    def elsewhere(*args, **options):
        on_device_thread(functools.partial(backward, *args, **options))

    if "thread" in request.param:
        monkeypatch.setattr(torch.Tensor, "backward", elsewhere)
    return request.param.split()[0]
