"""Who else can reach a tensor's memory, without any operation on that tensor."""

import gc
import operator
import sys
from typing import Any, TypeGuard

import torch
from torch import Tensor

from dualadam.kernels.contract import cuda
from dualadam.torch._private import dispatch, unsafe

_UNKEPT = torch.empty(1, device="cpu")  # nothing else refers to its storage
with torch.inference_mode(False):
    _VIEW_OF_UNKEPT = torch.empty(1, device="cpu")[:]  # nothing else refers to its base
# What `sys.getrefcount` gives for an argument that only its native caller holds.
_REFERENCES_TO_AN_ARGUMENT = operator.call(lambda x: sys.getrefcount(x), object())


def holders(tensor: Tensor) -> int:
    """How many tensors use the memory of `tensor`, itself among them."""
    storage = tensor.untyped_storage()
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def has_other_users(tensor: Tensor, known_holders: int = 1) -> bool:
    """Whether more tensors than those use its memory, or another library may.

    torch cannot resize memory that it has from NumPy or DLPack, or has lent to NumPy.
    """
    return holders(tensor) > known_holders or not tensor.untyped_storage().resizable()


def is_autograds_alone(grad: Tensor, references: int) -> bool:
    """Whether nobody else can write to a gradient that autograd has passed to a Python function.

    `references` is what `sys.getrefcount` gives for it in that function.
    """
    if references > _REFERENCES_TO_AN_ARGUMENT or not dispatch.is_plain(grad):
        return False
    if grad._base is None:
        return not has_other_users(grad)
    is_base_kept = sys.getrefcount(grad._base) > sys.getrefcount(_VIEW_OF_UNKEPT._base)
    return not (is_base_kept or has_other_users(grad, known_holders=2))


def is_alias(value: object, param: Tensor) -> TypeGuard[Tensor]:
    """Whether `value` is an ordinary tensor on the very elements of `param`."""
    if type(value) is not Tensor or not torch._C._has_storage(value) or value.is_nested:
        return False
    return value.device == param.device and value.is_set_to(param)


def is_held_unseen(tensor: Any, collect: bool) -> bool:
    """Whether Python code has kept its storage object, or C++ code this very tensor.

    DLPack does the second, and reads through the address that it took at the time.
    """
    if sys.getrefcount(tensor.untyped_storage()) > sys.getrefcount(_UNKEPT.untyped_storage()):
        # In torch 2.8, `torch.save` leaves it in a reference cycle, which is worth one collection.
        if collect and gc.collect():
            return is_held_unseen(tensor, collect=False)
        return True
    if not tensor.requires_grad:
        return int(tensor._use_count()) > 1
    # Autograd may or may not hold it too. While this edge lives it does, so the count is known.
    edge = dispatch.gradient_edge(tensor)
    return edge is not None and int(tensor._use_count()) > 2


def is_shared(tensor: Tensor) -> bool:
    """Whether another process may have mapped its memory.

    torch says yes for any CUDA tensor. But sharing one replaces the function that frees it.
    """
    if not cuda.is_gpu(tensor.device):
        return bool(tensor.is_cpu and tensor.is_shared())
    return not unsafe.is_freed_alike(tensor, torch.empty(1, device=tensor.device))


def replace_data(param: Tensor, value: Tensor) -> None:
    """`param.data = value`, for another shape.

    While the last loss is alive, so is the node that autograd keeps for `param`, which expects the
    old shape. Only a change of dtype makes torch drop it.
    """
    other = torch.float64 if value.dtype is torch.float32 else torch.float32
    param.data = value.new_empty(0, dtype=other)
    param.data = value


def storage_id(tensor: Tensor) -> int:
    """The same for all tensors that share some memory, even if that is a blank."""
    return int(tensor.untyped_storage()._cdata)
