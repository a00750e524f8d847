"""The fused CPU kernel, on numba.

`launch` prepares a job and starts `threads`. `sort` groups the ids, `workers` walks the groups,
and `rows` generates the code for one row by tracing the spec's formulas over `lanes`.
"""

from dualadam.kernels.cpu.launch import id_range, launcher

__all__ = ["id_range", "launcher"]
