"""Acting as soon as the program has imported a module, without importing it ourselves."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(module: str, action: Callable[[], None]) -> None:
    """Call `action` once `module` has been imported, which may be now."""
    if sys.modules.get(module):
        action()
        return
    watchers = (x for x in sys.meta_path if isinstance(x, _Watcher) and x.module == module)
    watcher = next(watchers, None)
    if not watcher:
        watcher = _Watcher(module)
        sys.meta_path.insert(0, watcher)
    if action not in watcher.actions:
        watcher.actions.append(action)


def stop_watching() -> None:
    """Drop the actions whose module has not been imported yet."""
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _Watcher)]


class _Watcher:
    """An import finder that leaves the work to the others, and acts once one module has loaded."""

    def __init__(self, module: str) -> None:
        self.module = module
        self.actions: list[Callable[[], None]] = []
        self._is_searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self.module or self._is_searching:
            return None
        # Python's own search knows every kind of finder. It asks this one again, which declines.
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            vars(spec.loader)["exec_module"] = functools.partial(self._execute, spec.loader)
        return spec

    def _execute(self, loader: Any, module: ModuleType) -> None:
        if module.__name__ != self.module:  # one loader serves all the modules of an archive
            return type(loader).exec_module(loader, module)  # type: ignore[no-any-return]
        del loader.exec_module
        loader.exec_module(module)
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            for action in self.actions:
                action()
