"""Every change that dualadam makes to torch. Its public hooks are not listed, being no change.

dualadam also writes into single tensors, which `dualadam.torch._private.unsafe` describes.
"""

from dualadam.patching import Addition, Registration, Replacement

# Applied by `install()`, once the program has imported torch.

OPTIMIZER_INIT = Replacement(
    "torch.optim:Optimizer.__init__",
    "Each optimizer is lazified as it is made.",
)
OPTIMIZER_SETSTATE = Replacement(
    "torch.optim:Optimizer.__setstate__",
    "An optimizer that is copied or unpickled is lazified too.",
)
OPTIMIZER_METHODS = Addition(
    "torch.optim:Optimizer",
    "Optimizers gain `report()` and its siblings, and keep their exact class.",
    names=("report", "kernel_used", "flush", "detach", "resize"),
)

BACKWARD = Replacement(
    "torch.autograd:_engine_run_backward",
    "A table that gets gradients, but belongs to no optimizer of `torch.optim`, is found there. "
    "This is undone while each large embedding layer has a gradient and such an optimizer.",
)

# Applied by `install()` too, or else with the first optimizer.

MODULE_SETSTATE = Replacement(
    "torch.nn:Module.__setstate__",
    "A module that is copied or unpickled is noted, so that its parameters keep their names.",
)

# Applied when the first row gradient is made, or the first table is tracked.

DATA_ASSIGNMENT = Registration(
    "torch:ops.aten._has_compatible_shallow_copy_type",
    "`other.data = table` calls no hook, so a kernel of this operator flushes the table first.",
)
FOREACH_TYPES = Registration(
    "torch.utils._foreach_utils:_foreach_supported_types",
    "Without this, one row gradient would turn off the `foreach` forms for all other gradients.",
)

# Applied when the first table is tracked. Each of these hands a table's memory to someone else.

MODULE_STATE_DICT = Replacement(
    "torch.nn:Module.state_dict",
    "A state dict holds ordinary, current tensors.",
)
SCRIPT_MODULE = Replacement(
    "torch.jit._recursive:create_script_module_impl",
    "TorchScript keeps a module's tensors and saves them from C++, so tables become plain first.",
    parameters=("nn_module",),
)
TO_DLPACK = Replacement(
    "torch.utils.dlpack:to_dlpack",
    "It takes a tensor's address without calling an operator, so a table is flushed first.",
    is_imported_by_name=True,
)

# Applied when a table's steps are first recorded.

OPTIMIZER_FOREACH_TYPES = Registration(
    "torch.optim.optimizer:_foreach_supported_types",
    "The optimizers' own list of that name. Without this, a table would turn off `foreach` too.",
)
SWAP_TENSORS = Replacement(
    "torch.utils:swap_tensors",
    "It refuses a tensor that has a weak reference, so dualadam first lets go of its own.",
    parameters=("t1", "t2"),
    is_imported_by_name=True,
)

# Applied when a state dict first holds the tensors of a lazy table.

TENSOR_DEEPCOPY = Replacement(
    "torch:Tensor.__deepcopy__",
    "A step waits while another thread copies a tensor that a state dict has handed out.",
    parameters=("memo",),
)

# Applied with the first tracked table, or with the first `EmbeddingBags`, once torch has imported
# its compiler.

COMPILER_INPUT = Replacement(
    "torch._dynamo.variables.builder:VariableBuilder.__call__",
    "The compiler traces a table as the ordinary parameter that it was.",
    parameters=("value",),
)
COMPILER_GRAPH = Replacement(
    "torch._dynamo.output_graph:OutputGraph.compile_and_call_fx_graph",
    "A graph's lookups become dualadam's operator. Any other use gives the table back to torch.",
    parameters=("tx",),
)
COMPILER_HANDLE = Addition(
    "torch:Tensor",
    "Compiled code finds a table's record through this attribute.",
    names=("_dualadam_handle",),
)

# Applied when the first table on a GPU is tracked. Older releases lack the second class.

GRAPHS = {
    kind: {
        "capture_begin": Replacement(
            f"{kind}.capture_begin",
            "A table is flushed before a capture, unless its clocks are on the device.",
        ),
        "capture_end": Replacement(
            f"{kind}.capture_end",
            "A graph remembers the tables that it uses.",
        ),
        "replay": Replacement(
            f"{kind}.replay",
            "A replay runs no Python, so the tables that it may leave behind are told first.",
        ),
    }
    for kind in ("torch.cuda:CUDAGraph", "torch.accelerator:Graph")
}

# Applied once there is both a process group and a lazified optimizer.

DDP_FORWARD = Replacement(
    "torch.nn.parallel:DistributedDataParallel.forward",
    "Tables leave DDP's buckets before a forward pass, so that only their rows are exchanged.",
)
DDP_JOIN_HOOK = Replacement(
    "torch.nn.parallel:DistributedDataParallel.join_hook",
    "Tables go back into the buckets under `join()`, which stands in only for DDP's own messages.",
)
DDP_REDUCER = Replacement(
    "torch.distributed:Reducer.prepare_for_backward",
    "Rows are exchanged in exactly those backward passes for which DDP's reducer has been armed.",
)

# Applied by `enable_sparse_clipping()`.

SPARSE_NORM = Registration(
    "torch:ops.aten.linalg_vector_norm",
    "Sparse tensors get a norm, so that torch's own clipping takes sparse gradients.",
)
