"""The fused GPU kernel, on Triton.

`launch` sorts the ids and starts the `programs`, which sum duplicates and hand rows to `rows`,
where the spec's formulas run on the `namespace`.
"""

from dualadam.kernels.gpu.launch import INTERPRETED, check_device, launcher

__all__ = ["INTERPRETED", "check_device", "launcher"]
