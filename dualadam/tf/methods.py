"""The methods that our optimizers, and lazified ones, have in either Keras."""

from collections.abc import Sequence

from dualadam.tf._private import internals, models
from dualadam.tf.core.engine import ENGINE, Engine


class LazyMethods:
    """What an optimizer gains besides its step."""

    def _catches_up(self) -> bool:
        """Whether rows may fall behind. Afterwards the optimizer has an engine."""
        raise NotImplementedError

    def _is_built(self) -> bool:
        raise NotImplementedError

    def _build_for(self, variables: Sequence[internals.Variable]) -> None:
        raise NotImplementedError

    def _prepare_for(self, model: internals.Layer) -> None:
        """Listen to those of its tables that the optimizer is built for."""
        raise NotImplementedError

    def _engine(self) -> Engine:
        self._catches_up()
        engine: Engine = vars(self)[ENGINE]
        return engine

    def attach(self, model: internals.Layer) -> None:
        """Under catch-up: build the optimizer for a model, unless it is built, and listen to it.

        An optimizer does this by itself at its first step. That is too late only if a `tf.function`
        that the step calls has been traced by then.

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
        variables = models.weights_of(model)
        if variables and not self._is_built():
            self._build_for(model.trainable_variables)
        self._prepare_for(model)
        own = {id(internals.unwrap(table.variable)) for table in self._engine().tables}
        if not any(id(internals.unwrap(x)) in own for x in variables):
            raise ValueError(
                "This optimizer trains none of the model's variables. Build the model."
            )

    def detach(self) -> None:
        """Flush, and leave the model as if it had never met this optimizer. The state stays.

        A step that is eager or already traced takes the model's tables up again, and so does `fit`.
        Before you trace a new step of your own, call `attach`.

        >>> from dualadam.tf import LazyAdam
        >>> LazyAdam(catch_up=True).detach()
        """
        self._engine().detach()

    def flush(self) -> None:
        """Under catch-up: bring every row up to date. Any read does that by itself, if need be.

        >>> from dualadam.tf import LazyAdam
        >>> LazyAdam(catch_up=True).flush()
        """
        self._engine().flush()

    def report(self) -> str:
        """A table of the variables: the kind of their latest step, and why if it was not lazy.

        >>> import tensorflow as tf
        >>> from dualadam.tf import LazyAdam
        >>> optimizer, table = LazyAdam(), tf.Variable(tf.zeros((1000, 8)), name="words")
        >>> _ = optimizer.apply_gradients([(tf.IndexedSlices(tf.ones((1, 8)), [3]), table)])
        >>> optimizer.report()
        variable  shape      step  cause
        words     (1000, 8)  lazy
        """
        return self._engine().report()
