"""Lazy optimizers for PyTorch."""

from dualadam._frameworks import refuse_triton_after_tensorflow, require

refuse_triton_after_tensorflow()
require("torch", extra="torch")

from dualadam.torch.bags import EmbeddingBags
from dualadam.torch.clipping import clip_grad_norm_, clip_grad_value_, enable_sparse_clipping
from dualadam.torch.conversion import lazify
from dualadam.torch.optimizers import (
    LazyAdagrad,
    LazyAdam,
    LazyAdamax,
    LazyAdamW,
    LazyFtrl,
    LazyLion,
    LazyMomentum,
    LazyQHM,
    LazyRMSprop,
    LazySGD,
)
from dualadam.torch.parallel import data_parallel
from dualadam.torch.rows import restrict_grad_

__all__ = [
    "EmbeddingBags",
    "LazyAdagrad",
    "LazyAdam",
    "LazyAdamW",
    "LazyAdamax",
    "LazyFtrl",
    "LazyLion",
    "LazyMomentum",
    "LazyQHM",
    "LazyRMSprop",
    "LazySGD",
    "clip_grad_norm_",
    "clip_grad_value_",
    "data_parallel",
    "enable_sparse_clipping",
    "lazify",
    "restrict_grad_",
]
