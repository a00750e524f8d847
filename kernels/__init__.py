"""Fused kernels for torch tensors: `gpu` on Triton and `cpu` on numba.

A kernel runs any `Plan` and names no rule. Importing this package imports neither compiler.
"""
