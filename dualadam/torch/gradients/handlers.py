"""The registry of the operators that a row gradient answers at the batch's cost."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from dualadam.torch._private.dispatch import Operator

Handler = TypeVar("Handler", bound=Callable[..., object])
_HANDLERS: dict[object, list[Callable[..., object]]] = collections.defaultdict(list)


def implements(*operators: object) -> Callable[[Handler], Handler]:
    """Register `handler(func, *args, **kwargs)` for these operators, or for all with these tags.

    It returns NotImplemented for a case that it cannot do at the batch's cost.
    """

    def register(handler: Handler) -> Handler:
        for operator in operators:
            _HANDLERS[operator].append(handler)
        return handler

    return register


def answer(func: Operator, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """The result of the first handler that takes the call, or else NotImplemented."""
    if "out" in kwargs:
        return NotImplemented
    for key in (func.overloadpacket, *func.tags):
        for handler in _HANDLERS.get(key, ()):
            result = handler(func, *args, **kwargs)
            if result is not NotImplemented:
                return result
    return NotImplemented
