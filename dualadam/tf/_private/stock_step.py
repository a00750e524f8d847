"""Stepping in within a stock step, in the way that both versions of Keras share.

A stock step clips the gradients, decays the variables and then updates them, each in a method of
its own. We wrap those methods and leave their caller alone, so any stage that Keras adds still
runs. A table that we may take skips the decay. If the stock update takes it after all, it is
decayed just before.
"""

from collections.abc import Callable, Sequence

from dualadam.tf._private.internals import Optimizer, Pair, Variable
from dualadam.tf._private.listening import Context
from dualadam.tf._private.stock import FindTakeover, TakingOver, wrapping

taking_over = Context()  # Within it, a stock step is under way whose tables we may take.
_decaying_late = Context()


def noting_variables(takeover_of: FindTakeover, stock_build: Callable[..., object]) -> object:
    """Wraps the method that first hears of an optimizer's variables."""

    @wrapping(stock_build)
    def build(
        optimizer: Optimizer, *args: Sequence[Variable], **kwargs: Sequence[Variable]
    ) -> object:
        takeover = takeover_of(optimizer)
        result = stock_build(optimizer, *args, **kwargs)
        if takeover:
            takeover.add_variables(*args, *kwargs.values())
        return result

    return build


def putting_off_decay(takeover_of: FindTakeover, stock_decay: Callable[..., None]) -> object:
    @wrapping(stock_decay)
    def decay_others(optimizer: Optimizer, variables: Sequence[Variable]) -> None:
        takeover = takeover_of(optimizer) if taking_over and not _decaying_late else None
        if takeover:
            variables = [x for x in variables if not takeover.may_take(x)]
        stock_decay(optimizer, variables)

    return decay_others


def decay_late(optimizer: Optimizer, takeover: TakingOver, left: Sequence[Pair]) -> None:
    """Make up for the decay that was put off, in those that are `left` to the stock update."""
    if variables := [x for _, x in left if takeover.may_take(x)]:
        decay(optimizer, variables)


def decay(optimizer: Optimizer, variables: Sequence[Variable]) -> None:
    """The stock decay, with nothing put off."""
    with _decaying_late:
        optimizer._apply_weight_decay(variables)
