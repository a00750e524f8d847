"""The hooks through which a stock optimizer calls its engine."""

from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from dualadam import switch
from dualadam.torch import old_state_dicts
from dualadam.torch._private import dtensors, internals, names
from dualadam.torch.engine import self_test, stock_code
from dualadam.torch.engine.methods import ENGINE
from dualadam.torch.engine.stock_engine import Arguments, StockEngine
from dualadam.torch.engine.takeover import Takeover


def attach_engine(optimizer: Optimizer) -> None:
    internals.call_uncompiled(_attach_engine, optimizer)


def _engine_for(optimizer: Optimizer) -> StockEngine:
    kind = stock_code.class_with_step_of(type(optimizer))
    if kind:
        return Takeover(optimizer, kind, self_test.verdict_for)
    # Most programs never need this, and importing it would add to their start-up.
    from dualadam.torch.engine.recording import RecordingEngine

    return RecordingEngine(optimizer)


def _attach_engine(optimizer: Optimizer) -> None:
    names.check()
    engine = _engine_for(optimizer)
    takes_hooks = internals.takes_hooks(optimizer)
    if switch.is_off():
        engine.stop("DUALADAM=off is set")
    elif not takes_hooks:
        engine.stop(f"{type(optimizer).__name__} has not called `Optimizer.__init__`")
    # The hooks of an earlier engine have stayed, since `uninstall()` may be called from a hook.
    if takes_hooks and not isinstance(vars(optimizer).get(ENGINE), StockEngine):
        if not engine.stopped:
            internals.register_first_post_hook(optimizer, _after_step)
            optimizer.register_step_pre_hook(_before_step)
            optimizer.register_state_dict_pre_hook(_before_saving)
        optimizer.register_load_state_dict_pre_hook(_before_loading)
    vars(optimizer)[ENGINE] = engine
    engine.start()


def _before_step(
    optimizer: Optimizer, args: tuple[object, ...], kwargs: dict[str, object]
) -> Arguments | None:
    engine: StockEngine | None = getattr(optimizer, ENGINE, None)
    if not engine or engine.has_left:
        return None
    if is_dynamo_compiling():
        if not (engine.may_take_tables or engine.awaits_after_step):
            return None  # a call of ours would break the graph
    elif engine.idling and engine.idling.try_count_step(optimizer.param_groups, args, kwargs):
        return None
    is_compiled = internals.is_under_compiler()
    return internals.call_uncompiled(engine.before_step, args, kwargs, is_compiled)


def _after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    engine = getattr(optimizer, ENGINE, None)
    if engine and engine.awaits_after_step:
        internals.call_uncompiled(engine.after_step)
    elif engine and not is_dynamo_compiling() and engine.idling:
        engine.stopwatch.stop()


def _before_saving(optimizer: Optimizer) -> None:
    engine = vars(optimizer).get(ENGINE)
    if engine:
        engine.hand_out(optimizer.state)


def _before_loading(optimizer: Optimizer, saved: dict[str, object]) -> dict[str, object] | None:
    engine = vars(optimizer).get(ENGINE)
    if isinstance(engine, Takeover):
        for part in filter(dtensors.is_dtensor, internals.tree_leaves(saved["state"])):
            dtensors.check_is_own(part)
        engine.forget_state()
        return old_state_dicts.to_stock(saved, optimizer.param_groups, engine)
    return None
