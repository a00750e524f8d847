"""Every read and write of the memory of torch's C++ objects.

Their layout differs between releases, so each field is found by its value. It is then written on a
trial object and read back through torch's own interface, before any real tensor is touched.
"""

import contextlib
import ctypes
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from dualadam.patching import MismatchError
from dualadam.torch._private.dispatch import PYTHON_KEYS, Subclass, assign_data, unheard

_WORD = 8  # bytes
_TENSOR_BYTES = 208  # how far into a TensorImpl its keys are looked for
_STORAGE_BYTES = 80  # no StorageImpl is smaller
_storage_address = torch._C._storage_address  # type: ignore[attr-defined]
_make_wrapper = cast(Any, Tensor)._make_wrapper_subclass


def check() -> None:
    """Raise `MismatchError` unless all that follows works on this release of torch."""
    _offset_of_keys()
    _offsets_of_read_guard()
    _deleter_of_borrowed_memory()


def _mismatch(field: str) -> MismatchError:
    return MismatchError(f"torch {torch.__version__} does not keep {field} where dualadam looks")


def _trial(**options: object) -> Tensor:
    made: Tensor = unheard(partial(torch.ones, 1, **{"device": "cpu"} | options))
    return made


# Putting a tensor on the dispatcher, and taking it off, in place.
#
# torch calls `__torch_dispatch__` for a tensor that has the Python dispatch keys. It sets them when
# it creates an instance of a subclass, and offers no way to change them afterwards
# (https://github.com/pytorch/pytorch/pull/75644). Swapping in another TensorImpl would leave behind
# all that holds the old one: live graphs, hooks on their nodes, TorchScript and DDP's reducer. So
# this writes the two bits itself, as `TensorImpl::set_python_dispatch` does.


def switching(tensor: Tensor, data: Tensor, kind: type[Tensor]) -> list[Callable[[], object]]:
    """The calls for `unheard` that give `tensor` this `.data` and this class.

    It is then on the dispatcher if the class has a `__torch_dispatch__` of its own.
    """
    new_keys = _keys_of(data) & ~PYTHON_KEYS
    if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        new_keys |= PYTHON_KEYS
    return [
        partial(assign_data, tensor, data),
        partial(setattr, _word_of(tensor, _offset_of_keys()), "value", new_keys),
        partial(setattr, tensor, "__class__", kind),
    ]


def _keys_of(tensor: Tensor) -> int:
    return int(torch._C._dispatch_keys(tensor).raw_repr())


def _word_of(tensor: Tensor, offset: int) -> ctypes.c_uint64:
    return ctypes.c_uint64.from_address(tensor._cdata + offset)


@functools.cache
def _offset_of_keys() -> int:
    """Where a TensorImpl keeps its keys. Each of these kinds of tensor has other ones."""
    with torch.inference_mode(True):
        for_inference = _trial()
    with torch.inference_mode(False):
        trials = [_trial(), _trial(device="meta"), for_inference]
    for offset in range(0, _TENSOR_BYTES, _WORD):
        holds_keys = all(_word_of(x, offset).value == _keys_of(x) for x in trials)
        if holds_keys and all(_takes_python_keys(x, offset) for x in trials):
            return offset
    raise _mismatch("a tensor's dispatch keys")


def _takes_python_keys(trial: Tensor, offset: int) -> bool:
    word = _word_of(trial, offset)
    before: int = word.value
    word.value = before | PYTHON_KEYS
    read_back = _keys_of(trial)
    word.value = before
    return bool(read_back == before | PYTHON_KEYS)


# Tensors that have no memory. Asking for their address must raise, and not give a null pointer.


def blank_like(like: Tensor) -> Tensor:
    """A plain tensor with the metadata of `like` and no memory."""
    last_element = sum(
        max(size - 1, 0) * step for size, step in zip(like.shape, like.stride(), strict=True)
    )
    size = (1 + like.storage_offset() + last_element) * like.dtype.itemsize
    storage = torch._C._construct_storage_from_data_pointer(0, like.device, int(size))
    with torch.inference_mode(like.is_inference()):
        blank: Tensor = unheard(partial(torch.empty, 0, dtype=like.dtype, device=like.device))
        unheard(partial(blank.set_, storage, like.storage_offset(), like.shape, like.stride()))
    return _unreadable(blank)


