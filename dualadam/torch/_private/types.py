"""torch's private classes, for annotations. Import this only under `TYPE_CHECKING`.

`OpOverload` is the class that `dispatch.Operator` names, for annotations that are evaluated.
"""

from torch._C._distributed_c10d import Reducer, Store
from torch._ops import OpOverload

__all__ = ["OpOverload", "Reducer", "Store"]
