"""Plants one fault at a time in a copy of the checkout, and checks that the tests catch it."""

import os
import pathlib
import shutil
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).parent.parent
TORCH, KERAS = "tests/torch/test_rules.py", "tests/tf/test_rules.py"
CATCH_UP, ROWS = "tests/torch/core/test_catch_up.py", "tests/torch/gradients/test_row_gradients.py"

# Which tests to run, and under each: the file, the right text and the wrong one.
FAULTS = {
    (TORCH, "eager"): [
        ("dualadam/spec/rules/adam.py", "(step * log_beta2)", "((step + 1) * log_beta2)"),
        (
            "dualadam/spec/rules/adam.py",
            "moments[0], v_max, coefficients",
            "moments[0], v, coefficients",
        ),
        ("dualadam/spec/rules/momentum.py", "(mu, lr, lr * mu)", "(mu, lr, lr)"),
        ("dualadam/spec/stages.py", "buffers[-1] + 1", "buffers[-1] + 2"),
        ("kernels/contract/gradient.py", "sums.index_add_(", "sums.index_copy_("),
        ("dualadam/torch/gradients/sparse.py", "ids * size + index", "ids + index * size"),
        ("dualadam/torch/core/cohort.py", "self.number += 1", "self.number += 2"),
    ],
    ("tests/torch/state/test_memory.py", "without_bias or share_their"): [
        ("dualadam/spec/rounding.py", "bits & 0xFFFF", "bits & 0x7FFF"),
        ("kernels/eager/executor.py", "rows[:, None] * width", "rows[:, None]"),
    ],
    (CATCH_UP, "every_executor and numba"): [
        ("dualadam/spec/quadrature.py", "scalars[4] * root_kept", "scalars[4]"),
        ("kernels/cpu/catch_up.py", "least(age, table.ages - 1)", "least(age, 1)"),
    ],
    ("tests/torch/core/test_replay.py", "(dense_result or died_out) and adam and not adamax"): [
        ("dualadam/spec/replay.py", "xp.where(due, moved, weight)", "moved"),
        ("dualadam/spec/rules/adam.py", "0.0, 1 - update[1], 1.0", "0.0, 1.0, 1.0"),
        ("kernels/cpu/replay.py", "_step_of_age(table, age, kind)", "_step_of_age(table, 1, kind)"),
    ],
    ("tests/torch/features/test_penalties.py", "loops_do or table_changes or (still and adamw)"): [
        ("dualadam/torch/gradients/penalty.py", "2 * of_weight * norm(1)", "of_weight * norm(1)"),
        ("dualadam/torch/features/snapshot.py", " / undo.kept", ""),
        ("dualadam/torch/core/tensor.py", "if found.max_norm is not None:", "if False:"),
        ("dualadam/torch/core/tensor.py", "table.state is State.CURRENT and", "False and"),
    ],
    ("tests/torch/core/test_short_path.py", "not profiler"): [
        ("dualadam/torch/_private/internals.py", "        _runs_whole_graph()\n", "        True\n"),
        ("dualadam/torch/_private/internals.py", "not param._backward_hooks", "True"),
        ("dualadam/torch/_private/internals.py", "hooks_dict_ref()) > 1", "hooks_dict_ref()) > 9"),
        ("dualadam/torch/core/backward.py", "table.note_observers(True)", "pass"),
        ("dualadam/torch/core/backward.py", "vectors = grad.clone(", "vectors = grad.contiguous("),
        ("dualadam/torch/core/cohort.py", "if count != self.number:", "if False:"),
        ("kernels/cpu/gather.py", "catch_up = self._catch_up_worker", "pass"),
        ("kernels/cpu/sums.py", "place = task.table.first_row", "place = 0"),
    ],
    # Only large tables and long gaps reach these.
    (CATCH_UP, "large_table and (qhm or (every and eager))"): [
        ("dualadam/spec/catch_up.py", "-(-rows // period)", "1"),
        ("dualadam/spec/catch_up.py", "step % period * count", "step % period"),
        ("kernels/contract/history.py", "if self.ages > period:", "if 2 * self.ages > period:"),
        ("kernels/eager/executor.py", "rows.split(_ROWS_AT_ONCE)", "rows.split(_ROWS_AT_ONCE)[:1]"),
        ("kernels/cpu/catch_up.py", "table.first_row + i", "table.first_row + i - start"),
    ],
    ("tests/tf/test_catch_up.py", "large_table and qhm"): [
        ("dualadam/tf/core/rows.py", "return (start + size,)", "return (start + size + 1,)"),
        (
            "dualadam/tf/core/catch_up.py",
            "(first + tf.range(count",
            "(first // count + tf.range(count",
        ),
    ],
    (TORCH, "numba and (duplicate or stride)"): [
        ("kernels/cpu/update.py", "(first + 1, first + BLOCK)", "(first + 2, first + BLOCK)"),
        ("kernels/cpu/update.py", "i // BLOCK * self.sum_pitch", "i // BLOCK"),
        ("kernels/cpu/rows.py", "number * rows.strides[2 * i] *", "number * rows.width *"),
    ],
    ("tests/kernels/test_groups.py", "own_rates and numba"): [
        (
            "kernels/contract/records.py",
            "update.coefficients is not packed_for",
            "packed_for is None",
        ),
        ("kernels/cpu/sort.py", "job.keys + 8 * table.first_entry", "job.keys"),
    ],
    (ROWS, "hot_ids and numba or padding_row"): [
        ("kernels/cpu/update.py", "scales, self.payload(i),", "scales, self.payload(0),"),
        ("kernels/contract/gradient.py", "ids.view(-1) != row", "ids.view(-1) != row - 1"),
    ],
    (TORCH, "emulated and (duplicate or own_steps or (sliced and sparse))"): [
        ("kernels/gpu/update.py", "entry += 1", "entry += 2"),
        ("kernels/gpu/update.py", "tail_start, stop, TILE", "tail_start + 1, stop, TILE"),
        ("kernels/gpu/rows.py", "other=0) + 1", "other=0) + 2"),
        ("kernels/gpu/rows.py", "row * TILE.row_strides[i]", "row * TILE.width"),
    ],
    ("tests/gpu/test_capture.py", "emulated and (step_count or noise)"): [
        ("kernels/gpu/clocks.py", "narrow.to(tl.float64) + 1", "narrow.to(tl.float64) + 2"),
        ("kernels/gpu/clocks.py", "_noise_key(seed, position,", "_noise_key(seed, seed,"),
        ("dualadam/torch/features/capture.py", "rate.fill_(lr)", "rate.fill_(self['lr'])"),
    ],
    (KERAS, "textbook and adamw"): [
        ("dualadam/tf/core/gradients.py", "segment_sum, segment_ids", "segment_max, segment_ids"),
        ("dualadam/tf/core/gradients.py", "tf.gather(values, order)", "values"),
        ("dualadam/tf/core/step.py", "(options.taken) + 1", "(options.taken) + 2"),
    ],
    ("tests/parity/test_kit.py", "reference"): [
        ("dualadam/reference.py", "np.add.at(", "np.maximum.at("),
    ],
}


def caught(copy: pathlib.Path, tests: str, selection: str) -> bool:
    env = os.environ | {"EMULATE_GPU": str(int("emulated" in selection))}
    command = [sys.executable, "-m", "pytest", "-xq", tests, "-k", selection]
    status = subprocess.run(command, cwd=copy, env=env, capture_output=True).returncode
    return status == 1 or status < 0  # a wrong offset may crash the process before a test fails


def main() -> int:
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = pathlib.Path(folder, "checkout")
        shutil.copytree(
            ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "build")
        )
        for selection, faults in FAULTS.items():
            if caught(copy, *selection):
                sys.exit(f"{selection} fails without any fault.")
            for name, right, wrong in faults:
                source = (copy / name).read_text()
                if right not in source:
                    sys.exit(f"{name} no longer holds {right!r}. Update this script.")
                (copy / name).write_text(source.replace(right, wrong))
                found = caught(copy, *selection)
                (copy / name).write_text(source)
                missed += not found
                print("caught" if found else "MISSED", f"{name}: {wrong}", flush=True)
    return missed


if __name__ == "__main__":
    sys.exit(main())
