"""What the tests of `trial` share."""

import os

TRAINING = """
import os, sys, torch
model = torch.nn.Sequential(torch.nn.Embedding(100_000, 16), torch.nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters())
def step():
    optimizer.zero_grad()
    model(torch.randint(1000, (64,))).square().mean().backward()
    optimizer.step()
"""
AGREES = "No weight differs by more than rounding."


def old_file(path):
    path.parent.mkdir(exist_ok=True)
    path.write_text("finished")
    os.utime(path, (0, 0))
    return path
