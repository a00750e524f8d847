"""A weak collection that one thread can list while another changes it."""

import operator
import weakref
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Registry(Generic[Item]):
    def __init__(self) -> None:
        self._items: weakref.WeakValueDictionary[int, Item] = weakref.WeakValueDictionary()

    def add(self, item: Item) -> None:
        self._items[id(item)] = item

    def discard(self, item: Item) -> None:
        self._items.pop(id(item), None)

    def all(self) -> list[Item]:
        references = self._items.valuerefs()  # This is a copy.
        return list(filter(None, map(operator.call, references)))
