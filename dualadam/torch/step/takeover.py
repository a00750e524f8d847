"""Under `lazify`: stepping the tables of a stock optimizer, and leaving it all else.

Just before the stock step reads the gradients, the tables are chosen, and the stock step passes
them over. They take our step once it has ended, so if it raises, they have not moved. A table whose
step we cannot match is *handed back*: it is flushed and made plain, and the stock step finds its
gradient as usual. After any failure of ours, all are handed back for good.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from dualadam import notices, spec
from dualadam.kernels import choice
from dualadam.kernels.contract import cuda
from dualadam.torch._private import dispatch, internals
from dualadam.torch.gradients.row_gradient import RowGradient, check_same_side, is_rows
from dualadam.torch.state.slots import UnfitStateError
from dualadam.torch.step import ddp, groups, laziness, stock, stock_code, stock_step
from dualadam.torch.step.engine import Engine
from dualadam.torch.step.member import Member, Tested, Verdict
from dualadam.torch.step.planning import BadIdError, Group
from dualadam.torch.step.step import Work
from dualadam.torch.tables import compiling
from dualadam.torch.tables.tensor import can_track
from dualadam.torch.tables.tracker import tracker_of

# Takes the optimizer, a group and one of its tables. It raises if our step gives another result.
# An engine is given it, since the self-test itself needs an engine that has none.
SelfTest = Callable[[Optimizer, Group, Tensor], Verdict]


class Takeover(Engine):
    """The engine behind a stock optimizer. `kind` is None if its step is not one that we know."""

    def __init__(self, optimizer: Optimizer, warns: bool, self_test: SelfTest) -> None:
        self.kind: Any = stock_code.class_with_step_of(type(optimizer))
        match = stock.MATCHES[self.kind] if self.kind else None
        counts = match and match.counts_steps
        super().__init__(match and match.rule_type, internals.new_stock_count if counts else None)
        self.stopped: str | None = None  # why every parameter is left to the stock step for good
        self.has_left = False  # whether `uninstall()` has been called
        self.is_stepping = False  # whether `after_step` is due. A step that raises leaves it set
        self._optimizer = weakref.ref(optimizer)
        self._name = type(optimizer).__name__
        self._defaults = optimizer.defaults
        self._self_test = self_test
        self._may_warn = warns
        self._parts_of_step: list[object] = []  # as they were when last found to be torch's
        self._candidates: list[list[Member]] = []  # of each group, those that may be tables
        # These describe the step that is under way.
        self._work: Work = []
        self._handed_back: list[tuple[Member, Group]] = []
        self._replaced: list[tuple[Tensor, Tensor]] = []  # parameters, with their real gradients
        # The ids of the parameters that had state before this step. None if every table had some.
        self._had_state: set[int] | None = None

    def __reduce__(self) -> Any:
        return bool, ()  # some subclasses of `Optimizer` pickle all their attributes

    @property
    def may_take_tables(self) -> bool:
        return any(not x.usage.given_up for members in self._candidates for x in members)

    def options(self, group: Group) -> Mapping[str, Any]:
        if self.kind is None:
            raise ValueError(self._unknown_step())
        return groups.of_stock(self.kind, self._defaults, group)

    def _unknown_step(self) -> str:
        return (
            f"the step of {self._name} is not one of torch's that dualadam can match. Give the "
            "tables to Adam, AdamW, Adamax, Adagrad, RMSprop or SGD, and do not patch their step"
        )

    def _match(self, group: Group) -> groups.Settings | str:
        """The settings under which our step equals the stock one, or else why there are none."""
        try:
            options = self.options(group)
            for name in stock.option_names(self.kind):
                if name not in options and group.get(name):
                    return f"its group has {name}={group[name]!r}, which catch-up lacks"
            settings = groups.read(self.rule_type, options)
            # A capturable rate may be on the GPU, and checking it would wait for the device.
            if not settings.kernel.capturable:
                spec.check_learning_rate(group["lr"])
        except (ValueError, KeyError, TypeError) as error:
            return str(error).rstrip(".")
        return settings

    # Between steps.

    def start(self, optimizer: Optimizer) -> None:
        self._without_harm(lambda: self._update(optimizer))

    def _update(self, optimizer: Optimizer) -> None:
        self.update(optimizer.param_groups)
        if not self.stopped:
            ddp.hook_if_distributed()

    def regroup(self) -> None:
        super().regroup()
        ddp.follow(self)
        self._candidates = [list(filter(_may_be_a_table, members)) for members in self.by_group]
        if self.kind is None or self.stopped or not any(self._candidates):
            self._candidates = []

    def follow(self, member: Member, group: Group) -> None:
        member.tracker.is_stock = True
        usage = member.usage
        usage.given_up = usage.given_up or self.stopped
        is_ruled_out = usage.given_up or member.is_small or usage.looked_up is False
        if member.tracker.may_be_compiled and not is_ruled_out:
            usage.given_up = compiling.why_it_would_be_given_back(usage)
        if not _may_be_a_table(member) or self.stopped:
            member.make_ordinary()
            cause = laziness.SMALL if member.is_small else laziness.NOT_LOOKED_UP
            member.usage.cause = member.usage.given_up or cause.text
        elif self.kind is None:
            member.usage.cause = self._unknown_step()
            if member.usage.in_embedding_layer:  # nothing else tells that it is looked up
                self._note_fallback(member, member.usage.cause)
        elif not isinstance(settings := _unsuitable(member, group) or self._match(group), str):
            laziness.follow(member, settings)
        elif member.usage.looked_up is None:
            laziness.track(member)  # only to learn whether the user should hear of it

    def stop(self, cause: str) -> None:
        """Leave every parameter to the stock step, for good."""
        self.stopped = cause
        self._candidates = []
        self._work = []
        self._handed_back = []
        with self.lock, dispatch.no_torch_function():
            for member in self.members.values():
                member.usage.given_up = member.usage.cause = cause
                member.make_ordinary()

    def leave(self) -> None:
        self.stop("dualadam was uninstalled")
        self.has_left = True
        if optimizer := self._optimizer():
            stock_step.lift_restriction(optimizer)  # which a step that has raised leaves behind

    def _without_harm(self, action: Callable[[], None]) -> None:
        """Do something that, if it fails, has written to no table."""
        try:
            action()
        except (Warning, BadIdError):
            raise  # the program has made warnings errors, or has built a gradient with bad ids
        except Exception as error:
            if cuda.is_capturing():
                raise  # the graph would record the flush
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self.stop(notices.report_failure(error))

    # Before the stock step.

    def before_step(self, optimizer: Any, args: Any, kwargs: Any, is_compiled: bool) -> Any:
        """Choose the tables within the closure, so that this follows all hooks and any backward."""
        if self.is_stepping and self.kind:  # the last step has raised
            self._work = []
            self._replaced = []
            self.after_step(optimizer)
        self.start(optimizer)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        self.is_stepping = bool(self._candidates or closure or not self.kind)
        if not self.is_stepping:
            self._ready_for_stock_step(optimizer, taken=set())
        elif self.kind:
            ours = functools.partial(self._closure_and_choice, optimizer, closure, is_compiled)
            return args[:1] + args[2:], kwargs | {"closure": ours}
        return None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _closure_and_choice(self, optimizer: Any, closure: Any, is_compiled: bool) -> Any:
        loss = None if closure is None else closure()
        with torch.no_grad(), self.lock, dispatch.no_torch_function():
            self._without_harm(lambda: self._choose_tables(optimizer))
            tables = _tables_in(self._work)
            taken = set(map(id, tables))
            self._ready_for_stock_step(optimizer, taken)
            if not all(map(optimizer.state.get, tables)):
                self._had_state = set(map(id, optimizer.state))
            if is_compiled:
                # Compiled code gathers the parameters once, and then checks which have a gradient.
                for table in tables:
                    self._replace_gradient(table, None)
            elif tables:
                stock_step.restrict(optimizer, lambda param: id(param) not in taken)
        return loss

    def _choose_tables(self, optimizer: Any) -> None:
        self._update(optimizer)
        obstacle = self._obstacle(optimizer) if self._candidates else None
        for group, candidates in zip(optimizer.param_groups, self._candidates, strict=False):
            settings = obstacle or (self._match(group) if candidates else "")
            if members := [
                x for x in candidates if self._take_or_hand_back(optimizer, x, group, settings)
            ]:
                self._work.append((group, settings, members))  # type: ignore[arg-type]

    def _obstacle(self, optimizer: Any) -> str | None:
        """Why no table can take our step this time, if none can."""
        parts = stock_code.parts_of_step(type(optimizer), self.kind)
        if parts != self._parts_of_step:
            if stock_code.class_with_step_of(type(optimizer)) is not self.kind:
                return self._unknown_step()
            self._parts_of_step = parts
        if stock_code.GATHERING in vars(optimizer):
            return self._unknown_step()
        if internals.is_recording():
            return "its step is being traced, or runs under a dispatch mode"
        if cuda.is_capturing() and getattr(optimizer, "found_inf", None) is not None:
            return "a CUDA graph cannot skip a lazy step for GradScaler"
        return None

    def _take_or_hand_back(
        self, optimizer: Optimizer, member: Member, group: Group, settings: groups.Settings | str
    ) -> bool:
        if (grad := member.whole.grad) is None:
            laziness.release_if_frozen(member)
            return False
        usage = member.usage
        laziness.judge(member, lists_rows=isinstance(grad, RowGradient) or grad.is_sparse)
        if cuda.is_capturing():
            member.tracker.take_turn()  # which gives the table up, unless it is capturable
        cause = _unsuitable(member, group) or (settings if isinstance(settings, str) else None)
        cause = cause or usage.kept_by_ddp
        # Ranks that looked it up must get the same bits as those that did not.
        if not (is_rows(grad) or grad.is_sparse) and dist.is_available() and dist.is_initialized():
            cause = cause or usage.differentiated_by or laziness.UNSEEN
        if usage.looked_up and not cause:
            cause = self._verdict(optimizer, member, group, settings).objection
        # A fused step that GradScaler skips still makes state, which is then the stock step's job.
        is_skipped = not optimizer.state.get(member.whole) and getattr(optimizer, "found_inf", None)
        if is_skipped and not cause:
            self._hand_back(member, group, None)
            return False
        if cause or not usage.looked_up:
            is_a_table = usage.looked_up or usage.in_embedding_layer
            self._hand_back(member, group, cause if is_a_table else None)
            return False
        return True

    def _verdict(
        self, optimizer: Optimizer, member: Member, group: Group, settings: object
    ) -> Verdict:
        param = member.param
        case = settings, group.get("fused"), group.get("foreach"), param.dtype, param.device
        if member.tested is None or member.tested.case != case:
            member.tested = Tested(case, self._self_test(optimizer, group, param))
        return member.tested.verdict

    def _hand_back(self, member: Member, group: Group, cause: str | None) -> None:
        member.tracker.is_lent = member.tracker.wants_row_gradients
        if isinstance(grad := member.whole.grad, RowGradient):
            check_same_side(grad.contents.captured)
        member.make_ordinary()  # torch turns `foreach` off for a list with any subclass in it
        self._handed_back.append((member, group))
        member.usage.cause = member.usage.given_up or laziness.DENSE.text
        member.usage.start_step()
        if cause:
            self._note_fallback(member, cause)

    def _note_fallback(self, member: Member, cause: str) -> None:
        member.usage.cause = cause
        if self._may_warn and not cause.startswith(notices.FAILED):  # that has had its warning
            self._may_warn = False
            notices.warn(
                f"dualadam leaves the {member.usage.label} to the stock step: {cause}. The result "
                "is right, but no faster. See `optimizer.report()`."
            )

    def _ready_for_stock_step(self, optimizer: Any, taken: set[int]) -> None:
        """For each parameter that is not `taken`: count its stock step, and check its gradient."""
        for key, member in self.members.items():
            # A wrapper may hold another optimizer, which has taken the table.
            if key not in taken and (self.kind or not tracker_of(member.whole)):
                self._count_stock_step(optimizer, member)

    def _count_stock_step(self, optimizer: Any, member: Member) -> None:
        param = member.whole
        if (grad := param.grad) is None:
            return
        member.usage.dense_steps += 1
        member.usage.kernel = "torch"
        # Whether a layer may have `sparse=True` must not depend on its size.
        if grad.is_sparse and stock.refuses_sparse(self.kind, optimizer.param_groups, param):
            self._replace_gradient(param, grad.to_dense())

    def _replace_gradient(self, param: Any, grad: Tensor | None) -> None:
        """Until the stock step has ended."""
        self._replaced.append((param, param.grad))
        param.grad = grad
        self.is_stepping = True

    # After the stock step.

    def after_step(self, optimizer: Any) -> None:
        with torch.no_grad(), self.lock, dispatch.no_torch_function():
            if not self.kind:
                self._ready_for_stock_step(optimizer, taken=set())
            stock_step.lift_restriction(optimizer)
            self._restore_gradients()
            work, self._work = self._work, []
            # GradScaler leaves the skipping of a step to a fused optimizer.
            if work and not getattr(optimizer, "found_inf", None):
                self._step_tables(optimizer, work)
            if self._had_state is not None:
                stock_step.order_state(optimizer, self._had_state, _state_names(work))
                self._had_state = None
            if self._handed_back:
                self._without_harm(self._follow_again)
        # If a subclass's step calls that of its parent, torch runs the hooks twice.
        self.is_stepping = False

    def _restore_gradients(self) -> None:
        while self._replaced:
            param, grad = self._replaced.pop()
            param.grad = grad

    def _step_tables(self, optimizer: Any, work: Work) -> None:
        members = [member for *_, members in work for member in members]
        counts = [_steps_taken(member) for member in members]
        self._without_harm(lambda: self._try_our_step(optimizer, work))
        left = [x for x, count in zip(members, counts, strict=True) if _steps_taken(x) == count]
        if left:
            self._take_stock_step(optimizer, left)

    def _try_our_step(self, optimizer: Any, work: Work) -> None:
        # GradScaler leaves the unscaling to a fused optimizer too.
        scale: Any = getattr(optimizer, "grad_scale", None)
        scaled: Any = _tables_in(work) if scale is not None else []
        for table in scaled:
            table.grad.div_(scale.to(table.device))
        try:
            self.step(work, optimizer.state)
        except Exception as error:
            for table in scaled:
                table.grad.mul_(scale.to(table.device))
            if not isinstance(error, UnfitStateError):
                raise
            for group, _, members in work:
                for member in members:
                    self._hand_back(member, group, str(error).rstrip("."))

    def _take_stock_step(self, optimizer: Any, members: list[Member]) -> None:
        """For tables that the stock step has passed over, and whose own step has failed."""
        wanted = {id(member.whole) for member in members}
        for member in members:
            self._count_stock_step(optimizer, member)
        stock_step.restrict(optimizer, lambda param: id(param) in wanted)
        try:
            stock_code.bare_step(self.kind)(optimizer)
        finally:
            stock_step.lift_restriction(optimizer)
            self._restore_gradients()

    def _follow_again(self) -> None:
        while self._handed_back:
            member, group = self._handed_back.pop()
            self.follow(member, group)
            member.tracker.is_lent = False
        self.regroup()


def _tables_in(work: Work) -> list[Tensor]:
    return [member.whole for *_, members in work for member in members]


def _state_names(work: Work) -> dict[Tensor, tuple[str, ...]]:
    members = (member for *_, members in work for member in members)
    return {x.whole: x.tested.verdict.state_names for x in members if x.tested}


def _steps_taken(member: Member) -> int:
    return member.usage.lazy_steps + member.usage.dense_steps


def _may_be_a_table(member: Member) -> bool:
    """The stock step cannot take the gradient of a sharded table as it is, however small."""
    large = not member.is_small and member.whole.dim() > 0 and member.usage.looked_up is not False
    return (large and not member.usage.given_up) or member.param is not member.whole


def _unsuitable(member: Member, group: Group) -> str | None:
    param = member.param
    if member.usage.given_up:
        return member.usage.given_up
    if param.dtype not in (torch.float32, torch.float64):
        return f"it is {param.dtype}, and catch-up cannot round as the stock step does"
    if not (param.is_cpu or param.is_cuda) or param.layout is not torch.strided:
        return f"there is no fused kernel for a {param.layout} tensor on {param.device}"
    if group.get("capturable") and not choice.can_load("triton", param.device):
        return "capturable=True needs the Triton kernel, which cannot run on its device"
    return None if can_track(param) else f"its class, {type(param).__name__}, has hooks of its own"
