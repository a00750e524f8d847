"""Between a DTensor and its *local* tensor, which is the part that this rank holds.

Importing DTensor takes a second, so that waits until one is to be made.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def is_dtensor(value: Any) -> bool:
    return hasattr(value, "device_mesh") and isinstance(value, Tensor)


def local(value: Any) -> Any:
    """Always the same object, unlike `to_local()`, so that it can be tracked."""
    return value._local_tensor if is_dtensor(value) else value


def kept_apart(tensors: Sequence[Any]) -> list[list[Any]]:
    """The plain tensors, and the DTensors of each mesh. One operation cannot mix those."""
    groups: dict[Any, list[Any]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.device_mesh if is_dtensor(tensor) else None, []).append(tensor)
    return list(groups.values())


def corner(dtensor: Any) -> Sequence[int]:
    """The index, in the whole tensor, of the local tensor's first element."""
    return tuple(dtensor.__create_chunk_list__()[0].offsets)


def check_is_own(dtensor: Any) -> None:
    """A DTensor's mesh remembers which rank pickled it."""
    mesh = dtensor.device_mesh
    if (place := mesh.get_coordinate()) is None or all(
        x.is_replicate() for x in dtensor.placements
    ):
        return
    if (saved_by := int(mesh.mesh[tuple(place)])) != (rank := torch.distributed.get_rank()):
        raise RuntimeError(
            f"Rank {rank} was given the part of a sharded tensor that rank {saved_by} saved, and "
            "that file lacks the other ranks' rows. Load each rank's own file. Save with "
            "`torch.distributed.checkpoint` in future."
        )


def split_by_rows(part: Tensor, mesh: Any, rows: int) -> Tensor:
    """The DTensor of this many rows, of which this rank holds `part`."""
    from torch.distributed.tensor import Shard

    return _assembled(part, mesh, [Shard(0)], (rows, *part.shape[1:]))


def split_like(param: Any, part: Tensor) -> Tensor:
    """`part`, which has the local shape of `param` or one value a row, as a part of the whole."""
    if not is_dtensor(param):
        return part
    whole = _assembled(part, param.device_mesh, param.placements, param.shape[: part.dim()])
    whole.__class__ = type(param)
    return whole


def _assembled(part: Tensor, mesh: Any, placements: Any, shape: Sequence[int]) -> Tensor:
    from torch.distributed.tensor import DTensor

    form, stand_in = torch.empty(shape, device="meta"), part.new_empty(()).expand(part.shape)
    whole = DTensor.from_local(stand_in, mesh, placements, shape=form.shape, stride=form.stride())
    whole._local_tensor = part  # `from_local` would take a view, which flushes and is not tracked
    return whole


def own_part(source: Any, param: Any) -> Tensor:
    """What this rank holds of `source`, which has the shape of `param` or one value a row."""
    if is_dtensor(source):
        alike = is_dtensor(param) and source.device_mesh == param.device_mesh
        if not (alike and source.placements == param.placements):
            raise ValueError(
                "The saved state is sharded in another way than its parameter. Load it through "
                "`torch.distributed.checkpoint`, or gather it first with `full_state_dict=True`."
            )
        check_is_own(source)
        return local(source)  # type: ignore[no-any-return]
    if is_dtensor(param):
        for dim, start, size in zip(
            range(source.dim()), corner(param), local(param).shape, strict=False
        ):
            source = source.narrow(dim, start, size) if size else source.narrow(dim, 0, 0)
    return source  # type: ignore[no-any-return]


def check_placements(param: Any, label: str, by_element: bool) -> None:
    """`by_element` says whether the step treats a row's elements independently."""
    if any(x.is_partial() for x in param.placements):
        raise ValueError(f"The {label} is a partial sum over ranks. Redistribute it first.")
    if not (by_element or all(x.is_replicate() or x.is_shard(0) for x in param.placements)):
        raise ValueError(
            f"The rows of the {label} are cut across ranks, but its state is per row. Put it in a "
            'group with rowwise=False and bias_correction="global".'
        )
