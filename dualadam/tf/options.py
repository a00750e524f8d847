"""The keyword arguments that our optimizers share, in both versions of Keras."""

from collections.abc import Mapping
from typing import ClassVar, TypedDict

from dualadam.signatures import list_options, shared_options


class KerasOptions(TypedDict, total=False):
    """Those of every Keras optimizer. They act once repeats and replicas have been summed."""

    clipnorm: float | None
    clipvalue: float | None
    global_clipnorm: float | None
    # In Keras 3 alone.
    use_ema: bool
    ema_momentum: float
    ema_overwrite_frequency: int | None
    loss_scale_factor: float | None
    gradient_accumulation_steps: int | None
    # In Keras 2 alone.
    decay: float


class Options(KerasOptions, total=False):
    weight_decay: float | None
    decoupled_weight_decay: bool
    catch_up: bool
    state_dtype: str | None
    seed: int


class RowwiseOptions(Options, total=False):
    rowwise: bool


class RMSpropOptions(RowwiseOptions, total=False):
    epsilon_mode: str


class AdamaxOptions(Options, total=False):
    epsilon_mode: str
    bias_correction: str


class AdamOptions(AdamaxOptions, total=False):
    rowwise: bool


_DEFAULTS = {
    "weight_decay": None,
    "decoupled_weight_decay": True,
    "epsilon_mode": "tensorflow",
    "bias_correction": "global",
    "rowwise": False,
    "catch_up": False,
    "state_dtype": None,
    "seed": 0,
}


class SharedOptions:
    """For a class whose constructor takes these as `**kwargs: Unpack[...]`."""

    _own_defaults: ClassVar[Mapping[str, object]] = {}  # those that differ from the usual ones
    _shared_defaults: ClassVar[Mapping[str, object]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if types := shared_options(cls):
            defaults = {**_DEFAULTS, **cls._own_defaults}
            cls._shared_defaults = {name: x for name, x in defaults.items() if name in types}
            list_options(cls.__init__, types, cls._shared_defaults)

    def _split_options(
        self, kwargs: Mapping[str, object]
    ) -> tuple[dict[str, object], dict[str, object]]:
        """Our options, each with its value or its default, and Keras's."""
        ours = {name: kwargs.get(name, x) for name, x in self._shared_defaults.items()}
        return ours, {name: x for name, x in kwargs.items() if name not in ours}
