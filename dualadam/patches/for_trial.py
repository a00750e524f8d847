"""The changes that `python -m dualadam trial` makes, in all three of its runs and in no other."""

from dualadam.patching import Replacement

_COUNTS = "The trial counts steps, and takes the weights before the first."
_SAVES = "The trial ends before the script saves over a file that was there before."

NUMPY_ENTROPY = Replacement(
    "numpy.random.bit_generator:randbits", "The trial seeds generators that are given no seed."
)
TORCH_OPTIMIZER = Replacement("torch.optim:Optimizer.__init__", _COUNTS)
TORCH_BACKWARD = Replacement("torch.autograd:_engine_run_backward", _COUNTS)
TF_FUNCTION = Replacement(
    "tensorflow.python.eager.polymorphic_function.polymorphic_function:Function.__call__", _COUNTS
)
# By the package of each version of Keras.
KERAS_STEPS = {
    "keras": (Replacement("keras:optimizers.Optimizer.apply", _COUNTS),),
    "tf_keras": (
        Replacement("tf_keras:optimizers.Optimizer.apply_gradients", _COUNTS),
        Replacement("tf_keras:optimizers.legacy.Optimizer.apply_gradients", _COUNTS),
    ),
}

# These write from native code, where Python's audit hook does not hear of it. They go by the module
# after whose import they are applied. Each takes its path among its arguments.
SAVERS = {
    "torch": (
        Replacement("torch:save", _SAVES),
        Replacement("torch:from_file", _SAVES),  # With `shared=True`, training writes to the file.
        Replacement("torch.jit:ScriptModule.save", _SAVES),
    ),
    "safetensors.torch": (Replacement("safetensors.torch:save_file", _SAVES),),
    "h5py": (Replacement("h5py._hl.files:make_fid", _SAVES),),
    "tensorflow": (
        Replacement("tensorflow.python.checkpoint.checkpoint:TrackableSaver.save", _SAVES),
        Replacement("tensorflow.python.saved_model.save:save_and_return_nodes", _SAVES),
    ),
}
# These are behind `tf.io.gfile`, and so behind the deleting of earlier checkpoints.
TF_FILE_OPERATIONS = {
    name: Replacement(f"tensorflow.python.lib.io._pywrap_file_io:{name}", _SAVES)
    for name in (
        "WritableFile",
        "CopyFile",
        "RenameFile",
        "DeleteFile",
        "DeleteRecursively",
        "CreateDir",
        "RecursivelyCreateDir",
    )
}
