"""Installing the emulated GPU in this process. From then on, every CPU tensor is on the GPU."""

import contextlib
import ctypes
import functools
import hashlib
import os
import pathlib
import subprocess
import tempfile

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tests.support.ptx.translate import translate

HERE = pathlib.Path(__file__).parent
_SOURCES = [HERE / "gpu.cpp", HERE / "driver.cpp"]
# PTX wraps around, and fuses a multiplication and an addition only where it says so.
_AS_PTX_COMPUTES = "-fwrapv", "-ffp-contract=off"
_FIND_TENSOR = ctypes.CFUNCTYPE(None, ctypes.c_uint64, ctypes.POINTER(ctypes.c_uint64))

# A kernel may touch the tensors whose address has been taken, for as long as their memory lives.
_exposed = {}  # from (first byte, byte after the last) to a weak reference to the memory


class Counts(ctypes.Structure):
    _fields_ = [(name, ctypes.c_uint64) for name in ("launches", "blocks", "idle_blocks")]


@functools.cache
def _folder():
    """For all that is built. Triton caches translated kernels, so its name follows our sources."""
    files = [x for x in sorted(HERE.iterdir()) if x.suffix in (".h", ".cpp")]
    files += HERE / "translate.py", HERE / "instructions.py"
    digest = hashlib.sha256(b"".join(x.read_bytes() for x in files)).hexdigest()[:12]
    (folder := HERE.parents[2] / "build" / f"ptx-{digest}").mkdir(parents=True, exist_ok=True)
    return folder


def _build(name, *command, source=None):
    if not (target := _folder() / name).exists():
        with tempfile.TemporaryDirectory(dir=_folder()) as folder:  # other processes build too
            options = "-shared", "-fPIC", f"-I{HERE}", "-o", f"{folder}/{name}"
            subprocess.run([*command, *options], input=source, text=True, check=True)
            os.replace(f"{folder}/{name}", target)
    return target


@functools.cache
def _driver():
    path = _build("libcuda.so.1", "g++", "-O2", "-Wl,-soname,libcuda.so.1", *_SOURCES)
    with contextlib.suppress(FileExistsError):
        path.with_suffix("").symlink_to(path.name)  # Triton 3.4 links to it by that name
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)


def _assemble(backend, ptx, *_):
    source = translate(ptx)
    name = f"{hashlib.sha256(source.encode()).hexdigest()[:16]}.so"
    return bytes(_build(name, "gcc", *_AS_PTX_COMPUTES, "-xc", "-", "-lm", source=source))


def _data_ptr(tensor):
    with torch._C.DisableTorchFunctionSubclass():
        start, sizes = torch._C.TensorBase.data_ptr(tensor), tensor.shape
        if all(sizes):
            last = sum((size - 1) * step for size, step in zip(sizes, tensor.stride(), strict=True))
            memory = StorageWeakRef(tensor.untyped_storage())
            _exposed[start, start + (last + 1) * tensor.itemsize] = memory
    return torch._C.TensorBase.data_ptr(tensor)


@_FIND_TENSOR
def _find_tensor(address, found):
    for extent in [extent for extent, memory in _exposed.items() if memory.expired()]:
        del _exposed[extent]
    around = [(start, stop) for start, stop in _exposed if start <= address < stop]
    found[0], found[1] = max(around, key=lambda extent: extent[1], default=(0, 0))


def counts():
    """The launches and the blocks that have run so far."""
    return Counts.from_buffer_copy(Counts.in_dll(_driver(), "counts"))


@contextlib.contextmanager
def executing_nothing():
    """Launches pass through Triton's launcher and end there. What is left is the host's time."""
    executes = ctypes.c_bool.in_dll(_driver(), "executes")
    executes.value, torch.Tensor.data_ptr = False, torch._C.TensorBase.data_ptr
    try:
        yield
    finally:
        executes.value, torch.Tensor.data_ptr = True, _data_ptr


@contextlib.contextmanager
def ignoring_races():
    """For launches whose log would not fit in memory."""
    logs_races = ctypes.c_bool.in_dll(_driver(), "logs_races")
    logs_races.value = False
    try:
        yield
    finally:
        logs_races.value = True


@functools.cache
def install():
    """Call this before anything imports dualadam's PyTorch backend."""
    os.environ["TRITON_LIBCUDA_PATH"] = str(_folder())
    os.environ["TRITON_CACHE_DIR"] = str(_folder() / "triton")
    address = ctypes.cast(_find_tensor, ctypes.c_void_p).value
    ctypes.c_void_p.in_dll(_driver(), "find_tensor").value = address
    torch.Tensor.data_ptr = _data_ptr

    import triton
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.backends.nvidia.driver import CudaDriver

    from dualadam.kernels.contract import cuda
    from dualadam.torch._private import internals
    from tests.support.ptx import streams

    CUDABackend.make_cubin = _assemble
    driver = CudaDriver()
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: 0
    driver.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)

    cuda.is_gpu = lambda device: device.type == "cpu"
    cuda.selected = lambda device: contextlib.nullcontext()
    cuda.upload, cuda.is_capturing = streams.upload, streams.is_capturing
    cuda.current_stream = streams.current_stream
    torch.cuda.CUDAGraph = streams.Graph
    internals.harmless_modes.add(streams.__name__)  # these modes stand in for the device itself
    torch.Tensor.record_stream = lambda tensor, stream: stream.recorded.append(tensor)
