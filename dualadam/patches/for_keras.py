"""Every change that dualadam makes to TensorFlow and to both versions of Keras.

A tuple holds the patches that share a wrapper. `of` picks those of one version of Keras, which is
named by its package: "keras" is Keras 3, and "tf_keras" is Keras 2.
"""

from collections.abc import Iterable
from typing import TypeVar

from dualadam.patching import Addition, Patch, Registration, Replacement

_Kind = TypeVar("_Kind", bound=Patch)

_PACKAGES = "keras", "tf_keras"
_OPTIMIZERS = (
    "keras:optimizers.Optimizer",
    "tf_keras:optimizers.Optimizer",
    "tf_keras:optimizers.legacy.Optimizer",
)
METHOD_NAMES = "attach", "detach", "flush", "report"

# Under `install()` alone.

NEW_OPTIMIZER = tuple(
    Replacement(
        f"{base}.__init__",
        "Under install(), dualadam loads its Keras backend when the first optimizer is made, "
        "since TensorFlow may be unfinished while Keras is imported.",
    )
    for base in _OPTIMIZERS
)
OPTIMIZER_METHODS = tuple(
    Addition(
        base,
        "Under install(), every optimizer gains the methods that lazify adds, and keeps its class.",
        names=(*METHOD_NAMES, "_dualadam_version"),
    )
    for base in _OPTIMIZERS
)

# The optimizers' steps.

_BASE_OF_KERAS_3 = "keras.src.optimizers.base_optimizer:BaseOptimizer"
_BACKEND_OF_KERAS_3 = "keras.src.backend.tensorflow.optimizer:TFOptimizer"
_BASE_OF_KERAS_2 = "tf_keras.src.optimizers.optimizer:_BaseOptimizer"
_BUILD = "A lazified optimizer starts to listen to its large variables as soon as it knows them."
_STEP = "The patches of the step's stages act only within the step of a lazified optimizer."
_DECAY = "A lazified optimizer puts the weight decay of its tables off, since they decay lazily."
_UPDATE = "A lazified optimizer steps its tables here, and leaves the rest to the stock update."

BUILD_OF_KERAS_3 = Replacement(f"{_BASE_OF_KERAS_3}.build", _BUILD, ("variables",))
STEP_OF_KERAS_3 = Replacement(
    f"{_BASE_OF_KERAS_3}._backend_apply_gradients", _STEP, ("grads", "trainable_variables")
)
CLIPPING_OF_KERAS_3 = Replacement(
    f"{_BASE_OF_KERAS_3}._clip_gradients",
    "In a lazified optimizer, clipping by the global norm leaves a sparse gradient sparse.",
    parameters=("grads",),
)
DECAY_OF_KERAS_3 = Replacement(f"{_BACKEND_OF_KERAS_3}._apply_weight_decay", _DECAY, ("variables",))
UPDATE_OF_KERAS_3 = Replacement(
    f"{_BACKEND_OF_KERAS_3}._backend_update_step",
    _UPDATE,
    parameters=("grads", "trainable_variables", "learning_rate"),
)

BUILD_OF_KERAS_2 = Replacement(f"{_BASE_OF_KERAS_2}.build", _BUILD, ("var_list",))
STEP_OF_KERAS_2 = Replacement(f"{_BASE_OF_KERAS_2}.apply_gradients", _STEP)
DECAY_OF_KERAS_2 = Replacement(
    "tf_keras:optimizers.Optimizer._apply_weight_decay", _DECAY, ("variables",)
)
UPDATE_OF_KERAS_2 = Replacement(
    "tf_keras:optimizers.Optimizer._internal_apply_gradients", _UPDATE, ("grads_and_vars",)
)

BUILD_OF_LEGACY = Replacement(
    "tf_keras:optimizers.legacy.Optimizer._create_all_weights", _BUILD, ("var_list",)
)
STEP_OF_LEGACY = Replacement(
    "tf_keras:optimizers.legacy.Optimizer._distributed_apply",
    _UPDATE,
    parameters=("distribution", "grads_and_vars"),
)

VARIABLE_KEY = tuple(
    Replacement(
        target, "An optimizer can tell which variable it has without bringing a table up to date."
    )
    for target in (
        "keras:optimizers.Optimizer._var_key",
        "tf_keras:optimizers.Optimizer._var_key",
        "tf_keras.src.optimizers.legacy.optimizer_v2:_var_key",
    )
)
OVERFLOW_CHECK = Replacement(
    "keras:optimizers.LossScaleOptimizer.check_finite",
    "Around a lazy optimizer, loss scaling looks for an overflow without a table-sized mask.",
    parameters=("grads",),
)
WRAPPER_METHODS = tuple(
    Addition(
        wrapper,
        "The wrapper that compile adds for loss scaling passes dualadam's methods on to the "
        "optimizer within it.",
        names=METHOD_NAMES,
    )
    for wrapper in (
        "keras:optimizers.LossScaleOptimizer",
        "tf_keras.src.mixed_precision.loss_scale_optimizer:LossScaleOptimizer",
        "tf_keras.src.mixed_precision.loss_scale_optimizer:LossScaleOptimizerV3",
    )
)
REGULARIZERS = tuple(
    Replacement(
        f"{package}:regularizers.{name}.__call__",
        "The regularizer of a large variable marks its part of the gradient, so that a step can "
        "apply it without a dense gradient.",
        parameters=("x",),
    )
    for package in _PACKAGES
    for name in ("L1", "L2", "L1L2")
)

