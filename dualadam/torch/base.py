"""The optimizer protocol: steps, param groups and checkpoints."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, overload

import torch
from torch.optim.optimizer import ParamsT

from dualadam import spec
from dualadam.spec.rounding import host_noise_key
from dualadam.torch import catch_up, dispatch, groups
from dualadam.torch.guard import guard_gradient
from dualadam.torch.hooks import observed_on_demand
from dualadam.torch.sparse import flat_ids
from dualadam.torch.state import check_state, convert_state, new_state, plan_for

# These describe the receiving optimizer's machine and memory, so loading leaves them alone.
_NOT_LOADED = ("kernel", "state_dtype", "rowwise", "bias_correction", "catch_up")
_TORCH_ONLY = ("foreach", "fused", "capturable", "differentiable")


class _Route(NamedTuple):
    """What was checked and chosen for a parameter. It holds while `signature` is unchanged."""

    signature: list[Any]
    rule: spec.Rule
    plan: spec.Plan
    slot_names: tuple[str, ...]
    executor: dispatch.Executor
    height: int


class LazyOptimizer(torch.optim.Optimizer):
    """Runs one rule of the spec on sparse and dense gradients."""

    rule_type: ClassVar[type[spec.Rule]]

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        groups.check_group(self.rule_type, defaults, type(self).__name__)
        self._routes: dict[int, _Route] = {}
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
                plan_for(rule, param, self._label(param))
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
                    label = functools.partial(self._label, param)
                    catch_up.check_step(self._trackers.get(id(param)), grad, label)
                route, state, buffers, ids, values = self._prepare(param, grad, rule, kernel)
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

    def _prepare(
        self, param: torch.Tensor, grad: torch.Tensor, rule: spec.Rule, kernel: str
    ) -> tuple[_Route, dict[str, Any], list[torch.Tensor], torch.Tensor | None, torch.Tensor]:
        """Check one gradient and gather what its executor takes, changing nothing."""
        state = self.state.get(param)
        if not state:
            state = new_state(rule, plan_for(rule, param, self._label(param)), param)
        layout = grad.layout
        sparse_dim = grad.sparse_dim() if layout is torch.sparse_coo else 0
        about = [kernel, layout, sparse_dim, grad.dtype, grad.shape, grad.device]

        route = self._routes.get(id(param))
        if route is not None and route.rule is not rule:
            same_plan = plan_for(rule, param, "parameter") is route.plan
            route = route._replace(rule=rule) if same_plan else None
        try:
            buffers = [param, *[state[name] for name in route.slot_names]] if route else []
        except KeyError:
            route = None
        if route is None or route.signature != _signature(about, buffers):
            route = self._routes[id(param)] = self._route(param, grad, rule, state, about)
            buffers = [param, *[state[name] for name in route.slot_names]]

        if layout is torch.strided:
            return route, state, buffers, None, grad
        ids = flat_ids(grad)
        if route.executor.id_range and ids.numel():
            low, high = route.executor.id_range(ids)
            if low < 0 or high >= route.height:
                indices = grad._indices()[:, (ids.argmin() if low < 0 else ids.argmax())].tolist()
                raise IndexError(
                    f"The gradient of the {self._label(param)} lists id "
                    f"{', '.join(map(str, indices))}, which is out of range. Check the ids "
                    "against the table's size. Nothing was updated."
                )
        return route, state, buffers, ids, grad._values()

    def _route(
        self,
        param: torch.Tensor,
        grad: torch.Tensor,
        rule: spec.Rule,
        state: dict[str, Any],
        about: list[Any],
    ) -> _Route:
        kernel, layout, sparse_dim, *_ = about
        label = self._label(param)
        spec.checks.choice("kernel", kernel, dispatch.KERNELS)
        plan = plan_for(rule, param, label)
        check_state(plan, param, state, label)
        if layout not in (torch.strided, torch.sparse_coo):
            raise TypeError(
                f"The gradient of the {label} has layout {layout}. Convert it with "
                "`.to_sparse_coo()` or `.to_dense()`."
            )
        if (grad.shape, grad.device) != (param.shape, param.device):
            raise ValueError(
                f"The {label} is on {param.device}, but its gradient has shape "
                f"{tuple(grad.shape)} on {grad.device}. Call `zero_grad()` after resizing or "
                "moving a parameter."
            )
        if layout is torch.sparse_coo and sparse_dim != 1 and not plan.elementwise:
            raise ValueError(
                f"The gradient of the {label} lists single elements, but its state is per row. "
                'Put it in a group with rowwise=False and bias_correction="global".'
            )
        names = tuple(slot.name for slot in plan.slots)
        buffers = [param, *(state[name] for name in names)]
        scalars = sum(map(len, rule.coefficients(plan, 0.0, 1)))
        split = sparse_dim if layout is torch.sparse_coo else None
        executor = dispatch.choose(kernel, plan, buffers, split, grad.dtype, scalars)
        height = math.prod(param.shape[:sparse_dim])
        return _Route(_signature(about, buffers), rule, plan, names, executor, height)

    def _label(self, param: torch.Tensor) -> str:
        """How messages refer to `param`."""
        for number, group in enumerate(self.param_groups):
            for index, candidate in enumerate(group["params"]):
                if candidate is param:
                    names = group.get("param_names")
                    where = repr(names[index]) if names else f"{index} of group {number}"
                    lazy = torch.nn.parameter.is_lazy(param)
                    return f"parameter {where}" + ("" if lazy else f" (shape {tuple(param.shape)})")
        return "parameter"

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
            self.flush()
            return {"state": {}, "param_groups": self._convert(saved, converted)}

        def put(_: torch.optim.Optimizer) -> None:
            self.state.update(converted)

        with (
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(put, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _convert(
        self, saved: dict[str, Any], converted: dict[torch.Tensor, dict[str, Any]]
    ) -> list[dict[str, Any]]:
        """Fill `converted` with the saved state, and return the groups to load."""
        sizes = [[len(g["params"]) for g in x] for x in (saved["param_groups"], self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"The saved param groups hold {sizes[0]} parameters, and this optimizer's hold "
                f"{sizes[1]}. Build it from the same parameters, in the same groups."
            )
        merged_groups = []
        for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=True):
            merged = {name: group[name] for name in self.defaults if name in group}
            merged |= {
                name: value
                for name, value in saved_group.items()
                if name not in _TORCH_ONLY and not (name in _NOT_LOADED and name in group)
            }
            rule = groups.check_group(self.rule_type, merged, type(self).__name__)
            for param, index in zip(group["params"], saved_group["params"], strict=True):
                if entry := saved["state"].get(index):
                    label = self._label(param)
                    converted[param] = convert_state(
                        plan_for(rule, param, label), param, entry, label
                    )
            merged_groups.append(merged)
        return merged_groups


def _signature(about: list[Any], buffers: list[torch.Tensor]) -> list[Any]:
    return about + [(x.shape, x.stride(), x.dtype, x.device) for x in buffers]
