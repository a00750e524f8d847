"""Listing every option in an optimizer's signature, which configuration tools read."""

import inspect
from collections.abc import Callable, Mapping


def list_options(
    initialise: Callable[..., None], types: Mapping[str, object], defaults: Mapping[str, object]
) -> None:
    """Make `inspect.signature` show these options in the place of the constructor's `**options`."""
    signature = inspect.signature(initialise)
    named = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    kind = inspect.Parameter.KEYWORD_ONLY
    options = [
        inspect.Parameter(name, kind, default=defaults[name], annotation=annotation)
        for name, annotation in types.items()
        if name not in signature.parameters
    ]
    vars(initialise)["__signature__"] = signature.replace(parameters=[*named, *options])