def blank(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The same for a contiguous tensor, from within `__torch_dispatch__`."""
    size = math.prod(shape) * dtype.itemsize
    storage = torch._C._construct_storage_from_data_pointer(0, device, size)
    empty = torch.empty(0, dtype=dtype, device=device)
    return _unreadable(empty.set_(storage, 0, shape, ()))  # No strides stand for contiguous ones.


def on_dispatcher_like(cls: type[Tensor], like: Tensor) -> Tensor:
    """An instance of the tensor subclass `cls`, with the metadata of `like` and no memory."""
    tensor = without_memory(cls, like.shape, like.stride(), like)
    # A profiler reads the address of a result that is used at once, before any hook of ours runs.
    return tensor if torch._C._autograd._profiler_enabled() else _unreadable(tensor)


def _unreadable(tensor: Tensor) -> Tensor:
    # torch has a flag against writing and one against reading, and lets Python set the first.
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    for flag in _flags_at(_storage_address(tensor), _offsets_of_read_guard()):
        flag.value = True
    return tensor


def without_memory(
    cls: type[Subclass], shape: Sequence[int], strides: Sequence[int], like: Tensor
) -> Subclass:
    """An instance of the tensor subclass `cls`, with the dtype and device of `like`."""
    result: Subclass = _make_wrapper(cls, shape, strides, dtype=like.dtype, device=like.device)
    # Reading its address stays allowed, since DDP compares that of a gradient with its bucket's.
    torch._C._set_throw_on_mutable_data_ptr(result)
    return result


@contextlib.contextmanager
def with_readable_addresses(blanks: Iterable[Tensor]) -> Iterator[None]:
    """Within this, tensors from `blank_like` give a null address to whoever only reads.

    A profiler notes the address of each operator's inputs, and loses its records if that raises.
    """
    storages = [x.untyped_storage() for x in blanks]  # a flush may take them from their tensors
    flags = [flag for x in storages for flag in _flags_at(x._cdata, _offsets_of_read_guard())]
    before = [flag.value for flag in flags]
    try:
        for flag in flags:
            flag.value = False
        yield
    finally:
        for flag, value in zip(flags, before, strict=True):
            flag.value = value


def _flags_at(storage: int, offsets: Iterable[int]) -> list[ctypes.c_bool]:
    return [ctypes.c_bool.from_address(storage + offset) for offset in offsets]


@functools.cache
def _offsets_of_read_guard() -> tuple[int, ...]:
    """Where a StorageImpl keeps the flags that must be on to forbid reading."""
    dtypes = torch.float32, torch.float64, torch.bfloat16
    found = set(map(_find_read_guard, dtypes))
    if len(found) == 1:
        offsets = found.pop()
        if all(_forbids_reading(_trial(dtype=dtype), offsets) for dtype in dtypes):
            return offsets
    raise _mismatch("the flags of a storage")


def _find_read_guard(dtype: torch.dtype) -> tuple[int, ...]:
    """The flag against reading follows the one against writing.

    Since 2.16, it counts only together with another, which torch works out from it whenever it
    changes any flag. So that other one shows when writing is forbidden after reading.
    """
    of_write_guard = _changed_by_write_guard(_trial(dtype=dtype))
    offset = max(of_write_guard) + 1
    trial = _trial(dtype=dtype)
    (flag,) = _flags_at(_storage_address(trial), [offset])
    if flag.value:
        raise _mismatch("the flags of a storage")  # on a new storage, that flag must be off
    flag.value = True
    try:
        derived = _changed_by_write_guard(trial) - of_write_guard
    finally:
        flag.value = False
    return offset, *sorted(derived)


def _changed_by_write_guard(trial: Tensor) -> set[int]:
    address = _storage_address(trial)
    before = ctypes.string_at(address, _STORAGE_BYTES)
    torch._C._set_throw_on_mutable_data_ptr(trial)
    after = ctypes.string_at(address, _STORAGE_BYTES)
    changed = {offset for offset in range(_STORAGE_BYTES - 1) if before[offset] != after[offset]}
    if not changed:
        raise _mismatch("the flags of a storage")
    return changed


def _forbids_reading(trial: Tensor, offsets: tuple[int, ...]) -> bool:
    flags = _flags_at(_storage_address(trial), offsets)
    unheard(trial.clone)  # which only reads
    for flag in flags:
        flag.value = True
    try:
        unheard(trial.clone)
    except RuntimeError:
        return True
    finally:
        for flag in flags:
            flag.value = False
    return False


# Whose memory a tensor has. Only the function that frees a storage tells.


def is_borrowed(tensor: Tensor) -> bool:
    """Whether its memory is another library's, as after `from_numpy` or `from_dlpack`.

    `resizable()` would not do, since it is also false after `torch.load`.
    """
    return _deleter_of_borrowed_memory() in _deleter_and_context(tensor)


def is_freed_alike(tensor: Tensor, other: Tensor) -> bool:
    """Whether one function frees the memory of both."""
    return bool(_deleter_and_context(tensor) & _deleter_and_context(other))


@functools.cache
def _deleter_of_borrowed_memory() -> int:
    one, other = (torch.frombuffer(bytearray(1), dtype=torch.uint8) for _ in range(2))
    shared = _deleter_and_context(one) & _deleter_and_context(other)
    if len(shared) != 1 or shared & _deleter_and_context(_trial()):
        raise _mismatch("the function that frees a storage")
    return shared.pop()


def _deleter_and_context(tensor: Tensor) -> set[int]:
    """A StorageImpl keeps these two after its data's address, in the compiler's own order."""
    storage = tensor.untyped_storage()
    words = list((ctypes.c_size_t * (_STORAGE_BYTES // _WORD)).from_address(storage._cdata))
    data_word = words.index(storage.data_ptr())
    return {words[data_word + 1], words[data_word + 2]}
