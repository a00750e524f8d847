"""`trial` leaves the user's files as they were."""

import os

import pytest

from dualadam.trial.journal import Journal
from tests.conftest import run_python
from tests.trial.scripts import AGREES, old_file


@pytest.mark.slow
@pytest.mark.parametrize(
    "save",
    [
        "torch.save(model.state_dict(), 'out/model')",
        "import pickle; pickle.dump(model, open('out/model', 'wb'))",
        "torch.save(model, 'draft'); os.replace('draft', 'out/model')",
        "import shutil; shutil.rmtree('out')",
        "import h5py; h5py.File('out/model', 'w')",
    ],
)
def test_a_finished_model_is_not_overwritten(save, trial, tmp_path):
    finished = old_file(tmp_path / "out/model")
    result = trial(f"for _ in range(3): step()\n{save}")
    assert finished.read_text() == "finished"
    assert result.returncode == 0
    assert f"before the script could save over {finished}" in result.stdout


@pytest.mark.slow
def test_a_script_that_saves_before_its_first_step_is_stopped(trial, tmp_path):
    finished = old_file(tmp_path / "model.pt")
    result = trial("torch.save(model, 'model.pt'); step()")
    assert (result.returncode, finished.read_text()) == (2, "finished")
    assert "before its first step" in result.stderr


@pytest.mark.slow
def test_a_script_that_clears_its_output_and_resumes_leaves_the_files_as_they_were(trial, tmp_path):
    finished = old_file(tmp_path / "out/model")
    result = trial("""
        import shutil
        shutil.rmtree("out")
        assert not os.path.exists("checkpoints")
        while True:
            step()
            os.makedirs("checkpoints", exist_ok=True)
            torch.save(model[1], "checkpoints/last.pt")
    """)
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, AGREES)
    assert finished.read_text() == "finished"
    assert sorted(os.listdir(tmp_path)) == ["out", "train.py"]


def files_in(folder):
    paths = (x for x in folder.rglob("*") if x.is_file())
    return {x.relative_to(folder).as_posix(): (x.read_text(), x.stat().st_mtime) for x in paths}


@pytest.fixture
def guarded(tmp_path):
    """Runs code under the guard alone, which is quick, and then undoes its changes."""
    own = tmp_path / "trial/run"
    own.mkdir(parents=True)

    def run(code, has_stepped):
        result = run_python(f"""
            import os, shutil, time
            from dualadam.trial import findings, saving
            os.chdir({str(tmp_path / "work")!r})
            request = findings.Request({str(own)!r}, 1, 0, time.time() - 60)
            def end(path):
                print(path, flush=True)
                os._exit(0)
            saving.guard(request, lambda: {has_stepped}, end)
            {code}
        """)
        Journal(str(own)).undo()
        return result.stdout.strip()

    (tmp_path / "work").mkdir()
    old_file(tmp_path / "work/out/model")
    return run


@pytest.mark.parametrize("has_stepped", [False, True])
@pytest.mark.parametrize(
    "code",
    [
        "open('out/model', 'w').close()",
        "os.remove('out/model')",
        "shutil.rmtree('out')",
        "os.replace('out/model', 'out/model.bak')",
        "shutil.move('out', 'out.bak')",
        "os.rename('out', 'out.bak'); shutil.rmtree('out.bak')",
        "open('draft', 'w').close(); os.replace('draft', 'out/model')",
    ],
)
def test_an_old_file_is_put_back_or_ends_the_run(code, has_stepped, guarded, tmp_path):
    ended_at = guarded(code, has_stepped)
    assert ended_at == (str(tmp_path / "work/out/model") if has_stepped else "")
    assert files_in(tmp_path / "work") == {"out/model": ("finished", 0)}


@pytest.mark.parametrize(
    ("code", "has_stepped", "left"),
    [
        ("open('data', 'w').close()", False, {"data"}),
        ("open('last', 'w').close()", True, set()),
        ("os.mkdir('a'); open('a/last', 'w').close(); os.rename('a', 'b')", True, set()),
        ("os.mkdir('.cache'); open('.cache/kernel', 'w').close()", True, {".cache/kernel"}),
        ("os.mkdir('.saved'); open('.saved/last', 'w').close()", True, set()),
        ("shutil.copy2('out/model', 'copy'); os.remove('copy')", True, set()),
        ("os.chdir('out'); os.mkdir('a'); open('a/model', 'w'); shutil.rmtree('a')", True, set()),
    ],
)
def test_which_new_files_stay(code, has_stepped, left, guarded, tmp_path):
    assert not guarded(code, has_stepped)
    assert set(files_in(tmp_path / "work")) == {"out/model", *left}


@pytest.mark.parametrize("loss", ["open('out/model', 'w')", "os.rename('out/model', 'log.1')"])
@pytest.mark.parametrize("in_a_later_run", [False, True])
def test_an_old_file_that_has_grown_is_still_old(loss, in_a_later_run, guarded, tmp_path):
    append = "print(file=open('out/model', 'a'), flush=True)"
    if in_a_later_run:
        guarded(append, True)
    assert guarded(loss if in_a_later_run else f"{append}; {loss}", True).endswith("out/model")
    assert (tmp_path / "work/out/model").read_text() == "finished\n"


@pytest.mark.slow
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_table_in_an_old_file_is_not_trained_there(is_shared, guarded, tmp_path):
    code = f"import torch; torch.from_file('out/model', shared={is_shared}, size=2).zero_()"
    assert bool(guarded(code, False)) == is_shared
    assert files_in(tmp_path / "work") == {"out/model": ("finished", 0)}


@pytest.mark.slow
def test_runs_that_are_stopped_at_different_steps_are_no_real_difference(trial, tmp_path):
    old_file(tmp_path / "model.pt")
    result = trial("""
        for _ in range(2 if os.environ.get("DUALADAM") == "off" else 3):
            step()
        torch.save(model, "model.pt")
    """)
    assert result.returncode == 2
    assert "ended at different steps" in result.stderr


@pytest.mark.slow
def test_a_checkpoint_manager_does_not_delete_a_finished_checkpoint(guarded, tmp_path):
    old_file(tmp_path / "work/out/ckpt-9.index")
    state = old_file(tmp_path / "work/out/checkpoint")
    state.write_text('model_checkpoint_path: "ckpt-9"\nall_model_checkpoint_paths: "ckpt-9"\n')
    os.utime(state, (0, 0))
    before = files_in(tmp_path / "work")
    manager = "tf.train.CheckpointManager(tf.train.Checkpoint(), 'out', max_to_keep=1)"
    assert guarded(f"import tensorflow as tf; {manager}.save()", has_stepped=True) == str(state)
    assert files_in(tmp_path / "work") == before
