"""A hook may give a lookup's gradient in a buffer that it writes to again before the step."""

import pytest
import torch

from tests.support.harness import both_ways
from tests.support.setups import SMALL, recurring

pytestmark = [pytest.mark.usefixtures("always"), recurring]
FROM_A_BUFFER = {
    "NumPy": (lambda grad: grad.numpy().copy(), torch.from_numpy),
    "itself": (torch.clone, lambda buffer: buffer),
    "view": (torch.clone, lambda buffer: buffer[:]),
    "alias": (torch.clone, torch.detach),
}


def check_reuse_of_a_buffer(kind, repeats, passes, lookups, way="lazify"):
    make_buffer, as_gradient = FROM_A_BUFFER[kind]

    def program(run):
        buffers = []

        def through_the_buffer(grad):
            if not buffers:
                buffers.append(make_buffer(grad))
            return as_gradient(buffers[0]).copy_(grad)

        def loss():
            vectors = run.model(run.batch().repeat(repeats))
            vectors.register_hook(through_the_buffer)
            return (vectors - 1).square().mean()

        for _ in range(6):
            run.optimizer.zero_grad()
            for _ in range(passes):
                sum(loss() for _ in range(lookups)).backward()
            run.optimizer.step()

    both_ways(SMALL, program, counts=(6, 0), way=way)


@pytest.mark.parametrize("way", ["lazify", "sparse"])
@pytest.mark.parametrize("repeats", [1, 10_000], ids=["few ids", "many ids"])
@pytest.mark.parametrize("kind", FROM_A_BUFFER)
def test_the_next_backward_pass_may_reuse_a_gradients_buffer(kind, repeats, way):
    check_reuse_of_a_buffer(kind, repeats, passes=2, lookups=1, way=way)


@pytest.mark.parametrize("repeats", [1, 10_000], ids=["few ids", "many ids"])
@pytest.mark.parametrize("kind", FROM_A_BUFFER)
def test_the_next_lookup_may_reuse_a_gradients_buffer(kind, repeats):
    check_reuse_of_a_buffer(kind, repeats, passes=1, lookups=2)
