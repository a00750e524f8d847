"""DistributedDataParallel with the sparse tables taken out of its hands."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from dualadam.torch import internals
from dualadam.torch.bags import EmbeddingBags
from dualadam.torch.exchange import average_gradients, check_devices


def data_parallel(
    model: torch.nn.Module, *, tables: Iterable[torch.Tensor] = (), **options: Any
) -> torch.nn.Module:
    """Wrap `model` as `DistributedDataParallel` does, with sparse tables on any backend.

    The tables' gradients are averaged with dense collectives before `backward()` returns, so
    clipping and `GradScaler` see the final values. A rank may leave any table unused.

    Args:
        model: The model. Its `nn.Embedding`, `nn.EmbeddingBag` and `EmbeddingBags` are tables.
        tables: More parameters that are looked up, such as those given to `F.embedding`.
        **options: The arguments of `DistributedDataParallel`.

    Returns:
        A module with `.module` and `.no_sync()`.
    """
    chosen = set(tables)
    if not chosen <= set(model.parameters()):
        raise ValueError("Each of `tables` must be a parameter of `model`.")
    kinds = torch.nn.Embedding, torch.nn.EmbeddingBag, EmbeddingBags
    chosen |= {x.weight for x in model.modules() if isinstance(x, kinds)}
    ours: list[torch.Tensor] = [
        param for param in model.parameters() if param in chosen and param.requires_grad
    ]
    if not ours:
        raise ValueError(
            "The model has no trainable embedding layer. Name its tables in `tables`, or use "
            "DistributedDataParallel itself."
        )
    group, taken = options.get("process_group"), set(ours)
    check_devices(ours, group)
    wrapper: torch.nn.Module
    if any(param.requires_grad and param not in taken for param in model.parameters()):
        names = [name for name, x in model.named_parameters(remove_duplicate=False) if x in taken]
        # DDP looks a top-level parameter up both with and without a leading dot.
        names += [f".{name}" for name in names if "." not in name]
        internals.hide_from_ddp(model, names)
        wrapper, to_share = _WithoutTables(model, **options), ours
    else:
        wrapper, to_share = _TablesOnly(model), [*model.parameters(), *model.buffers()]
    if options.get("init_sync", True):
        for tensor in to_share:
            dist.broadcast(tensor.detach(), group=group, group_src=0)
    _Exchange(wrapper, ours, group)
    return wrapper


class _WithoutTables(DistributedDataParallel):
    def __init__(self, module: torch.nn.Module, **options: Any) -> None:
        super().__init__(module, **options)
        # Attributes are freed in order, and the group must outlive DDP's reducer. That would join
        # gloo's threads while holding the GIL, which they need to free our last messages.
        vars(self)["process_group"] = vars(self).pop("process_group")

    def join_hook(self, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "join() cannot stand in for a rank's table gradients. Let a rank that has run out "
            "of data step on empty batches."
        )


class _TablesOnly(torch.nn.Module):
    """DDP refuses a model that leaves it no parameters."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module
        self.require_backward_grad_sync = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before


class _Exchange:
    """Hooks that run `average_gradients` at the end of each synchronised backward pass."""

    def __init__(self, wrapper: torch.nn.Module, tables: list[torch.Tensor], group: Any) -> None:
        self.tables, self.group = tables, group
        self.wanted = self.queued = self.accumulated = False
        wrapper.register_forward_hook(self.after_forward)
        for param in wrapper.parameters():
            if param.requires_grad:
                param.register_post_accumulate_grad_hook(self.after_accumulation)

    def after_forward(self, wrapper: Any, inputs: Any, output: Any) -> None:
        if not torch.is_grad_enabled():
            return
        self.wanted, self.queued = wrapper.require_backward_grad_sync, False
        # Queued from a parameter's hook, the exchange could land in a nested backward pass (that
        # of reentrant checkpointing) and run too early. The outputs' hooks come before those.
        for leaf in internals.tree_leaves(output):
            if isinstance(leaf, torch.Tensor) and leaf.grad_fn:
                leaf.register_hook(self.queue)

    def after_accumulation(self, param: torch.Tensor) -> None:
        self.accumulated = True
        self.queue(param)

    def queue(self, _: torch.Tensor) -> None:
        if self.wanted and not self.queued:
            self.queued = True
            internals.after_backward(self.finish)

    def finish(self) -> None:
        accumulated, self.accumulated, self.queued = self.accumulated, False, False
        if accumulated:  # torch.autograd.grad passes the outputs too, but leaves `.grad` alone
            average_gradients(self.tables, self.group)
