"""A damaged neutral file gets a clear error, quickly, and changes nothing."""

import json
import struct

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import save_file

from dualadam import parity
from dualadam.torch import LazyAdam
from tests.conftest import run_python
from tests.support.tensors import table, train


def trained(steps=1):
    param = table(6, 2)
    optimizer = LazyAdam([param], bias_correction="row")
    train(optimizer, range(steps))
    return optimizer, {"w": param}


@pytest.fixture
def state(tmp_path):
    parity.export_state(*trained(3), tmp_path / "state")
    return tmp_path / "state"


@pytest.fixture
def trace(tmp_path):
    parity.Trace.generate(6, 2, 3, 6).save(tmp_path / "trace")
    return tmp_path / "trace"


def edit(path, change, checksums=False):
    """Without checksums, as files from release 0.1 are, the values themselves must be checked."""
    with safe_open(path, "np") as file:
        metadata, arrays = file.metadata(), {k: file.get_tensor(k) for k in file.offset_keys()}
    metadata["content"] = json.loads(metadata["content"])
    if not checksums:
        metadata.pop("checksums", None)
    change(metadata, arrays)
    if not isinstance(metadata["content"], str):
        metadata["content"] = json.dumps(metadata["content"])
    save_file(arrays, path, metadata)


def entry(**values):
    return lambda metadata, _: metadata["content"]["w"].update(values)


def header(**values):
    return lambda metadata, _: metadata.update(values)


def array(name, change):
    return lambda _, arrays: arrays.update({name: change(arrays.get(name))})


def refused(path, message="damaged"):
    optimizer, named = trained()
    before = repr(optimizer.state_dict())
    with pytest.raises(ValueError, match=message):
        parity.import_state(optimizer, named, path)
    assert repr(optimizer.state_dict()) == before


EITHER = [
    *(header(content=x) for x in ("[]", "null", "{}", "[" * 100_000)),
    *(header(version=x) for x in ("0", "1.0")),
    array("unlisted", lambda _: np.ones(3)),
]
STATE = [
    *(entry(step=x) for x in (-1, 1.5, "x", None, True, 10**400)),
    *(entry(lr=x) for x in (-1, "x", float("nan"), [1, 2], 10**400)),
    entry(rule="other"),
    entry(options={}),
    entry(slots=[]),
    entry(shape=[6]),
    array("w/exp_avg_sq", np.negative),
    array("w/row_step", np.negative),
    array("w/exp_avg_sq", lambda x: x.astype("i1")),
    array("w/exp_avg", lambda x: x[:3].copy()),
]
TRACE = [
    *(header(content={"lr_scales": x}) for x in ([1], [1] * 4, [1, -1, 1], 3)),
    array("ids/0", lambda x: x + 99),
    array("table", lambda x: x.astype("i4")),
    array("values/1", lambda x: x[:2].copy()),
]


@pytest.mark.parametrize("change", EITHER + STATE)
def test_wrong_content_in_a_state_file(change, state):
    edit(state, change)
    refused(state)


@pytest.mark.parametrize("change", EITHER + TRACE)
def test_wrong_content_in_a_trace(change, trace):
    edit(trace, change)
    with pytest.raises(ValueError, match="damaged"):
        parity.Trace.load(trace)


def test_checksums_catch_what_looks_valid(state, trace):
    good = state.read_bytes()
    state.write_bytes(good[:-8] + bytes(8))
    refused(state, "fails its checksum")
    state.write_bytes(good)
    edit(state, entry(step=2), checksums=True)
    refused(state, "fails its checksum")
    edit(trace, lambda _, arrays: arrays.pop("ids/1"), checksums=True)  # as if that step were dense
    with pytest.raises(ValueError, match="lost the tensor 'ids/1'"):
        parity.Trace.load(trace)


def test_a_folder(tmp_path):
    refused(tmp_path, "is a folder")


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.slow
def test_a_huge_tensor_is_refused_unread(listed, state):
    edit(state, lambda *_: None)
    (length,) = struct.unpack("<Q", state.read_bytes()[:8])
    tensors, rows = json.loads(state.read_bytes()[8 : 8 + length]), 2**32
    for name in ["w/exp_avg", "w/exp_avg_sq", "w/row_step"] if listed else ["unlisted"]:
        shape = [rows] if name == "w/row_step" else [rows, 2]
        tensors[name] = {"dtype": "F32"} | tensors.get(name, {}) | {"shape": shape}
    if listed:
        content = tensors["__metadata__"]["content"]
        tensors["__metadata__"]["content"] = content.replace("[6, 2]", f"[{rows}, 2]")
    with state.open("wb") as file:
        file.write(struct.pack("<Q", len(text := json.dumps(tensors))) + text.encode())
        file.truncate(2**36)  # a hole, which takes no room
    run_python(f"""
        import resource, pytest
        from tests.parity.test_damaged_files import parity, trained
        optimizer, named = trained()
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 100 * 2**20, -1))
        with pytest.raises(ValueError, match="saved with shape" if {listed} else "does not list"):
            parity.import_state(optimizer, named, {str(state)!r})
    """)


def test_fuzzed_bytes_are_refused_or_change_nothing(state, trace):
    def load(path):
        if path == trace:
            return repr(vars(parity.Trace.load(path)))
        optimizer, named = trained()
        parity.import_state(optimizer, named, path)
        return repr(optimizer.state_dict())

    good = {path: (path.read_bytes(), load(path)) for path in (state, trace)}

    @settings(max_examples=300, derandomize=True, deadline=None)
    @given(
        st.sampled_from([state, trace]), st.floats(0, 1), st.binary(max_size=6), st.integers(0, 6)
    )
    def holds(path, where, inserted, removed):
        data, expected = good[path]
        start = int(where * len(data))
        path.write_bytes(data[:start] + inserted + data[start + removed :])
        try:
            result = load(path)
        except ValueError as error:
            result = expected if str(path) in str(error) else error
        assert result == expected

    holds()


def test_fuzzed_content_is_refused_or_trains(state):
    good = state.read_bytes()
    leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
    values = st.recursive(leaves, lambda x: st.lists(x) | st.dictionaries(st.text(max_size=3), x))
    keys = st.sampled_from(["rule", "options", "lr", "step", "shape", "slots"])

    @settings(max_examples=150, derandomize=True, deadline=None)
    @given(keys, values)
    def holds(key, value):
        state.write_bytes(good)
        edit(state, entry(**{key: value}))
        optimizer, named = trained()
        try:
            parity.import_state(optimizer, named, state)
        except ValueError:
            return refused(state)
        train(optimizer, [0])
        assert key == "lr" or torch.isfinite(named["w"]).all()

    holds()


@pytest.mark.parametrize("change", [entry(lr=1e300), entry(step=-1), entry(lr="x")])
def test_keras_checks_everything_first(change, state):
    from dualadam.tf import LazyAdam
    from tests.tf.helpers import snapshot, variable

    named, optimizer = {"w": variable(6, 2)}, LazyAdam(beta_1=0.5, bias_correction="row")
    optimizer.build(list(named.values()))
    before = repr((snapshot(optimizer), optimizer.get_config()))
    edit(state, change)
    with pytest.raises(ValueError, match=r"damaged|too large"):
        parity.import_state(optimizer, named, state)
    assert repr((snapshot(optimizer), optimizer.get_config())) == before
