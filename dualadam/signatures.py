"""Listing every option in an optimizer's signature, which configuration tools read."""

import inspect
from collections.abc import Callable, Mapping
from typing import Unpack, get_args, get_origin


def shared_options(optimizer_type: type) -> dict[str, object]:
    """The type of each option that its own constructor takes as `**options: Unpack[...]`."""
    annotations = getattr(vars(optimizer_type).get("__init__"), "__annotations__", {})
    unpacked = [get_args(x)[0] for x in annotations.values() if get_origin(x) is Unpack]
    return dict(unpacked[0].__annotations__) if unpacked else {}


def list_options(
    initialise: Callable[..., None], types: Mapping[str, object], defaults: Mapping[str, object]
) -> None:
    """Make `inspect.signature` show the options that have a default, in the place of `**options`.

    That stays only if some have none.
    """
    signature = inspect.signature(initialise)
    *named, rest = signature.parameters.values()
    kind = inspect.Parameter.KEYWORD_ONLY
    options = [
        inspect.Parameter(name, kind, default=defaults[name], annotation=annotation)
        for name, annotation in types.items()
        if name in defaults and name not in signature.parameters
    ]
    if types.keys() - defaults.keys():
        options.append(rest.replace(annotation=object))
    vars(initialise)["__signature__"] = signature.replace(parameters=[*named, *options])
