"""Applying the patches that lazy steps need, and making tables plain before they are undone."""

from collections.abc import Callable, Sequence

from dualadam import lazified_keras, patching
from dualadam.patches import for_keras
from dualadam.tf import fitting
from dualadam.tf._private import datasets, internals, listening, replicas
from dualadam.tf._private.stock import StockOptimizer
from dualadam.tf.core import calls, penalties, table
from dualadam.tf.core.engine import ENGINE
from dualadam.tf.takeover import Takeover


def takeover_of(optimizer: object) -> Takeover | None:
    takeover = lazified_keras.takeover_of(optimizer)
    return takeover if isinstance(takeover, Takeover) else None


class Backend:
    """What lazy steps need of one version of Keras, under `lazify` and in our own optimizers."""

    def __init__(
        self, package: str, stocks: Sequence[type[StockOptimizer]], hook_keras: Callable[[], None]
    ) -> None:
        """`hook_keras` applies the patches that the other version of Keras does not share."""
        self._package = package
        self._stocks = stocks
        self._hook_keras = hook_keras
        self._hooked_at: int | None = None  # the count of uninstalls then

    def hook(self) -> None:
        """Apply the patches, unless they are in place. If one does not fit, none is applied."""
        if self._hooked_at == lazified_keras.uninstalls:
            return
        for patch in for_keras.needed_by(self._package):
            patch.probe()
        patching.before_undoing(_release)
        self._hook_keras()
        for patch in for_keras.of(self._package, for_keras.VARIABLE_KEY):
            patch.apply(listening.as_plain.around)
        lazified_keras.add_methods_to_wrappers(self._package)
        calls.hook()
        datasets.hook()
        replicas.hook()
        penalties.hook(self._package)
        fitting.hook(self._package)
        self._hooked_at = lazified_keras.uninstalls

    def take_over(self, optimizer: object) -> Takeover:
        takeover: Takeover | None = vars(optimizer).get(ENGINE)
        if not takeover:
            (stock,) = (stock for stock in self._stocks if isinstance(optimizer, stock.base))
            takeover = Takeover(stock(optimizer))
            vars(optimizer)[ENGINE] = takeover
        return takeover


def _release() -> None:
    """Make every variable plain, so that none needs a patch. Traced steps become dense ones."""
    table.release_all()
    for variable in internals.all_looked_up():
        internals.set_reads_by_row(variable, False)
    fitting.release()
