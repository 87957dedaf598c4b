"""What a resume compares: the settings, the reward and the model, also after new commits on the hub."""

import json
import math
import shutil
import zlib
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import pytest
from mock_hub import hub  # noqa: F401
from safetensors.torch import load_file, save_file
from tiny import BEST, ROOT, flags, log, weights, write_model
from transformers import AutoTokenizer

import eval as evaluation
import train
from engine.chat import Chat
from harness import resume
from harness.settings import DESCRIPTION, train_defaults
from pretrained.loading import read_config

SMALL = dict(prompts_per_step=2, max_new_tokens=4)


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "d.csv"
    path.write_text("question,answer\n" + "".join(f"{n}?,{n}\n" for n in range(6)))
    return path


@pytest.fixture
def go(data, tmp_path):
    def train_to(step, model, out="out", **changes):
        train.main(flags(model, tmp_path / out, **SMALL | dict(data=data, max_steps=step) | changes))
        return json.loads((tmp_path / out / "config.json").read_text())

    return train_to


@contextmanager
def edited_config(out):
    config = json.loads((out / "config.json").read_text())
    yield config
    (out / "config.json").write_text(json.dumps(config))


def as_released(config):
    """Take out what the first release did not record."""
    config["format"] = 1
    for name in ("model_record", "sets", "text_completions", "working_dir", "keep_stop", "transformers_layers"):
        del config[name]
    del config["version"], config["code"], config["scoring_code"], config["code_copy"]


def test_a_run_that_lacks_a_setting_had_its_default(tiny, go, tmp_path):
    go(1, tiny)
    with edited_config(tmp_path / "out") as config:
        del config["dapo_rounds"]
    with pytest.raises(SystemExit, match="--dapo_rounds was 3 and is now 1"):
        go(2, tiny, dapo_rounds=1)
    assert go(2, tiny)["dapo_rounds"] == 3
    assert train_defaults() == {name: getattr(train, name) for name in train_defaults()}


def test_a_changed_reading_of_the_model_is_told_from_a_changed_file(tiny, go, tmp_path, monkeypatch, capsys):
    source = shutil.copytree(tiny, tmp_path / "m")
    go(1, source)
    plain = resume.describe_config
    monkeypatch.setattr(resume, "describe_config", lambda folder: plain(folder) | {"newly read": 1})
    [change] = go(2, source)["changes"]
    assert change["after_step"] == 1 and "now read differently" in change["why"] in capsys.readouterr().out
    assert go(3, source)["changes"] == [change]
    (source / "generation_config.json").unlink()
    with pytest.raises(SystemExit, match="config or tokenizer has other contents"):
        go(4, source)


def test_a_released_run_goes_on_with_the_tokenizer_read_as_it_is(go, tmp_path):
    """For Qwen2, AutoTokenizer adds a token that tokenizer.json lacks. The released checksum is spelled out here."""
    source = write_model(tmp_path / "m", "qwen2")
    go(1, source)
    tokenizer, described = AutoTokenizer.from_pretrained(source), asdict(read_config(source))
    described |= {"tied": None, "rope_freqs": [f"{x:.3g}" for x in described["rope_freqs"]]}
    stop_ids = sorted({tokenizer.eos_token_id, *Chat(source).eos_ids})
    parts = described, tokenizer.chat_template, sorted(tokenizer.get_vocab().items()), stop_ids
    with edited_config(tmp_path / "out") as config:
        as_released(config)
        config["model's config or tokenizer_crc32"] = zlib.crc32(json.dumps(parts).encode())
    assert [change["setting"] for change in go(2, source)["changes"]] == ["version", DESCRIPTION]


def with_a_comment_in_the_template(model):
    files = {path.name: path.read_bytes() for path in model.iterdir()}
    return files | {"chat_template.jinja": files["chat_template.jinja"] + b"{# new #}"}


def test_a_run_resumes_from_its_commits(tiny, go, data, tmp_path, hub):  # noqa: F811
    first = hub.commit("me/model", tiny, tag="v1")
    hub.commit("me/set", {"d.csv": data.read_bytes()}, kind="dataset")
    options = dict(data="hf://me/set/d.csv", lora_rank=2)
    go(1, "me/model", **options)
    second = hub.commit("me/model", with_a_comment_in_the_template(tiny))
    hub.commit("me/set", {"d.csv": b"question,answer\nother,1\n"}, kind="dataset")
    with pytest.raises(SystemExit, match="config or tokenizer has other contents"):
        go(2, f"me/model@{second}", **options)
    config = go(2, "me/model", **options)
    assert config["model_record"]["commit"] == first and config["changes"] == []
    assert json.loads((tmp_path / "out/adapter/adapter_config.json").read_text())["revision"] == first

    go(2, "me/model@v1", "unbroken", lora_rank=2)
    hub.go_offline()
    assert go(2, "me/model", **options) == config
    assert weights(tmp_path / "out") == weights(tmp_path / "unbroken")
    evaluation.main([f"--model={tmp_path}/out/checkpoints/step-000002", f"--export={tmp_path}/x"])
    assert (tmp_path / "x/chat_template.jinja").read_bytes() == (tiny / "chat_template.jinja").read_bytes()


