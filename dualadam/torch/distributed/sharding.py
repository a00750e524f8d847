"""Splitting the rows of embedding layers over the ranks."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from dualadam.torch._private import dtensors
from dualadam.torch.bags import EmbeddingBags
from dualadam.torch.distributed.exchange import check_devices
from dualadam.torch.distributed.shard import Shard
from dualadam.torch.distributed.shard_lookups import CANNOT_COUNT, ShardedForward
from dualadam.torch.gradients import guard

Layer = nn.Embedding | nn.EmbeddingBag | EmbeddingBags
LAYERS = nn.Embedding, nn.EmbeddingBag, EmbeddingBags
_STOCK_INITIALISERS = {kind.reset_parameters for kind in LAYERS}
_ELEMENTS_PER_SEED = 2**18


def checked_layers(model: nn.Module, given: Sequence[nn.Module]) -> list[Layer]:
    """Raise unless all these layers can be sharded, and the rest of the model is ready."""
    names = {id(module): name or "model" for name, module in model.named_modules()}
    layers: list[Layer] = []
    for layer in given:
        if not isinstance(layer, LAYERS) or id(layer) not in names:
            raise TypeError(
                "`shard` must list layers of the model, each an nn.Embedding, nn.EmbeddingBag or "
                f"EmbeddingBags. This {type(layer).__name__} is not one."
            )
        if problem := _problem(layer):
            raise ValueError(f"`{names[id(layer)]}` cannot be sharded. {problem}")
        layers.append(layer)
    chosen = set(map(id, layers))
    weights = {id(layer.weight) for layer in layers}
    for module in model.modules():
        for name, tensor in (*module.named_parameters("", False), *module.named_buffers("", False)):
            where = f"`{names[id(module)]}.{name}`"
            if id(tensor) in weights and id(module) not in chosen:
                raise ValueError(
                    f"{where} is tied to a sharded table, which only its layers can read. List "
                    "every layer that looks it up in `shard`, or do not shard it."
                )
            if tensor.is_meta and id(tensor) not in weights:
                raise ValueError(
                    f"{where} is on the meta device. Build only the layers in `shard` there."
                )
    return layers


def _problem(layer: Layer) -> str | None:
    weight = layer.weight
    if dtensors.is_dtensor(weight):
        return "Its weight is sharded already. Keep it out of `fully_shard`, and shard it once."
    if guard.has(weight):
        return "An optimizer holds it already. Call `data_parallel` first."
    if type(weight) is not nn.Parameter or not weight.numel():
        return "Its weight must be a plain `nn.Parameter` that is not empty."
    if getattr(layer, "scale_grad_by_freq", False):
        return CANNOT_COUNT
    if weight.is_meta and type(layer).reset_parameters not in _STOCK_INITIALISERS:
        return (
            "It is on the meta device, and its own `reset_parameters` cannot run shard by shard. "
            "Build it on a real device on rank 0, which then hands out the rows."
        )
    return None


def device_of(
    weight: Tensor, model: nn.Module, group: dist.ProcessGroup | None, kind: str | None = None
) -> torch.device:
    """Where this rank would put its shard of `weight`, on that `kind` of device if one is given.

    The shards of a meta table join the rest of the model.
    """
    real = (x.device for x in (weight, *model.parameters()) if not x.is_meta)
    if found := next((device for device in real if kind in (None, device.type)), None):
        return found
    kind = kind or ("cuda" if "nccl" in dist.get_backend_config(group) else "cpu")
    return torch.device(f"cuda:{torch.cuda.current_device()}" if kind == "cuda" else kind)


def split(
    model: nn.Module, layers: Sequence[Layer], group: dist.ProcessGroup | None, sync: bool
) -> list[ShardedForward]:
    """Shard the layers in place, and return the forward of one layer of each table.

    With `sync`, the values are those of rank 0.
    """
    from torch.distributed.device_mesh import DeviceMesh

    users: dict[int, list[Layer]] = {}
    for layer in dict.fromkeys(layers):
        users.setdefault(id(layer.weight), []).append(layer)
    group = group or dist.group.WORLD
    assert group is not None
    forwards = []
    agreed = _agree([same[0].weight for same in users.values()], model, group)
    for number, (same, (kind, seed)) in enumerate(zip(users.values(), agreed, strict=True)):
        old = same[0].weight
        device = device_of(old, model, group, kind)
        mesh = DeviceMesh.from_group(group, device.type)
        shard = Shard(mesh, len(old), device, number)
        own = _existing_rows(old, shard, sync) if seed is None else _new_rows(same[0], shard, seed)
        new = nn.Parameter(shard.whole(own), old.requires_grad)
        own_forwards = [ShardedForward(layer, number) for layer in same]
        for layer, forward in zip(same, own_forwards, strict=True):
            layer.weight = new
            setattr(layer, "forward", forward)  # noqa: B010
        forwards.append(own_forwards[0])
        old.__class__ = _Replaced
    return forwards


class _Replaced(nn.Parameter):
    """A weight that its shards have replaced. An optimizer that held it would train nothing."""

    def _refuse(self, *_: object) -> NoReturn:
        raise RuntimeError(
            "This weight has been sharded, and its layer now has a new one. Build the optimizer "
            "after calling `data_parallel`."
        )

    grad: Any = property(_refuse, _refuse)


def _agree(
    weights: list[Tensor], model: nn.Module, group: dist.ProcessGroup | None
) -> list[tuple[str, int | None]]:
    """Check that all ranks have like tables.

    Returns rank 0's choices for each: the kind of device, and a seed if it has no values.
    """
    forms = [(tuple(x.shape), x.dtype) for x in weights]
    devices = [device_of(x, model, group) for x in weights]
    seeds = [int(torch.randint(2**62, (), device="cpu")) if x.is_meta else None for x in weights]
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, (forms, [x.type for x in devices], seeds), group)
    first_forms, kinds, seeds = gathered[0]
    for rank, (other, _, _) in enumerate(gathered):
        if other != first_forms:
            raise ValueError(
                f"Rank {rank} shards the tables {other}, and rank 0 {first_forms}. Build the "
                "same model on every rank, and list its layers in the same order."
            )
    check_devices(map(torch.device, kinds), group)
    return list(zip(kinds, seeds, strict=True))


def _existing_rows(weight: Tensor, shard: Shard, sync: bool) -> Tensor:
    if not sync:
        if weight.is_meta:
            raise ValueError(
                "A table on the meta device needs rank 0's rows. Drop init_sync=False."
            )
        return weight.detach()[shard.own.start : shard.own.stop].to(
            shard.device, copy=True, memory_format=torch.contiguous_format
        )
    sent = [0] * shard.world
    received = [len(shard.own)] + [0] * (shard.world - 1)
    if shard.rank:
        nothing = torch.empty(0, weight.size(1), dtype=weight.dtype, device=shard.device)
        return shard.all_to_all(nothing, sent, received)
    return shard.all_to_all(weight.detach(), np.diff(shard.bounds).tolist(), received)


def _new_rows(layer: Layer, shard: Shard, seed: int) -> Tensor:
    """Standard normal rows, as torch's are. Each block has its own seed, whoever holds it."""
    own = shard.own
    width = layer.weight.size(1)
    rows = torch.empty(len(own), width, dtype=layer.weight.dtype, device=shard.device)
    height = -(-_ELEMENTS_PER_SEED // width)
    block = rows.new_empty(height, width)
    generator = torch.Generator(shard.device)
    for start in range(own.start - own.start % height, own.stop, height):
        block.normal_(generator=generator.manual_seed(seed + start // height))
        first = max(start, own.start)
        stop = min(start + height, own.stop)
        rows[first - own.start : stop - own.start] = block[first - start : stop - start]
    padding = getattr(layer, "padding_idx", None)
    if padding is not None and padding in own:
        rows[padding - own.start] = 0
    return rows
