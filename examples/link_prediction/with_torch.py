"""The training step in PyTorch."""

import numpy as np
import torch

from dualadam.torch import LazyAdam
from examples.link_prediction.complex_model import BATCH, NEGATIVES, loss

OPTIMIZERS = {
    "dense Adam": lambda params: torch.optim.Adam(params, fused=True),
    "SparseAdam": torch.optim.SparseAdam,
    "LazyAdam": LazyAdam,
    "catch-up": lambda params: LazyAdam(params, eps_mode="torch", catch_up=True),
    "row-wise bfloat16": lambda params: LazyAdam(params, rowwise=True, state_dtype=torch.bfloat16),
}


class Trainer:
    def __init__(self, name: str, weights: list[np.ndarray]) -> None:
        dtype = torch.bfloat16 if "bfloat16" in name else torch.float32
        self.tables = torch.nn.ModuleList(
            torch.nn.Embedding.from_pretrained(
                torch.tensor(x, dtype=dtype), freeze=False, sparse=name != "dense Adam"
            )
            for x in weights
        )
        self.optimizer = OPTIMIZERS[name](self.tables.parameters())

    def step(self, entity_ids: np.ndarray, relation_ids: np.ndarray, lr: float) -> None:
        entities = self.tables[0](torch.from_numpy(entity_ids)).float()
        relations = self.tables[1](torch.from_numpy(relation_ids)).float()
        self.optimizer.zero_grad()
        loss(torch, *entities.split([BATCH, BATCH, NEGATIVES]), relations).backward()
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.step()

    def weights(self) -> list[np.ndarray]:
        return [x.float().numpy().copy() for x in self.tables.state_dict().values()]
