"""Prints the public signatures of the dualadam that Python finds, which may be a release."""

import inspect
import json
import typing

import torch

import dualadam.tf.legacy
import dualadam.torch
from dualadam import parity

METHODS = {
    "torch.LazyAdam": "attach flush kernel_used detach report resize",
    "torch.EmbeddingBags": "forward from_layers to_layers",
    "tf.LazyAdam": "attach flush detach report",
    "tf.legacy.LazyAdam": "report",
    "parity.Trace": "generate record save load",
    "parity.Report": "plot",
}


def arguments(function):
    """Each argument's position, or None if it has none, and its default."""
    found = {}
    for position, (name, x) in enumerate(inspect.signature(function).parameters.items()):
        if typing.get_origin(x.annotation) is typing.Unpack:
            defaults = {"capturable": False, **function([torch.ones(1)]).defaults}
            options = typing.get_args(x.annotation)[0].__annotations__
            found |= {option: [None, repr(defaults[option])] for option in options}
        else:
            found[name] = [None if x.kind >= x.KEYWORD_ONLY else position, repr(x.default)]
    return found


def signatures():
    for module in (dualadam.torch, dualadam.tf, dualadam.tf.legacy, parity):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__.partition('.')[2]}.{name}"
            if callable(value):
                yield path, arguments(value)
            for method in METHODS.get(path, "").split():
                if hasattr(value, method):
                    yield f"{path}.{method}", arguments(getattr(value, method))


if __name__ == "__main__":
    print(json.dumps({"file": dualadam.__file__, "signatures": dict(signatures())}))
