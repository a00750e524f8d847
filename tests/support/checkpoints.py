"""A run of the harness in torch's distributed checkpoints."""

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict


def state_of(run):
    model_state, optimizer_state = get_state_dict(run.model, run.optimizer)
    return {"model_state_dict": model_state, "optim_state_dict": optimizer_state}


def load(run, folder, steps):
    """Resume from a checkpoint that was saved after this many steps."""
    state = state_of(run)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(run.model, run.optimizer, **state)
    run.optimizer.zero_grad()
    run.steps = steps
