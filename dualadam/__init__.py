"""Lazy optimizers for embedding tables, with one definition for PyTorch and Keras.

Import `dualadam.torch` or `dualadam.tf`. This package itself imports neither framework.
"""

__version__ = "0.2.0"
