"""Compiling the kernel's loops, which are written as Python functions, to machine code.

`translation` turns them into LLVM code, and this module has that optimised and loaded.

Numba's own compiler would take the same loops, but it needs seconds for each kernel, and so a cache
on disk. This takes a fraction of a second, and needs none.
"""

import ctypes
from collections.abc import Callable

import llvmlite.binding as llvm
from llvmlite import ir

from dualadam.kernels.cpu.scalars import BUILDER, I64, Scalar

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
TRIPLE = llvm.get_process_triple()
try:
    FEATURES = set(llvm.get_host_cpu_features().flatten().split(","))
except RuntimeError:  # LLVM cannot list them on every system
    FEATURES = set()

# Each owns the machine code of a kernel. None is ever freed, since the garbage collector could free
# its LLVM context first, which crashes.
_engines: list[llvm.ExecutionEngine] = []


def compile_function(function: Callable[..., None], *constants: object) -> Callable[[int], None]:
    """`function(address, *constants)`, which is `translated`, as a C function of the address."""
    module = ir.Module()
    module.triple = TRIPLE
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64]), "kernel")
    builder = ir.IRBuilder(entry.append_basic_block())  # this first block holds the variables
    body = entry.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    token = BUILDER.set(builder)
    try:
        function(Scalar(entry.args[0]), *constants)
    finally:
        BUILDER.reset(token)
    builder.ret_void()

    machine = llvm.Target.from_triple(TRIPLE).create_target_machine(
        llvm.get_host_cpu_name(), ",".join(sorted(FEATURES)), opt=2, jit=True
    )
    code = llvm.parse_assembly(str(module), llvm.create_context())
    code.data_layout = str(machine.target_data)
    code.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = options.slp_vectorization = False  # The code has its vectors.
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(code, passes)
    engine = llvm.create_mcjit_compiler(code, machine)
    engine.finalize_object()
    result = ctypes.CFUNCTYPE(None, ctypes.c_int64)(engine.get_function_address("kernel"))
    _engines.append(engine)
    return result