# Models.

MAKE_TRAIN_FUNCTION = tuple(
    Replacement(
        f"{package}:Model.make_train_function",
        "An optimizer that has been built listens to the model's tables before its step is traced.",
        parameters=("force",),
    )
    for package in _PACKAGES
)

# Lookups in a variable of Keras 3, which TensorFlow would read whole.

TAKE = Replacement(
    "keras.src.backend.tensorflow.ops.numpy:take",
    "A lookup of sparse ids is given the table itself, and not a read of all its rows.",
    earlier_target="keras.src.backend.tensorflow.numpy:take",
)
DISPATCHABLE_TYPE = Registration(
    "tensorflow.python.util.dispatch:register_dispatchable_type",
    "TensorFlow may dispatch on dualadam's own class of variable, an entry that it cannot remove "
    "and that has no effect once no variable has that class.",
)
SHAPE = Registration("tensorflow:shape", "Asking for the shape of a table does not read it.")
CONVERSION = Registration(
    "tensorflow:convert_to_tensor",
    "Within keras.ops.take, a table is converted to TensorFlow's variable, and is not read.",
)
EMBEDDING_LOOKUP = Registration(
    "tensorflow:compat.v1.nn.embedding_lookup",
    "Embedding lookups and the sampled losses read only the rows that they need.",
)

# Following the uses of a table whose rows may be behind.

_FUNCTIONS = "tensorflow.python.eager.polymorphic_function"
CALL = Replacement(
    f"{_FUNCTIONS}.concrete_function:ConcreteFunction._call_flat",
    "A table is brought up to date before a traced function runs that uses its memory directly.",
    parameters=("tensor_inputs", "captured_inputs"),
)
CONCRETE_FUNCTION = Replacement(
    f"{_FUNCTIONS}.polymorphic_function:Function.get_concrete_function",
    "A graph that is exported, or that a dataset runs, holds nothing of dualadam's.",
)
TRACE_KEY = Replacement(
    f"{_FUNCTIONS}.function_context:make_function_context",
    "An export or a vectorization does not reuse a trace that catches rows up.",
)
VECTORIZATION = Replacement(
    "tensorflow.python.ops.parallel_for.control_flow_ops:_pfor_impl",
    "A lookup that is to be vectorized is a plain one, since that would drop our gradient.",
)
REPLICATED_GATHER = Addition(
    "tensorflow.python.distribute.values:DistributedVariable",
    "Gathering from a mirrored table reads only those rows of the replica's copy.",
    names=("sparse_read",),
)
REPLICATED_LOOKUP = Replacement(
    "tensorflow.python.ops.embedding_ops:_embedding_lookup_and_transform",
    "An embedding lookup in a mirrored table reads only those rows of the replica's copy.",
    parameters=("params",),
)
DATASET_FUNCTION = Replacement(
    "tensorflow.python.data.ops.structured_function:StructuredFunctionWrapper.__init__",
    "No row falls behind in a table that a tf.data pipeline reads.",
    parameters=("func", "transformation_name"),
)
NEW_OP = Replacement(
    "tensorflow:__internal__.FuncGraph._create_op_internal",
    "A table is brought up to date before any op in a graph uses its memory directly.",
    parameters=("op_type", "inputs"),
)
TAPE_SOURCE = Replacement(
    "tensorflow.python.eager.backprop:_handle_or_self",
    "Asking a tape for the gradient of a table does not bring the table up to date.",
)


def of(package: str, patches: Iterable[_Kind]) -> list[_Kind]:
    """Those that change this version of Keras."""
    return [patch for patch in patches if patch.target.startswith((f"{package}:", f"{package}."))]


def needed_by(package: str) -> list[Patch]:
    """All that lazy steps may come to need in this version of Keras."""
    in_either = *VARIABLE_KEY, *WRAPPER_METHODS, *REGULARIZERS, *MAKE_TRAIN_FUNCTION
    needed: list[Patch] = [
        CALL,
        CONCRETE_FUNCTION,
        TRACE_KEY,
        DATASET_FUNCTION,
        NEW_OP,
        TAPE_SOURCE,
    ]
    needed += [VECTORIZATION, REPLICATED_GATHER, REPLICATED_LOOKUP]
    needed += of(package, in_either)
    if package == "keras":
        needed += [BUILD_OF_KERAS_3, STEP_OF_KERAS_3, CLIPPING_OF_KERAS_3, DECAY_OF_KERAS_3]
        needed += [UPDATE_OF_KERAS_3, OVERFLOW_CHECK, TAKE]
        needed += [DISPATCHABLE_TYPE, SHAPE, CONVERSION, EMBEDDING_LOOKUP]
    else:
        needed += [BUILD_OF_KERAS_2, STEP_OF_KERAS_2, DECAY_OF_KERAS_2, UPDATE_OF_KERAS_2]
        needed += [BUILD_OF_LEGACY, STEP_OF_LEGACY]
    return needed
