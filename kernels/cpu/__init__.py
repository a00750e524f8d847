"""The fused CPU kernel, on numba.

`executor` makes a `job` and runs it on `threads`. `sort` groups the ids, and `update` and
`catch_up` walk over the rows. `rows` generates the code for one row, by tracing the spec's formulas
over `elements` and `lanes`.
"""

from dualadam.kernels.cpu.executor import executor_for

__all__ = ["executor_for"]
