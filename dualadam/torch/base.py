"""The optimizer protocol: steps, param groups and checkpoints."""

from collections.abc import Callable
from typing import Any, ClassVar, overload

import torch
from torch.optim.optimizer import ParamsT

from dualadam import spec
from dualadam.spec.rounding import host_noise_key
from dualadam.torch import catch_up, groups, loading, routes
from dualadam.torch.guard import guard_gradient
from dualadam.torch.hooks import observed_on_demand
from dualadam.torch.state import plan_for


class LazyOptimizer(torch.optim.Optimizer):
    """Runs one rule of the spec on sparse and dense gradients."""

    rule_type: ClassVar[type[spec.Rule]]

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        groups.check_group(self.rule_type, defaults, type(self).__name__)
        self._routes: dict[int, routes.Route] = {}
        self._trackers: dict[int, catch_up.Tracker] = {}
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        self.flush()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._routes = {}
        vars(self).setdefault("_trackers", {})  # loading keeps them; a copy must attach anew
        for group in self.param_groups:
            for param in group["params"]:
                guard_gradient(param)  # a copied or unpickled tensor has lost its hooks

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters with options of their own. An invalid group is not added."""
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        try:
            rule = groups.check_group(self.rule_type, group, type(self).__name__)
            if len(set(group["params"])) != len(group["params"]):
                raise ValueError("A parameter is listed twice in one group. List it once.")
            for param in group["params"]:
                plan_for(rule, param, groups.label(self, param))
        except Exception:
            self.param_groups.pop()
            raise
        for param in group["params"]:
            guard_gradient(param)

    def kernel_used(self, param: torch.Tensor) -> str | None:
        """The kernel that last updated `param`: "triton", "numba", "eager", or None if none has."""
        route = self._routes.get(id(param))
        return route.executor.name if route else None

    def attach(self, model: torch.nn.Module) -> None:
        """With `catch_up=True`: keep rows current whenever `model` looks them up or is saved."""
        catch_up.attach(self, model, self._trackers)

    def flush(self) -> None:
        """With `catch_up=True`: bring every row up to date, before a table is read directly."""
        for tracker in self._trackers.values():
            tracker.flush()

    def state_dict(self) -> dict[str, Any]:
        """The state and the param groups, under the keys that `torch.optim` uses."""
        self.flush()
        return super().state_dict()

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    @observed_on_demand
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update the rows that the gradients list. If this raises, nothing has changed.

        Args:
            closure: Evaluates the model again and returns the loss, which `step` returns.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if torch.compiler.is_compiling():
            torch.compiler.disable(self._step)()  # the kernels are fused already
        else:
            self._step()
        return loss

    def _step(self) -> None:
        work = []
        position = -1
        for group in self.param_groups:
            rule = groups.read_rule(self.rule_type, group)
            lr, kernel = spec.check_learning_rate(group["lr"]), group["kernel"]
            catches_up = group.get("catch_up")
            shared: dict[tuple[spec.Plan, int], spec.Coefficients] = {}
            for param in group["params"]:
                position += 1
                if (grad := param.grad) is None:
                    continue
                if catches_up:
                    catch_up.check_step(self, param, self._trackers.get(id(param)))
                route, state, buffers, ids, values = routes.prepare(self, param, grad, rule, kernel)
                plan, step = route.plan, int(state["step"]) + 1
                if (coefficients := shared.get((plan, step))) is None:
                    coefficients = shared[plan, step] = rule.coefficients(plan, lr, step)
                key = host_noise_key(rule.seed, position, step) if plan.rounds else 0
                work.append((route, state, step, buffers, ids, values, coefficients, key))

        # Everything has been checked, so the step is taken whole.
        params = []
        for route, state, step, buffers, ids, values, coefficients, key in work:
            params.append(param := buffers[0])
            if step == 1:
                self.state[param] = state
            if self._trackers and (tracker := self._trackers.get(id(param))):
                tracker.before_step(route.rule, route.plan, route.executor, ids, step, coefficients)
            route.executor.apply(buffers, ids, values, coefficients, key)
            state["step"] = step
        # The kernels write through pointers, which autograd's in-place check cannot see.
        torch.autograd.graph.increment_version(params)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of what this class, or its counterpart in `torch.optim`, saved.

        Saved hyperparameters replace the current ones, as in torch. `kernel`, `state_dtype`,
        `rowwise`, `bias_correction` and `catch_up` stay, and the state is converted to suit them.
        If that cannot be done, this raises and nothing has changed.
        """
        # torch would cast all state to the parameter's dtype, so the state goes around it, in
        # two hooks that run after the user's pre-hooks and before their post-hooks.
        converted: dict[torch.Tensor, dict[str, Any]] = {}

        def take(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            param_groups, state = loading.convert(self, saved)
            self.flush()
            converted.update(state)
            return {"state": {}, "param_groups": param_groups}

        def put(_: torch.optim.Optimizer) -> None:
            self.state.update(converted)

        with (
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(put, prepend=True),
        ):
            super().load_state_dict(state_dict)
