"""Plants one fault at a time in a copy of the checkout, and checks that the tests catch it."""

import os
import pathlib
import shutil
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).parent.parent
TORCH, KERAS = "tests/torch_backend/test_rules.py", "tests/tf_backend/test_rules.py"

# Which tests to run, and under each: the file, the right text and the wrong one.
FAULTS = {
    (TORCH, "eager"): [
        ("dualadam/spec/formulas.py", "(step * log_beta2)", "((step + 1) * log_beta2)"),
        ("dualadam/spec/formulas.py", "xp.sqrt(v_max)", "xp.sqrt(v)"),
        ("dualadam/spec/rules.py", "(mu, lr, lr * mu)", "(mu, lr, lr)"),
        ("dualadam/spec/plan.py", "buffers[-1] + 1", "buffers[-1] + 2"),
        ("dualadam/torch/sparse.py", "sums.index_add_(", "sums.index_copy_("),
        ("dualadam/torch/sparse.py", "ids * size + index", "ids + index * size"),
        ("dualadam/torch/base.py", 'int(state["step"]) + 1', "1"),
    ],
    ("tests/torch_backend/test_memory.py", "eager or numba"): [
        ("dualadam/spec/rounding.py", "bits & 0xFFFF", "bits & 0x7FFF"),
        ("dualadam/torch/eager.py", "rows[:, None] * width", "rows[:, None]"),
    ],
    ("tests/torch_backend/test_catch_up.py", "numba or history"): [
        ("dualadam/spec/catch_up.py", "rows[0] * keep**0.5", "rows[0] * keep"),
        ("kernels/cpu/catch_up.py", "min(now - last[0], AGES - 1)", "min(now - last[0], 1)"),
    ],
    (TORCH, "numba"): [
        (
            "kernels/cpu/workers.py",
            "range(start + 1, start + BLOCK)",
            "range(start + 2, start + BLOCK)",
        ),
        ("kernels/cpu/workers.py", "i // BLOCK * width", "i // BLOCK"),
        ("kernels/cpu/rows.py", "rows[-1].pointer), I32(1))", "rows[-1].pointer), I32(2))"),
        ("kernels/cpu/rows.py", "builder.mul(row, row_stride)", "builder.mul(row, I64(1))"),
    ],
    (TORCH, "interpreter and (duplicate or stride or own_steps)"): [
        ("kernels/gpu/programs.py", "entry += 1", "entry += 2"),
        ("kernels/gpu/programs.py", "tail_start, stop, SHAPE", "tail_start + 1, stop, SHAPE"),
        ("kernels/gpu/rows.py", "other=0) + 1", "other=0) + 2"),
        ("kernels/gpu/rows.py", "row * SHAPE.row_strides[i]", "row * SHAPE.width"),
    ],
    (KERAS, "textbook"): [
        ("dualadam/tf/gradients.py", "unsorted_segment_sum(values", "unsorted_segment_max(values"),
        ("dualadam/tf/gradients.py", "tf.gather(values, order)", "values"),
        ("dualadam/tf/base.py", "(self.iterations) + 1", "(self.iterations) + 2"),
    ],
    ("tests/parity/test_kit.py", "reference"): [
        ("dualadam/reference.py", "np.add.at(", "np.maximum.at("),
    ],
}


def caught(copy: pathlib.Path, tests: str, selection: str) -> bool:
    env = os.environ | {"TRITON_INTERPRET": str(int("interpreter" in selection))}
    command = [sys.executable, "-m", "pytest", "-xq", tests, "-k", selection]
    status = subprocess.run(command, cwd=copy, env=env, capture_output=True).returncode
    return status == 1 or status < 0  # a wrong offset may crash the process before a test fails


def main() -> int:
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = pathlib.Path(folder, "checkout")
        shutil.copytree(
            ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__")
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
