"""`Lookup`, the one description of a lookup, and reading it from a call of a function of torch.

Eager code, compiled graphs and sharded layers all use it. The readers look at no value, so they
serve the nodes of a graph as well as tensors.
"""

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from types import EllipsisType
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

Value = TypeVar("Value")  # a tensor, or a node of a graph
Part = int | slice | EllipsisType | None  # of an index, where it needs no tensor

# A lookup's `mode` is one of these, which give a row for each id, or that of a bag, such as "sum".
EMBEDDING = "embedding"
INDEX = "index"  # `table[ids]`, whose ids may be negative
SELECT = "select"  # `index_select`
ROW_MODES = EMBEDDING, INDEX, SELECT


@dataclasses.dataclass(slots=True)
class Lookup(Generic[Value]):
    """One call that touches only the rows `ids` of `weight`. The options are those of torch.

    The fields begin as the arguments of `functional.embedding` do, so this class is its reader.
    """

    ids: Value
    weight: Value
    padding_idx: int | None = None
    max_norm: float | None = None
    norm_type: float = 2.0
    scale_grad_by_freq: bool = False
    sparse: bool = False
    mode: str = EMBEDDING
    offsets: Value | None = None
    sample_weights: Value | None = None
    include_last_offset: bool = False
    heights: Sequence[int] = ()  # of the tables within the weight of an `EmbeddingBags`
    columns: tuple[Part, ...] = ()  # what follows the ids in `table[ids, :8]`


def read(func: object, args: Sequence[object], kwargs: Mapping[str, object]) -> Lookup[Any] | None:
    """The lookup that this call is, if it is one. Its ids may yet turn out to be no ids."""
    reader = READERS.get(func)
    if reader is Lookup:
        kwargs = {"ids" if name == "input" else name: x for name, x in kwargs.items()}
    try:
        return reader(*args, **kwargs) if reader else None
    except TypeError:
        return None  # torch will say what is wrong with the arguments


def of_merged(
    weight: Value,
    ids: Value,
    offsets: Value | None,
    scale: Value | None,
    mode: str,
    heights: Sequence[int],
) -> Lookup[Value]:
    """The lookup of an `EmbeddingBags`. Without offsets, `ids` has a row for each bag."""
    return Lookup(ids, weight, mode=mode, offsets=offsets, sample_weights=scale, heights=heights)


# Each reader has the signature of its function.


def _raw_embedding(
    weight: Value,
    indices: Value,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Lookup[Value]:
    padding = padding_idx if padding_idx >= 0 else None
    return Lookup(indices, weight, padding, None, 2.0, scale_grad_by_freq, sparse)


def _embedding_bag(
    input: Value,
    weight: Value,
    offsets: Value | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Value | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Lookup[Value] | None:
    if mode not in ("sum", "mean", "max"):
        return None
    return Lookup(
        input,
        weight,
        padding_idx,
        max_norm,
        norm_type,
        scale_grad_by_freq,
        sparse,
        mode,
        offsets,
        per_sample_weights,
        include_last_offset,
    )


def _index_select(input: Value, dim: int, index: Value) -> Lookup[Value] | None:
    first_dims = (0, -input.dim()) if isinstance(input, Tensor) else (0,)
    return Lookup(index, input, mode=SELECT) if dim in first_dims else None


def _getitem(weight: Value, index: Value) -> Lookup[Value] | None:
    if not isinstance(index, tuple):
        return Lookup(index, weight, mode=INDEX)
    columns = index[1:]
    if not index or not all(map(_is_basic, columns)):
        return None
    dimensions = sum(part not in (..., None) for part in columns)
    if isinstance(weight, Tensor) and dimensions >= weight.dim():
        return None  # torch will say that there are too many
    if all(map(_takes_all, columns)):
        columns = ()
    return Lookup(index[0], weight, mode=INDEX, columns=columns)


def _is_basic(part: object) -> bool:
    if isinstance(part, slice):
        return all(x is None or _is_number(x) for x in (part.start, part.stop, part.step))
    return part is None or part is ... or _is_number(part)


def _is_number(part: object) -> bool:
    """A `bool` is none, since torch takes it for a mask."""
    return type(part) is int or isinstance(part, np.integer)


def _takes_all(part: object) -> bool:
    if isinstance(part, slice):
        return part.start is None and part.stop is None and part.step is None
    return part is ...


READERS: dict[object, Callable[..., Lookup[Any] | None]] = {
    functional.embedding: Lookup,
    functional.embedding_bag: _embedding_bag,
    torch.embedding: _raw_embedding,
    torch.ops.aten.embedding.default: _raw_embedding,  # as an exported program calls it
    torch.index_select: _index_select,
    Tensor.index_select: _index_select,
    Tensor.__getitem__: _getitem,
    # A graph holds a method by its name, and indexing as an operator.
    "index_select": _index_select,
    operator.getitem: _getitem,
}
