"""The executor on plain torch ops, which serves any device and any strides."""

from dualadam.kernels.eager.executor import EagerExecutor

__all__ = ["EagerExecutor"]
