"""The fused GPU kernel, on Triton.

`executor` uploads the tables' records, sorts their ids, and launches `update` or `catch_up`. Those
find their table through `tables`, and hand tiles of rows to `rows`, where the spec's formulas run.
"""

from dualadam.kernels.gpu.executor import executor_for

__all__ = ["executor_for"]
