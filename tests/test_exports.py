"""A run exports its models whole, and replaces no file of a user's."""

import os
import shutil

import pytest
from tiny import BEST, contents, flags, log, oracle, weights

import eval as evaluation
import train
from harness.files import atomic


def test_a_checkpoint_is_a_model_and_can_be_exported(tiny, out, tmp_path):
    train.main(flags(tiny, tmp_path / "two", **BEST | dict(max_steps=2)))
    shutil.rmtree(out / "model")
    evaluation.main([f"--model={out}/checkpoints/step-000002", f"--export={tmp_path}/x/model"])
    assert weights(tmp_path / "x") == weights(tmp_path / "two")
    for name, model in (("a", out / "checkpoints/step-000002"), ("b", tmp_path / "x/model")):
        train.main(flags(model, tmp_path / name))
    assert weights(tmp_path / "a") == weights(tmp_path / "b")
    with pytest.raises(SystemExit, match="new or empty folder"):
        evaluation.main([f"--model={tiny}", f"--export={tmp_path}/x"])
    with pytest.raises(SystemExit, match="must lie in its run's folder"):
        train.main(flags(shutil.copytree(out / "checkpoints/step-000002", tmp_path / "moved"), tmp_path / "c"))


def test_a_deleted_model_is_exported_again(tiny, finished, out):
    shutil.rmtree(out / "model")
    train.main(flags(tiny, out, **BEST))
    assert weights(out) == weights(finished) and log(out) == log(finished) and oracle(out / "model")


@pytest.mark.parametrize("steps", [2, 3])
def test_overflowed_weights_are_neither_saved_nor_exported(tiny, tmp_path, steps):
    train.main(flags(tiny, tmp_path, max_steps=1))
    before = contents(tmp_path / "checkpoints"), weights(tmp_path)
    with pytest.raises(SystemExit, match="overflowed"):
        train.main(flags(tiny, tmp_path, max_steps=steps, lr=1e38, change_lr=True, save_every=steps - 2))
    assert (contents(tmp_path / "checkpoints"), weights(tmp_path)) == before


@pytest.mark.parametrize(
    "name", ["best/tokenizer.json", "best/run.json", "model/run.json", "adapter/run.json", "best_adapter/run.json"]
)
def test_a_users_lone_file_is_not_replaced(tiny, out, tmp_path, name):
    """model/ is refused in a new folder whatever it holds, so that case starts from a finished run."""
    folder = out if name.startswith("model") else tmp_path / "new"
    shutil.rmtree(out / "model")
    (folder / name).parent.mkdir(parents=True)
    (folder / name).write_text("mine")
    with pytest.raises(SystemExit, match=f"{name} is not from this run"):
        train.main(flags(tiny, folder, **BEST, lora_rank=0 if folder == out else 2))
    assert (folder / name).read_text() == "mine"


@pytest.mark.parametrize("emptied", [False, True])
@pytest.mark.parametrize("name", ["model", "best"])
def test_another_model_in_the_runs_place_is_not_replaced(tiny, out, name, emptied):
    if emptied:
        shutil.rmtree(out / name)
    shutil.copytree(tiny, out / name, dirs_exist_ok=True)
    before = contents(out)
    with pytest.raises(SystemExit, match="not from this run"):
        train.main(flags(tiny, out, **BEST | dict(max_steps=6)))
    assert contents(out) == before


@pytest.mark.parametrize("linked", [False, True])
def test_going_on_keeps_a_users_files(tiny, out, tmp_path, linked):
    if linked:
        (out / "model").symlink_to((out / "model").rename(tmp_path / "elsewhere"))
        (out / "checkpoints/step-000003").symlink_to((out / "checkpoints/step-000003").rename(tmp_path / "moved"))
    mine = [
        out / "model/README.md",
        out / "model/notes/config.json",
        out / "best/card.md",
        out / "checkpoints/step-000001/x",
    ]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    before = weights(out)
    train.main(flags(tiny, out, **BEST | dict(max_steps=6, keep_checkpoints=1)))
    assert [path.read_text() for path in mine] == ["mine"] * 4 and weights(out) != before
    assert (out / "model").is_symlink() == linked and not (out / "checkpoints/step-000002").exists()


def test_every_file_has_the_umasks_mode_and_a_users_keeps_its_own(tiny, tmp_path):
    mine = tmp_path / "model/notes.txt"
    before = os.umask(0o027)
    try:
        train.main(flags(tiny, tmp_path, max_steps=1, lora_rank=2))
        mine.touch(0o600)
        train.main(flags(tiny, tmp_path, max_steps=2, lora_rank=2))
    finally:
        os.umask(before)
    modes = {path: path.stat().st_mode & 0o777 for path in contents(tmp_path)}
    assert modes.pop(mine) == 0o600 and set(modes.values()) == {0o640}


def test_a_kill_between_two_renames_loses_no_file(tmp_path):
    (tmp_path / ".model.old").mkdir()
    (tmp_path / ".model.old/mine").write_text("mine")
    with atomic(tmp_path / "model") as partial:
        partial.mkdir()
    assert (tmp_path / "model/mine").read_text() == "mine"
