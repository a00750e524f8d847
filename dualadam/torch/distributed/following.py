"""Exchanging the tables' gradients in exactly those backward passes that DDP averages.

DDP's *reducer* averages the next gradients once it has been *armed*. A forward pass usually does
that, but Lightning, accelerate and torch's pipelining also do it themselves. So we listen to the
reducer, and do not predict it. Like the reducer, we then stay armed until each table that is in
use has had its gradient, which may take several backward passes.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from dualadam.patches import for_torch
from dualadam.torch._private import dispatch, internals, process_groups
from dualadam.torch.distributed.exchange import average_gradients
from dualadam.torch.distributed.shard_gradient import ShardGradient, send_to_owners
from dualadam.torch.distributed.shard_lookups import ShardedForward

if TYPE_CHECKING:
    from dualadam.torch._private.types import Reducer

_listeners: weakref.WeakKeyDictionary[Reducer, Exchange] = weakref.WeakKeyDictionary()


def hook_reducers() -> None:
    for_torch.DDP_REDUCER.apply(_announcing)


def _announcing(stock: Callable[..., None]) -> Callable[..., None]:
    @internals.never_compiled
    def prepare_for_backward(reducer: Reducer, outputs: object) -> None:
        stock(reducer, outputs)
        if exchange := _listeners.get(reducer):
            exchange.arm(outputs if isinstance(outputs, list | tuple) else [outputs])

    return prepare_for_backward


class Exchange:
    """Follows one wrapper, whose buckets do not hold these tables."""

    def __init__(self, tables: list[Tensor], sharded: list[ShardedForward], group: Any) -> None:
        self.tables = tables  # those of which each rank has a copy
        self.sharded = sharded
        self.group = group
        self.has_exchanged = False  # whether it has done so since the reducer was armed
        # A weak reference. In files of releases 0.1 and 0.2, the wrapper may not be a DDP.
        self._wrapper: Callable[[], nn.Module | None] = lambda: None
        self._hooks: list[RemovableHandle] = []
        self._dense: dict[int, Tensor] = {}  # by id, the parameters that are in the buckets
        self._is_armed = False
        self._outputs: Sequence[object] = ()  # what the reducer was armed with
        self._reached: set[int] = set()  # the parameters that have had a gradient since then
        self._pass_reached_any = False  # whether this backward pass has added to those
        self._is_queued = False  # whether the end of this backward pass will call us

    def __getstate__(self) -> dict[str, object]:
        """A parameter's hooks are neither pickled nor copied, so a copy starts afresh."""
        return {"tables": self.tables, "sharded": self.sharded, "group": self.group}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Exchange.__init__(self, state["tables"], state.get("sharded", []), state["group"])

    # Starting and ending.

    def follows(self, wrapper: DistributedDataParallel) -> bool:
        return _listeners.get(wrapper.reducer) is self and for_torch.DDP_REDUCER.is_applied

    def follow(self, wrapper: DistributedDataParallel) -> None:
        hook_reducers()
        _listeners[wrapper.reducer] = self
        self._dense = {id(param): param for param in self.dense_parameters(wrapper)}
        self._disarm()
        self.hook_parameters(wrapper)

    def dense_parameters(self, wrapper: DistributedDataParallel) -> list[Tensor]:
        return process_groups.reduced_parameters(wrapper.module)

    def hook_parameters(self, wrapper: nn.Module) -> None:
        if self._hooks:
            return
        self._wrapper = weakref.ref(wrapper)
        with dispatch.no_torch_function():
            for param in wrapper.parameters():
                trains = param.requires_grad  # a frozen one may be thawed later
                if trains or id(param) in self._dense or id(param) in map(id, self.tables):
                    param.requires_grad_(True)
                    self._hooks.append(param.register_post_accumulate_grad_hook(self._note))
                    param.requires_grad_(trains)
        weakref.finalize(wrapper, _remove_all, self._hooks).atexit = False

    def unhook(self) -> None:
        _remove_all(self._hooks)
        self._disarm()

    def after_forward(
        self, wrapper: DistributedDataParallel, inputs: object, output: object
    ) -> None:
        """The forward hook of `data_parallel`, which is also how its wrapper keeps this object."""
        if not torch.is_grad_enabled():
            return
        self.before_next_pass()
        if not self.follows(wrapper):
            # The wrapper is a copy, and this pass has armed its reducer before we could listen.
            self.follow(wrapper)
            if wrapper.require_backward_grad_sync:
                self.arm(internals.tree_leaves(output))
        self.precede_static_graph(wrapper, output)

    # One round, from the arming of the reducer to the exchange.

    def arm(self, outputs: Sequence[object]) -> None:
        """`outputs` are those from which the reducer has worked out which parameters are unused."""
        self._is_armed = True
        self.has_exchanged = False
        self._outputs = outputs
        self._reached = set()
        self._pass_reached_any = self._is_queued = False

    def _disarm(self) -> None:
        self._is_armed = False
        self._outputs = ()

    @property
    def awaiting_outputs(self) -> Sequence[object] | None:
        """What the reducer was armed with, if no backward pass has followed yet."""
        return self._outputs if self._is_armed and not self.has_exchanged else None

    def before_next_pass(self) -> None:
        """A table that has had no gradient by the next forward pass was unused."""
        if self.has_exchanged:
            self._disarm()

    def precede_static_graph(self, wrapper: DistributedDataParallel, output: object) -> None:
        """After a forward pass: have the end of its backward pass call us before it calls DDP.

        Under `static_graph`, DDP notes there for good which of its parameters get a gradient.
        """
        if wrapper.static_graph and self._is_armed:
            for leaf in internals.tree_leaves(output):
                if isinstance(leaf, Tensor) and leaf.grad_fn:
                    leaf.register_hook(self._queue)

    @internals.never_compiled
    def _note(self, param: Tensor) -> None:
        """The hook of each parameter, for when its gradient has been accumulated."""
        if self.sharded and isinstance(param.grad, ShardGradient):
            param.grad.settle()
        if self._is_armed:
            self._reached.add(id(param))
            self._pass_reached_any = True
            self._queue(param)

    @internals.never_compiled
    def _queue(self, _: Tensor) -> None:
        if not self._is_queued:
            self._is_queued = True
            internals.after_backward(self._at_end_of_pass)

    @internals.never_compiled
    def _at_end_of_pass(self) -> None:
        if node := internals.enclosing_node():  # as under reentrant checkpointing
            self._queue_in_outer_pass(node)
            return
        if not self._pass_reached_any:  # `torch.autograd.grad` leaves `.grad` alone
            self._is_queued = False
            return
        reached_only_tables = bool(self._dense) and self._reached.isdisjoint(self._dense)
        reducer_is_idle = reached_only_tables and not self.has_exchanged
        if reducer_is_idle and not _leads_to_any(self._outputs, self._dense):
            self._stand_in_for_dense_parameters()
        # Queue once more, behind the callbacks with which DDP and FSDP finish their gradients.
        internals.after_backward(self._finish)

    def _queue_in_outer_pass(self, node: Node) -> None:
        @internals.never_compiled
        def after_node(*_: object) -> None:
            hook.remove()
            internals.after_backward(self._at_end_of_pass)

        hook = node.register_hook(after_node)

    @internals.never_compiled
    def _finish(self) -> None:
        self._pass_reached_any = self._is_queued = False
        stays_armed = self.exchange(self._awaits_a_table())
        self.has_exchanged = True
        if not (stays_armed or self.sharded):
            self._disarm()

    def _awaits_a_table(self) -> bool:
        """Whether the reducer would still be waiting, if the tables were in its buckets."""
        wrapper = self._wrapper()
        unreached = set(map(id, self.tables)) - self._reached
        if not unreached or getattr(wrapper, "static_graph", False):
            return False
        if getattr(wrapper, "find_unused_parameters", False):
            return _leads_to_any(self._outputs, unreached)
        return True

    def exchange(self, awaits_more: bool) -> bool:
        """Returns whether any rank awaits more."""
        for forward in self.sharded:
            send_to_owners(forward.layer.weight, forward.shard())
        return average_gradients(self.tables, self.group, awaits_more)

    def _stand_in_for_dense_parameters(self) -> None:
        """The batch has reached only tables. Other ranks may be waiting for DDP's all-reduces."""
        wrapper = self._wrapper()
        assert isinstance(wrapper, DistributedDataParallel)
        if not (wrapper.find_unused_parameters or wrapper.static_graph):
            self.on_pass_of_tables_alone()
            return
        del _listeners[wrapper.reducer]  # The next call arms the reducer, and we must not hear it.
        try:
            process_groups.reduce_as_unused(wrapper, next(iter(self._dense.values())))
        finally:
            _listeners[wrapper.reducer] = self

    def on_pass_of_tables_alone(self) -> None:
        raise RuntimeError(
            "This rank's loss depends on tables alone, so it cannot join DDP's average of the "
            "other gradients. Wrap the model with find_unused_parameters=True."
        )


def _remove_all(hooks: list[RemovableHandle]) -> None:
    while hooks:
        hooks.pop().remove()


def _leads_to_any(outputs: Sequence[object], params: Container[int]) -> bool:
    """Whether autograd's graph leads from these to any of the parameters with these ids."""
    pending = [x.grad_fn for x in outputs if isinstance(x, Tensor) and x.grad_fn]
    seen = set(pending)
    for node in pending:  # The list grows meanwhile, so the search is breadth first.
        if id(getattr(node, "variable", None)) in params:
            return True
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                pending.append(following)
    return False
