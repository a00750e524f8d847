"""The fused GPU kernel, on Triton.

`executor` uploads the tables' records, sorts their ids, and launches `update` or `catch_up`. Those
find their table through `tables`, and hand a `tile` of rows to `rows`, where the spec's formulas
run. `history`, `clocks` and `sums` are the small kernels around them.
"""

from dualadam.kernels.gpu.executor import executor_for

__all__ = ["executor_for"]
