"""TorchScript's functions. Since torch 2.16, they are only in its private modules."""

from torch.jit._freeze import freeze
from torch.jit._script import script
from torch.jit._serialization import load, save
from torch.jit._trace import trace, trace_module

__all__ = ["freeze", "load", "save", "script", "trace", "trace_module"]
