"""The steps and the weights of a script that trains with PyTorch, for a trial's observer."""

import functools
import gc
import weakref
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from dualadam import torch_layers
from dualadam.patches import for_trial
from dualadam.trial.findings import Weight
from dualadam.trial.observer import SEED, Observer

_ELEMENTS_AT_ONCE = 2**20  # so that reading and moving the weights adds nothing to the peak


class _Parameter:
    def __init__(self, param: Tensor, name: str) -> None:
        self._param = param
        self._name = name

    @property
    def description(self) -> Weight:
        dtype = self._param.dtype
        stored_as = "float64" if torch.finfo(dtype).bits == 64 else "float32"
        return Weight(self._name, stored_as, torch.finfo(dtype).eps)

    def _pieces(self) -> Iterable[Tensor]:
        tensor = self._param.detach()
        tensor = getattr(tensor, "to_local", lambda: tensor)()  # It may be a shard.
        tensor = torch.atleast_1d(torch.view_as_real(tensor) if tensor.is_complex() else tensor)
        rows = _ELEMENTS_AT_ONCE * len(tensor) // max(tensor.numel(), 1)
        return torch.split(tensor, max(rows, 1))

    def parts(self) -> Iterator[memoryview]:
        dtype = getattr(torch, self.description.stored_as)
        for piece in self._pieces():
            yield piece.to("cpu", dtype, copy=True).contiguous().numpy().data

    def nudge(self, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        for piece in self._pieces():
            signs = 2 * torch.randint(2, piece.shape, generator=generator, device="cpu") - 1
            piece.data.mul_(1 + self.description.rounding * signs.to(piece))


class _Count:
    """The steps of one optimizer. It outlives that, so that a later one can go on from it."""

    def __init__(self, steps: int) -> None:
        self.steps = steps


class _Training:
    """With an optimizer of `torch.optim`, its steps count. Without one, backward passes do."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._params: dict[int, Tensor] = {}
        self._counts: weakref.WeakKeyDictionary[Optimizer, _Count] = weakref.WeakKeyDictionary()
        self._latest_counts: dict[int, _Count] = {}  # by the id of each parameter
        self._passes = 0
        self.has_optimizer = False

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before_step(self, optimizer: Optimizer, *_: object) -> None:
        params = [x for group in optimizer.param_groups for x in group["params"]]
        if optimizer not in self._counts:
            # A script may make a new optimizer for each epoch, which goes on from the last one.
            earlier = [self._latest_counts[id(x)] for x in params if id(x) in self._latest_counts]
            count = _Count(max((x.steps for x in earlier), default=0))
            self._counts[optimizer] = count
            self._latest_counts |= dict.fromkeys(map(id, params), count)
        # A script may add or unfreeze weights at any step.
        new = [x for x in params if id(x) not in self._params and _is_trained(x)]
        if new:
            self._add(new)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after_step(self, optimizer: Optimizer, *_: object) -> None:
        count = self._counts[optimizer]
        count.steps += 1
        self._observer.count(count.steps)

    def after_backward(self) -> None:
        """The step of the last pass has been taken by now, and that of this one has not."""
        if not self._passes:
            self._add(
                [x for x in torch_layers.all_tensors() if _is_trained(x) and x.grad is not None]
            )
        if self._params:
            self._observer.count(self._passes)
            self._passes += 1

    def _add(self, params: list[Tensor]) -> None:
        if params and not self._params:
            params = [*params, *_tables_beside(params)]
        new = {id(x): x for x in params if id(x) not in self._params}
        names = torch_layers.names(list(new.values()))
        weights = [
            _Parameter(param, names.get(key, f"parameter {number}"))
            for number, (key, param) in enumerate(new.items(), len(self._params))
        ]
        self._params |= new
        with torch.no_grad():
            self._observer.add_weights(self, weights)

    def finish_work(self, with_flush: bool) -> None:
        if with_flush:
            for param in self._params.values():
                param.data_ptr()  # Any use of a table's memory flushes it.
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def peak_bytes(self) -> dict[str, int]:
        return {"GPU": torch.cuda.max_memory_allocated()} if torch.cuda.is_initialized() else {}

    def rank(self) -> int | None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank()
        return None


def _is_trained(param: Tensor) -> bool:
    return param.requires_grad and param.is_leaf and param.layout is torch.strided


def _tables_beside(trained: list[Tensor]) -> list[Tensor]:
    """Those that no optimizer holds can be lazy too: one that is updated by hand, or an average."""
    gc.collect()  # A model that has been dropped must be missing from all runs alike.
    weights = map(torch_layers.weight_of, torch_layers.embedding_layers())
    tables = [x for x in weights if x is not None and _is_comparable(x)]
    shapes = {x.shape for x in (*trained, *tables) if x.requires_grad and not is_lazy(x)}
    return [table for table in tables if table.shape in shapes]


def _is_comparable(weight: Tensor) -> bool:
    is_real = weight.is_floating_point() and not (weight.is_meta or is_lazy(weight))
    return is_real and weight.is_leaf and weight.layout is torch.strided


def watch(observer: Observer) -> None:
    torch.manual_seed(SEED)
    torch_layers.start()
    torch_layers.note_copies()
    training = _Training(observer)
    register_optimizer_step_pre_hook(training.before_step)
    register_optimizer_step_post_hook(training.after_step)

    def noting(initialise: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(initialise)
        def wrapper(*args: object, **kwargs: object) -> None:
            training.has_optimizer = True
            initialise(*args, **kwargs)

        return wrapper

    def counting(run_backward: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(run_backward)
        def wrapper(*args: object, **kwargs: object) -> object:
            result = run_backward(*args, **kwargs)
            if kwargs.get("accumulate_grad") and not training.has_optimizer:
                training.after_backward()
            return result

        return wrapper

    for_trial.TORCH_OPTIMIZER.apply(noting)
    for_trial.TORCH_BACKWARD.apply(counting)