def test_a_run_that_recorded_no_commit_finds_it_in_the_cache_or_is_told_to_name_it(tiny, go, tmp_path, hub):  # noqa: F811
    first = hub.commit("me/model", tiny)
    go(1, "me/model")
    with edited_config(tmp_path / "out") as config:
        as_released(config)
    shutil.copytree(tmp_path / "out", tmp_path / "copy")
    hub.commit("me/model", with_a_comment_in_the_template(tiny))
    assert go(2, "me/model")["model_record"]["commit"] == first

    shutil.rmtree(next(Path(hub.env["HF_HOME"]).rglob(f"snapshots/{first}")))
    hub.commit("me/model", write_model(tmp_path / "retrained", seed=1, tie_word_embeddings=True))
    with pytest.raises(SystemExit, match="name@revision"):
        go(2, "me/model", "copy")
    go(2, f"me/model@{first}", "copy")
    assert log(tmp_path / "copy") == log(tmp_path / "out")


@pytest.mark.parametrize("case", ["as written", "released", "moved"])
def test_a_lora_checkpoint_finds_its_base_from_any_folder(tiny, data, tmp_path, monkeypatch, case):
    project = tmp_path / "project"
    shutil.copytree(tiny, project / "base")
    monkeypatch.chdir(project)
    out = tmp_path / "out" if case == "as written" else "runs/a"
    train.main(flags("base", out, **SMALL, data=data, lora_rank=2, max_steps=1))
    monkeypatch.chdir(ROOT)
    if case == "released":
        with edited_config(project / out) as config:
            as_released(config)
    if case == "moved":
        project = project.rename(tmp_path / "elsewhere")
    evaluation.main([f"--model={project / out}/checkpoints/step-000001", f"--export={tmp_path}/x/model"])
    assert weights(tmp_path / "x") == weights(project / out)


def test_evaluation_may_change_on_resuming_and_the_rate_when_asked(tiny, out):
    changes = BEST | dict(max_steps=6, eval_samples=3, eval_data="arithmetic-validation", lr=0.002)
    with pytest.raises(SystemExit, match="--lr was 0.01.*--change_lr"):
        train.main(flags(tiny, out, **changes))
    train.main(flags(tiny, out, **changes, change_lr=True))
    assert (log(out)[-1]["lr"], log(out)[-1]["eval/arithmetic-validation/samples"]) == (0.002, 3)
    recorded = json.loads((out / "config.json").read_text())["changes"]
    assert {"after_step": 5, "setting": "lr", "from": 0.01, "to": 0.002} in recorded and len(recorded) == 3


def test_the_decay_does_not_jump_when_a_run_is_extended(tiny, tmp_path):
    for steps in (3, 7):
        train.main(flags(tiny, tmp_path, max_steps=steps, warmup_steps=2, decay_steps=4, lr=1e-3, max_new_tokens=2))
    cosine = [0.1 + 0.9 * math.cos(math.pi * k / 8) ** 2 for k in range(5)]
    assert [1e3 * row["lr"] for row in log(tmp_path)] == pytest.approx([0.5, *cosine, 0.1])


def test_a_resume_compares_the_model_and_the_reward_by_content(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = shutil.copytree(tiny, tmp_path / "m")
    shutil.copy(ROOT / "tests/rewards.py", "c.py")
    for steps, spec in enumerate(("c.py:coin", "./c.py:coin", f"{ROOT}/tests/rewards.py:coin"), 1):
        train.main(flags(source, "out", reward=spec, max_steps=steps))
    with pytest.raises(SystemExit, match="--reward was"):
        train.main(flags(source, "out", reward="c.py:rare", max_steps=4))
    for name, old, new in (("chat_template.jinja", "assistant", "bot"), ("config.json", "{", '{"rope_theta": 500,')):
        text = (source / name).read_text()
        (source / name).write_text(text.replace(old, new, 1))
        with pytest.raises(SystemExit, match="config or tokenizer has other contents"):
            train.main(flags(source, "out", max_steps=4))
        (source / name).write_text(text)


@pytest.mark.parametrize("text", ['{"format": 1}', '{"format": "pt", "run_id": 3}', '["format", "run_id"]', "{"])
def test_a_foreign_config_is_no_run(tiny, tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(SystemExit, match="not from a run"):
        train.main(flags(tiny, tmp_path))


def test_a_run_that_tied_a_differing_head_goes_on_tied(tiny, go, tmp_path):
    """Its config.json has no own_head, and its checkpoint no second table."""
    source = shutil.copytree(tiny, tmp_path / "m")
    go(1, tiny)
    tensors = load_file(source / "model.safetensors")
    save_file(tensors | {"lm_head.weight": -tensors["model.embed_tokens.weight"]}, source / "model.safetensors")
    with edited_config(tmp_path / "out") as config:
        as_released(config)
        del config["own_head"]
        config["model_crc32"] = zlib.crc32((source / "model.safetensors").read_bytes())
    go(2, source)
    go(3, source)
    go(3, tiny, "unbroken")
    assert weights(tmp_path / "out") == weights(tmp_path / "unbroken")
    assert log(tmp_path / "out") == log(tmp_path / "unbroken")
