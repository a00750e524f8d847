"""Under `state_dir`: slots in memory-mapped files, so that only the rows in use take up memory.

The files are working memory. Each is deleted with its slot, and those that a crash has left are
deleted by the folder's next user. A forked child gives up the folder's lock, and its use of the
slots, which its parent goes on changing.
"""

import contextlib
import errno
import os
import pathlib
import tempfile
import weakref
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from dualadam import pages
from dualadam.torch._private import dispatch, dtensors, unsafe

Value = TypeVar("Value")

_PREFIX = "dualadam-"
_SUFFIX = ".state"
_BYTES_AT_ONCE = 16 << 20
_folders: "weakref.WeakValueDictionary[str, Folder]" = weakref.WeakValueDictionary()
_mapped: dict[int, "Folder"] = {}  # by the address of each live mapping
_in_files: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()  # by id


class Folder:
    """A folder that this process has locked. The lock goes with the last of its slots."""

    def __init__(self, path: str) -> None:
        if not hasattr(os, "posix_fallocate"):
            raise OSError("`state_dir` needs Linux, where it can reserve disk space. Drop it.")
        import fcntl

        self.path = path
        self.owner = os.getpid()
        os.makedirs(path, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY)
        self.close = weakref.finalize(self, _close, descriptor, self.owner)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RuntimeError(
                f"Another run is using the `state_dir` {path}. Give each run, and each rank, a "
                "folder of its own."
            ) from None
        for leftover in pathlib.Path(path).glob(f"{_PREFIX}*{_SUFFIX}"):
            leftover.unlink()

    def zeros(self, like: Tensor) -> Tensor:
        """A tensor with the shape, strides and dtype of `like`, which must have no gaps."""
        descriptor, name = tempfile.mkstemp(_SUFFIX, _PREFIX, self.path)
        try:
            # Without this, a full disk would kill the process at some later write.
            os.posix_fallocate(descriptor, 0, like.nbytes)
            flat = torch.from_file(name, True, like.numel(), dtype=like.dtype, device="cpu")
        except BaseException as error:
            os.unlink(name)
            if getattr(error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise OSError(
                errno.ENOSPC,
                f"The `state_dir` {self.path} has no room for {like.nbytes:,} more bytes. Free "
                "some space, choose another folder, or shrink the state with rowwise=True",
            ) from error
        finally:
            os.close(descriptor)
        address = flat.data_ptr()
        pages.advise(address, like.nbytes, pages.NO_READING_AHEAD)
        _mapped[address] = self
        weakref.finalize(flat.untyped_storage(), self._forget, address, name)
        _in_files[id(flat)] = flat
        return flat.set_(flat.untyped_storage(), 0, like.shape, like.stride())

    def _forget(self, address: int, name: str) -> None:
        del _mapped[address]
        if os.getpid() == self.owner:  # A forked child leaves the file to its parent.
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name)


def _close(descriptor: int, owner: int) -> None:
    import fcntl

    if os.getpid() == owner:  # a child that has only just been forked still shares the lock
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


class _Inherited(Tensor):
    """What a slot in a file becomes in a forked child."""

    def _refuse(*_: Any, **__: object) -> NoReturn:
        raise RuntimeError(
            "A forked process cannot use optimizer state that is in a `state_dir`, since its "
            "parent goes on changing those files. Save and train in the parent. To read the "
            "model in the child, call `optimizer.flush()` before forking."
        )

    __torch_function__ = __torch_dispatch__ = classmethod(_refuse)
    # A step calls these two with `__torch_function__` switched off.
    data_ptr = untyped_storage = _refuse


def _leave_to_parent() -> None:
    for folder in list(_folders.values()):
        folder.close()
    _folders.clear()
    while _in_files:
        tensor = _in_files.popitem()[1]
        with dispatch.no_torch_function():
            calls = unsafe.switching(tensor, unsafe.blank_like(tensor), _Inherited)
        dispatch.unheard(*calls)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)


def folder_at(path: str | None) -> Folder | None:
    """Optimizers of one process may share a folder."""
    if path is None:
        return None
    path = os.path.realpath(path)
    folder = _folders.get(path)
    if folder is None:
        folder = _folders[path] = Folder(path)
    return folder


def folder_of(tensor: Tensor) -> Folder | None:
    """The folder that holds `tensor`, if it is one of our files."""
    tensor = dtensors.local(tensor)
    if not (_mapped and tensor.is_cpu and tensor.layout is torch.strided):
        return None
    return _mapped.get(tensor.untyped_storage().data_ptr())


def evict(tensor: Tensor) -> None:
    """Give up the memory of a slot in a file. Its rows come back as they are used."""
    if folder_of(tensor):
        storage = dtensors.local(tensor).untyped_storage()
        pages.advise(storage.data_ptr(), storage.nbytes(), pages.NOT_NEEDED)


def copy_rows(target: Tensor, source: Tensor, rows: Tensor | None = None) -> None:
    """Copy `source`, or those `rows` of it, into a new slot. Few rows are in memory at a time."""
    if not target.dim():
        target.copy_(source)
        return
    count = max(_BYTES_AT_ONCE * len(target) // max(target.nbytes, 1), 1)
    in_a_file = folder_of(target)
    for start in range(0, len(target), count):
        span = slice(start, start + count)
        part = source[span if rows is None else rows[span]]
        if not in_a_file or part.count_nonzero():  # a new file holds zeros
            target[span] = part
        evict(target)
        evict(source)


def evicted_after_use(tensor: Value) -> Value | Tensor:
    """For a state dict: an alias, whose reader does not leave all of the file in memory."""
    if not (isinstance(tensor, Tensor) and folder_of(tensor)):
        return tensor
    alias = tensor.detach()
    weakref.finalize(alias, evict, tensor.detach())
    _in_files[id(dtensors.local(alias))] = dtensors.local(alias)
    return alias
