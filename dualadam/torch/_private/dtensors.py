"""Between a DTensor and its *local* tensor, which is the part that this rank holds.

Importing DTensor takes a second, so that waits until one is to be made.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Placement


def _is_dtensor(value: object) -> TypeGuard[DTensor]:
    return hasattr(value, "device_mesh") and isinstance(value, Tensor)


# Other modules treat a DTensor as a `Tensor`, so for them the test does not narrow the type.
is_dtensor: Callable[[object], bool] = _is_dtensor


def local(value: Any) -> Any:
    """A DTensor's local tensor, or else `value` itself.

    Unlike `to_local()`, this always gives the same object, so a `Table` can own it.
    """
    return value._local_tensor if _is_dtensor(value) else value


def kept_apart(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """The plain tensors, and the DTensors of each mesh. One operation cannot mix those."""
    groups: dict[DeviceMesh | None, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.device_mesh if _is_dtensor(tensor) else None, []).append(tensor)
    return list(groups.values())


def corner(dtensor: Tensor) -> Sequence[int]:
    """The index, in the whole tensor, of the local tensor's first element."""
    assert _is_dtensor(dtensor)
    return tuple(dtensor.__create_chunk_list__()[0].offsets)


def check_is_own(dtensor: Tensor) -> None:
    """A DTensor's mesh remembers which rank pickled it."""
    assert _is_dtensor(dtensor)
    mesh = dtensor.device_mesh
    place = mesh.get_coordinate()
    if place is None or all(x.is_replicate() for x in dtensor.placements):
        return
    saved_by = int(mesh.mesh[tuple(place)])
    rank = torch.distributed.get_rank()
    if saved_by != rank:
        raise RuntimeError(
            f"Rank {rank} was given the part of a sharded tensor that rank {saved_by} saved, and "
            "that file lacks the other ranks' rows. Load each rank's own file. Save with "
            "`torch.distributed.checkpoint` in future."
        )


def split_by_rows(part: Tensor, mesh: DeviceMesh, rows: int) -> Tensor:
    """The DTensor of this many rows, of which this rank holds `part`."""
    from torch.distributed.tensor import Shard

    return _assembled(part, mesh, [Shard(0)], (rows, *part.shape[1:]))


def split_like(param: Tensor, part: Tensor) -> Tensor:
    """`part`, which has the local shape of `param` or one value a row, as a part of the whole."""
    if not _is_dtensor(param):
        return part
    whole = _assembled(part, param.device_mesh, param.placements, param.shape[: part.dim()])
    whole.__class__ = type(param)
    return whole


def _assembled(
    part: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]
) -> Tensor:
    from torch.distributed.tensor import DTensor

    form = torch.empty(shape, device="meta")
    stand_in = part.new_empty(()).expand(part.shape)
    whole = DTensor.from_local(stand_in, mesh, placements, shape=form.shape, stride=form.stride())
    # Given `part`, `from_local` would keep a view of it. That flushes, and is another object.
    whole._local_tensor = part
    return whole


def own_part(source: Tensor, param: Tensor) -> Tensor:
    """What this rank holds of `source`, which has the shape of `param` or one value a row."""
    if _is_dtensor(source):
        is_sharded_alike = (
            _is_dtensor(param)
            and source.device_mesh == param.device_mesh
            and source.placements == param.placements
        )
        if not is_sharded_alike:
            raise ValueError(
                "The saved state is sharded in another way than its parameter. Load it through "
                "`torch.distributed.checkpoint`, or gather it first with `full_state_dict=True`."
            )
        check_is_own(source)
        return source._local_tensor
    if _is_dtensor(param):
        for dim, start, size in zip(
            range(source.dim()), corner(param), local(param).shape, strict=False
        ):
            source = source.narrow(dim, start, size) if size else source.narrow(dim, 0, 0)
    return source


def check_placements(param: Tensor, label: str, by_element: bool) -> None:
    """`by_element` says whether the step treats a row's elements independently."""
    assert _is_dtensor(param)
    if any(x.is_partial() for x in param.placements):
        raise ValueError(f"The {label} is a partial sum over ranks. Redistribute it first.")
    if by_element:
        return
    has_whole_rows = all(x.is_replicate() or x.is_shard(0) for x in param.placements)
    if not has_whole_rows:
        raise ValueError(
            f"The rows of the {label} are cut across ranks, but its state is per row. Put it in a "
            'group with rowwise=False and bias_correction="global".'
        )
