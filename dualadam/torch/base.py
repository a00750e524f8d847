"""The protocol of our own optimizer classes: steps, param groups and checkpoints."""

import os
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT

from dualadam import spec
from dualadam.kernels.contract import cuda
from dualadam.signatures import list_options, shared_options
from dualadam.torch import old_state_dicts
from dualadam.torch._private import dispatch, dtensors, internals
from dualadam.torch.core import groups
from dualadam.torch.core.binding import ParamState
from dualadam.torch.core.cohort import States
from dualadam.torch.core.labels import labels
from dualadam.torch.engine import stock
from dualadam.torch.engine.engine import Engine
from dualadam.torch.engine.methods import LazyMethods
from dualadam.torch.features import capture
from dualadam.torch.state import files
from dualadam.torch.state.loading import convert_state, initial_state
from dualadam.torch.state.slots import plan_for, step_tensor

# These say how this optimizer runs and keeps its state, so a state dict does not change them.
_NOT_LOADED = {*groups.FRONT_END, *spec.STORAGE_OPTIONS, "capturable", "differentiable"}
_OTHER_RULE = "The state dict has it, so load that into an optimizer of the rule that saved it"


class LazyOptimizer(torch.optim.Optimizer, LazyMethods):
    """Runs one rule of the spec on sparse and dense gradients."""

    rule_type: Any
    _own_defaults: ClassVar[Mapping[str, object]] = {}  # those that differ from the rule's

    def __init_subclass__(cls) -> None:
        """The constructors take the options that they share as `**options: Unpack[...]`."""
        super().__init_subclass__()
        if types := shared_options(cls):
            list_options(cls.__init__, types, cls._default_options())

    @classmethod
    def _default_options(cls) -> dict[str, object]:
        return {**groups.defaults(cls.rule_type), "capturable": False, **cls._own_defaults}

    def __init__(self, params: ParamsT, shared: Mapping[str, object], **own: object) -> None:
        defaults = groups.defaults(self.rule_type)
        for unknown in shared.keys() - {*defaults, "capturable"}:
            raise TypeError(f"{type(self).__name__} got an unexpected keyword argument {unknown!r}")
        options = {**defaults, **self._own_defaults, **shared, **own}
        if options.get("capturable") is False:
            del options["capturable"]
        stock.check_group(self.rule_type, options, type(self).__name__)
        self._dualadam = Engine(self.rule_type)
        self._is_built = False
        super().__init__(params, options)
        self._groups_changed()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_dualadam" not in vars(self):
            self._dualadam = Engine(self.rule_type)
        for options in (self.defaults, *self.param_groups):
            # What was saved may be older than some of the options.
            options.update({**groups.defaults(self.rule_type), **options})
        self._groups_changed()

    def _groups_changed(self) -> None:
        self._is_built = True
        for number, group in enumerate(self.param_groups):
            if group.get("capturable") and not isinstance(group, capture.CapturableGroup):
                self.param_groups[number] = capture.CapturableGroup(group)
        self._dualadam.update(self.param_groups)

    def add_param_group(self, param_group: groups.Group) -> None:
        """Add parameters with options of their own. An invalid group is not added."""
        super().add_param_group(param_group)
        try:
            self._check_group(len(self.param_groups) - 1)
        except Exception:
            self.param_groups.pop()
            raise
        if self._is_built:
            self._groups_changed()

    def _check_group(self, number: int) -> None:
        group = self.param_groups[number]
        rule = stock.check_group(self.rule_type, group, type(self).__name__).declared
        if len(set(group["params"])) != len(group["params"]):
            raise ValueError("A parameter is listed twice in one group. List it once.")
        for param, label in labels(self.param_groups, only=number):
            if not is_lazy(param):
                plan_for(rule, param, f"parameter {label}")
        if group["state_dir"] is not None:
            group["state_dir"] = os.fspath(group["state_dir"])  # `torch.load` refuses a Path.
            self._dualadam.folders.add(files.folder_at(group["state_dir"]))

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, as in any torch optimizer."""
        if not set_to_none or internals.is_observed():
            super().zero_grad(set_to_none)
        else:
            # torch's own method would spend time on a label for profilers.
            with dispatch.no_torch_function():
                for group in self.param_groups:
                    for param in group["params"]:
                        internals.set_grad(param, None)
        # A parameter that was put in by hand must be guarded before its first backward pass.
        internals.call_uncompiled(self._dualadam.update, self.param_groups)

    @internals.observed_on_demand
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the rows that the gradients touch. The step is taken whole or not at all.

        If it fails, nothing has changed. A signal's handler runs before the writes or after them.

        A first step in which every rate is zero, and every gradient is dense and zero, makes the
        state and is not counted. `torch.distributed.checkpoint` takes one.

        Args:
            closure: Evaluates the model again and returns the loss, which `step` returns.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        internals.call_uncompiled(self._step)  # The kernels are fused already.
        return loss

    def _step(self) -> None:
        engine = self._dualadam
        work = engine.work_of(self.param_groups, self.state)
        if not self.state and self._is_empty_step():
            self.state.update(self._missing_state())
        else:
            engine.step(work, self.state)
            if engine.count_step():
                engine.review(self.param_groups)

    def _trained(self) -> dict[torch.Tensor, groups.Group]:
        """The parameters that may get a gradient, each with its group."""
        pairs = ((x, group) for group in self.param_groups for x in group["params"])
        return {x: group for x, group in pairs if not is_lazy(x) and x.requires_grad}

    def _is_empty_step(self) -> bool:
        """Whether every rate is zero, and every gradient is dense and zero."""
        grads = [dtensors.local(param.grad) for param in self._trained()]
        dense = all(type(x) is torch.Tensor and x.layout is torch.strided for x in grads)
        if not (grads and dense) or cuda.is_capturing():
            return False
        rates = (spec.check_learning_rate(group["lr"]) for group in self.param_groups)
        return not any(rates) and not any(grad.any() for grad in grads)

    def _missing_state(self) -> States:
        """Initial state for each trained parameter that has none."""
        missing = {}
        for param, group in self._trained().items():
            if not self.state.get(param):
                settings = groups.read(self.rule_type, group)
                settings = groups.for_new_state(settings, group["params"], self.state)
                state = initial_state(settings.rule, param, files.folder_at(settings.state_dir))
                missing[param] = _with_count(state, settings, param)
        return missing

    def state_dict(self) -> dict[str, Any]:
        """The state and the param groups, under the keys that `torch.optim` uses.

        From the first backward pass on, it has an entry for every parameter that is trained, so
        that a checkpoint can be loaded into it in place.
        """

        def complete(_: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
            if self.state or any(param.grad is not None for param in self._trained()):
                missing = self._missing_state()
                for group, packed in zip(self.param_groups, saved["param_groups"], strict=True):
                    pairs = zip(packed["params"], group["params"], strict=True)
                    saved["state"].update((key, missing[x]) for key, x in pairs if x in missing)

        self._dualadam.hand_out(self.state)
        with self.register_state_dict_post_hook(complete, prepend=True):
            saved = super().state_dict()
        if self._dualadam.folders:
            saved["state"] = internals.tree_map(files.evicted_after_use, saved["state"])
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of what this class, or its counterpart in `torch.optim`, saved.

        Saved hyperparameters replace the current ones, as in torch. `kernel`, `fused`, `foreach`,
        `auto_sparse`, `capturable`, `state_dir`, `state_dtype`, `rowwise`, `bias_correction` and
        `catch_up` stay, and the state is converted to suit them. If it cannot be, this raises and
        changes nothing.
        """
        # torch would cast all state to the parameter's dtype, so the state goes around it, in
        # two hooks that run after the user's pre-hooks and before their post-hooks.
        converted: States = {}

        def take(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            param_groups = self._convert(saved, converted)
            if any(getattr(group, "captured", None) for group in self.param_groups):
                capture.warn_of_stale_graph("A state dict was loaded", stacklevel=1)
            self._dualadam.forget_state()
            return {"state": {}, "param_groups": param_groups}

        def put(_: torch.optim.Optimizer) -> None:
            self.state.update(converted)

        with (
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(put, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _convert(self, saved: dict[str, Any], state: States) -> list[groups.Group]:
        """The groups to take from `saved`. The state to take goes into `state`."""
        saved_groups = saved["param_groups"]
        saved_sizes = [len(group["params"]) for group in saved_groups]
        sizes = [len(group["params"]) for group in self.param_groups]
        if saved_sizes != sizes:
            raise ValueError(
                f"The saved param groups hold {saved_sizes} parameters, and this optimizer's hold "
                f"{sizes}. Build it from the same parameters, in the same groups."
            )
        merged_groups = []
        for number, (theirs, group) in enumerate(zip(saved_groups, self.param_groups, strict=True)):
            merged = {x: group[x] for x in (*self.defaults, "capturable") if x in group}
            kept = _NOT_LOADED & {*group, "capturable", "differentiable"}
            merged |= {key: x for key, x in theirs.items() if key not in kept}
            if "eps_mode" in merged and "eps_mode" not in theirs:
                # Among torch's optimizers, only SparseAdam has no decay, and TensorFlow's epsilon.
                merged["eps_mode"] = "torch" if "weight_decay" in theirs else "tensorflow"
            users_own = old_state_dicts.users_own_keys(self.rule_type, theirs)
            checked = merged | dict.fromkeys(users_own)
            settings = stock.check_group(self.rule_type, checked, type(self).__name__, _OTHER_RULE)
            folder = files.folder_at(settings.state_dir)
            pairs = zip(theirs["params"], labels(self.param_groups, only=number), strict=True)
            for key, (param, label) in pairs:
                entry = saved["state"].get(key, {})
                if any(x is not None for x in entry.values()):  # SGD may hold a buffer of None.
                    new = convert_state(
                        settings.declared, param, entry, f"parameter {label}", folder
                    )
                    state[param] = _with_count(new, settings, param)
            merged_groups.append(merged)
        return merged_groups


def _with_count(state: ParamState, settings: groups.Settings, param: torch.Tensor) -> ParamState:
    """`state`, with its `step` in the form that a step would give it."""
    capturable = settings.kernel.capturable
    if capturable or settings.auto_sparse:
        state["step"] = step_tensor(state["step"], param.device if capturable else "cpu")
    return state
