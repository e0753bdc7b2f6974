"""A property that is computed once, even if several requests want it at the same moment."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class once(Generic[T]):
    """`functools.cached_property` has one lock for all objects in Python 3.11, and none in later versions."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self._name = compute.__name__
        self.__doc__ = compute.__doc__

    def __get__(self, owner: Any, _class: type) -> T:
        attributes = vars(owner)
        with attributes.setdefault(f"{self._name} lock", threading.Lock()):
            if self._name not in attributes:
                attributes[self._name] = self._compute(owner)
        return attributes[self._name]
