"""Lazy optimizers for PyTorch."""

from dualadam._frameworks import require

require("torch", extra="torch")

from dualadam.torch.bags import EmbeddingBags
from dualadam.torch.clipping import clip_grad_norm_, clip_grad_value_, enable_sparse_clipping
from dualadam.torch.conversion import lazify
from dualadam.torch.optimizers import (
    LazyAdagrad,
    LazyAdam,
    LazyAdamax,
    LazyAdamW,
    LazyMomentum,
    LazyQHM,
)
from dualadam.torch.parallel import data_parallel

__all__ = [
    "EmbeddingBags",
    "LazyAdagrad",
    "LazyAdam",
    "LazyAdamW",
    "LazyAdamax",
    "LazyMomentum",
    "LazyQHM",
    "clip_grad_norm_",
    "clip_grad_value_",
    "data_parallel",
    "enable_sparse_clipping",
    "lazify",
]
