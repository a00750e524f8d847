"""DistributedDataParallel with the tables taken out of its hands."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from dualadam.torch._private import dtensors, process_groups
from dualadam.torch.distributed import sharding
from dualadam.torch.distributed.exchange import check_devices
from dualadam.torch.distributed.following import Exchange
from dualadam.torch.distributed.wrapper import WithoutTables

# Pickles of release 0.3 look for `Exchange` and `WithoutTables` in this module.
__all__ = ["Exchange", "WithoutTables", "data_parallel"]


def data_parallel(
    model: torch.nn.Module,
    *,
    tables: Iterable[Tensor] = (),
    shard: Iterable[torch.nn.Module] = (),
    **options: Any,
) -> torch.nn.Module:
    """Wrap `model` as `DistributedDataParallel` does, with lazy tables on any backend.

    The tables' gradients are averaged with dense collectives before `backward()` returns, so
    clipping and `GradScaler` see the final values. Parameters under FSDP2 are left to it.

    >>> import torch.distributed as dist
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> layer = torch.nn.Embedding(1000, 8, device="meta")
    >>> model = data_parallel(layer, shard=[layer])
    >>> layer.weight.placements, model(torch.tensor([3, 14])).shape
    ((Shard(dim=0),), torch.Size([2, 8]))
    >>> dist.destroy_process_group()

    Args:
        model: The model. Its `nn.Embedding`, `nn.EmbeddingBag` and `EmbeddingBags` are tables.
            Every rank holds a copy of each, and may leave any unused.
        tables: More parameters that are looked up, such as those given to `F.embedding`.
        shard: Layers of those kinds whose rows are to be split over the ranks. Their weights become
            DTensors, so build the optimizer afterwards. All ranks must call them in the same
            order. One on the meta device is initialised shard by shard.
        **options: The arguments of `DistributedDataParallel`.

    Returns:
        An instance of `DistributedDataParallel`.
    """
    given = [shard] if isinstance(shard, sharding.LAYERS) else list(shard)
    group = options.get("process_group")
    sync = options.get("init_sync", True)
    # A wrong option must raise before the model changes.
    inspect.signature(DistributedDataParallel).bind(model, **options)
    layers = sharding.checked_layers(model, given)
    replicated = _replicated_tables(model, set(tables), {x.weight for x in layers})
    if not (replicated or layers):
        raise ValueError(
            "The model has no trainable embedding layer. Name its tables in `tables`, or use "
            "DistributedDataParallel itself."
        )
    check_devices([table.device for table in replicated], group)
    sharded = sharding.split(model, layers, group, sync) if layers else []

    taken = {*replicated, *filter(dtensors.is_dtensor, model.parameters())}
    names = [name for name, x in model.named_parameters(remove_duplicate=False) if x in taken]
    # DDP looks a top-level parameter up both with and without a leading dot.
    process_groups.hide_from_ddp(model, names + [f".{name}" for name in names if "." not in name])
    wrapper = WithoutTables(model, **options)
    if sync:
        for table in replicated:
            values = table.detach().contiguous()  # NCCL takes only contiguous tensors.
            dist.broadcast(values, group=group, group_src=0)
            if not table.is_contiguous():
                table.detach().copy_(values)
    exchange = Exchange(replicated, sharded, group)
    exchange.follow(wrapper)
    wrapper.register_forward_hook(exchange.after_forward)
    return wrapper


def _replicated_tables(
    model: torch.nn.Module, named: set[Tensor], sharded: set[Tensor]
) -> list[Tensor]:
    if not named <= set(model.parameters()):
        raise ValueError("Each of `tables` must be a parameter of `model`.")
    found = {x.weight for x in model.modules() if isinstance(x, sharding.LAYERS)}
    chosen = {x for x in (named | found) - sharded if not dtensors.is_dtensor(x)}
    return [param for param in model.parameters() if param in chosen and param.requires_grad]
