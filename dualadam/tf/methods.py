"""The methods that our optimizers, and lazified ones, have in either Keras."""

from collections.abc import Sequence

from dualadam.tf._private import internals, models
from dualadam.tf.core.step import ENGINE, Engine
from dualadam.tf.core.tables import report
from dualadam.tf.tables.catch_up import CatchUp


class LazyMethods:
    """What an optimizer gains besides its step."""

    def _catches_up(self) -> bool:
        """Whether rows may fall behind. Afterwards the optimizer has an engine."""
        raise NotImplementedError

    def _find_tables(self, variables: Sequence[internals.Variable], build: bool = False) -> None:
        """Give the engine those that the optimizer has state for. `build` makes it, if need be."""
        raise NotImplementedError

    def _engine(self) -> Engine[CatchUp]:
        self._catches_up()
        engine: Engine[CatchUp] = vars(self)[ENGINE]
        return engine

    def attach(self, model: internals.Layer) -> None:
        """Under catch-up: get ready for a training loop of your own. `fit` does this by itself.

        Call it before any `tf.function` uses the model. It builds the optimizer for the model's
        trainable variables, unless it is built.

        >>> import keras
        >>> from dualadam.tf import LazyAdam
        >>> model = keras.Sequential([keras.Input(()), keras.layers.Embedding(1000, 8)])
        >>> optimizer = LazyAdam(catch_up=True)
        >>> optimizer.attach(model)

        Args:
            model: A built model or layer.
        """
        if not self._catches_up():
            raise ValueError("attach() has no effect unless the optimizer has catch_up=True.")
        engine = self._engine()
        variables = models.weights_of(model)
        if variables:
            self._find_tables(variables if engine.tables else model.trainable_variables, True)
        own = {id(internals.unwrap(table.variable)) for table in engine.tables}
        if not any(id(internals.unwrap(x)) in own for x in variables):
            raise ValueError(
                "This optimizer trains none of the model's variables. Build the model."
            )
        models.remember(model)
        for user in models.using(variables):
            models.forget_training(user)
        if engine.catch_up:
            engine.catch_up.attach()

    def detach(self) -> None:
        """Flush, and leave the model as if it had never met this optimizer. The state stays.

        >>> from dualadam.tf import LazyAdam
        >>> LazyAdam(catch_up=True).detach()
        """
        engine = self._engine()
        if engine.catch_up:
            engine.catch_up.detach()
        for table in engine.tables:
            internals.set_looked_up(table.variable, False)

    def flush(self) -> None:
        """Under catch-up: bring every row up to date. Any read does that by itself, if need be.

        >>> from dualadam.tf import LazyAdam
        >>> LazyAdam(catch_up=True).flush()
        """
        self._engine().flush()

    def report(self) -> str:
        """A table of the variables: whether their step is lazy or dense, and the cause.

        A graph's steps are all alike, so it describes the step that was last run or traced.

        >>> import tensorflow as tf
        >>> from dualadam.tf import LazyAdam
        >>> optimizer, table = LazyAdam(), tf.Variable(tf.zeros((1000, 8)), name="words")
        >>> _ = optimizer.apply_gradients([(tf.IndexedSlices(tf.ones((1, 8)), [3]), table)])
        >>> optimizer.report()
        variable  shape      step  cause
        words     (1000, 8)  lazy
        """
        engine = self._engine()
        engine.raise_if_ids_were_bad()
        if engine.catch_up:
            engine.catch_up.note_retired_steps()
        return report(engine.tables)
