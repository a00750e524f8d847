"""The class of a sharded table, of its slots, and of what is computed from them by rows.

It is a DTensor without three traps. One rank's part cannot be saved as if it were the whole. On
CPUs, random numbers differ from rank to rank. And a write to one row reaches the rank that owns it.

A view that cuts across the ranks, such as `table[3]`, is *gathered*: DTensor gives every rank a
copy of all of it. A gathered row keeps, as `own_row`, the memory to which writes must go back. That
is empty on every rank but its owner.
"""

import contextlib
from collections.abc import Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, SupportsIndex

import torch
from torch._ops import OpOverload
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from dualadam.torch._private import dispatch, dtensors


class ShardTensor(DTensor):
    # It declares no `__slots__`, since an asynchronous checkpoint copies the ones that it names.

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        originals: dict[int, DTensor] = {}  # by the id of the plain DTensor that stands for each

        def unwrap(value: DTensor) -> DTensor:
            if type(value) is not cls:
                dtensors.check_is_own(value)
                return value
            twin = _as_dtensor(value)
            originals[id(twin)] = value
            return twin

        written = [x for x in dispatch.written_arguments(func, args, kwargs) if type(x) is cls]
        if any(_is_gathered(x) and "own_row" not in vars(x) for x in written):
            raise RuntimeError(
                "This view of a sharded table is a copy, so writing to it would change nothing. "
                "Write to the whole table, or to one row at a time."
            )
        plain_args, plain_kwargs = tree_map_only(DTensor, unwrap, (args, kwargs))
        first = next(iter(originals.values()))
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        # On a GPU, DTensor itself gives each rank an offset into the stream of random numbers.
        needs_own_stream = is_random and not _is_gathered(first) and first.is_cpu
        with _own_stream(first, plain_kwargs) if needs_own_stream else contextlib.nullcontext():
            result = func(*plain_args, **plain_kwargs)
        for row in filter(_is_gathered, written):
            vars(row)["own_row"][:] = row._local_tensor
        for value in tree_leaves(result):
            is_new = type(value) is DTensor and id(value) not in originals
            if is_new and (func.is_view or not _is_gathered(value)):
                value.__class__ = cls
        if func is torch.ops.aten.select.int and _is_gathered(result) and not _is_gathered(first):
            start = args[2] % len(first) - dtensors.corner(first)[0]
            vars(result)["own_row"] = first._local_tensor[max(start, 0) : max(start + 1, 0)]
        return tree_map_only(DTensor, lambda x: originals.get(id(x), x), result)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        self._check_is_whole()
        return _reduce_as_dtensor(self, protocol)

    def storage(self) -> Any:
        self._check_is_whole()  # safetensors asks for this, and DTensor's own error names no fix
        return super().storage()

    def _check_is_whole(self) -> None:
        if self.device_mesh.size() > 1 and not _is_gathered(self):
            raise RuntimeError(
                "This would save only one rank's rows of a sharded table, or of its state. Save "
                "with `torch.distributed.checkpoint` on all ranks, or gather the state dict first, "
                "with its `get_state_dict` and `StateDictOptions(full_state_dict=True)`."
            )


def _as_dtensor(tensor: DTensor) -> DTensor:
    """A plain DTensor on the same local tensor."""
    return DTensor(tensor._local_tensor, tensor._spec, requires_grad=False)


def _reduce_as_dtensor(tensor: ShardTensor, protocol: SupportsIndex = 2) -> Any:
    twin = _as_dtensor(tensor)
    vars(twin.requires_grad_(tensor.requires_grad)).update(vars(tensor))
    return twin.__reduce_ex__(protocol)


# An asynchronous checkpoint may hand each rank's part to a process that writes it.
ForkingPickler.register(ShardTensor, _reduce_as_dtensor)


def _is_gathered(tensor: DTensor) -> bool:
    return not any(placement.is_shard() for placement in tensor.placements)


@contextlib.contextmanager
def _own_stream(tensor: DTensor, kwargs: dict[str, Any]) -> Iterator[None]:
    """Draw from a stream of this rank's own. Ranks that share a seed go on sharing it."""
    seed = int(torch.randint(2**62, (), generator=kwargs.pop("generator", None), device="cpu"))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed + tensor.device_mesh.get_local_rank())
        yield
