"""eval.py on a run's model: it finds the run, takes its settings and problems, and knows which it trained on."""

import shutil
from pathlib import Path
from statistics import fmean

import pytest
from mock_hub import hub  # noqa: F401 (a fixture)
from tiny import contents, evaluated, log, train_in_project, write_rows

import eval as evaluation

# ruff: noqa: F811

SCORED = dict(eval_data="seen.jsonl", validation=2, eval_every=1, eval_at_start=False)


def assert_as_logged(scores, run):
    """The scores, and the very responses, of the run's last evaluation."""
    logged = {key: value for key, value in log(run)[-1].items() if key.startswith("eval/")}
    again = {f"eval/{name}/{key}": value for name, its_scores in scores.items() for key, value in its_scores.items()}
    assert again.items() >= logged.items() and logged.keys() > {"eval/seen/grader", "eval/validation/pass@1"}
    for field in ("question", "response", "correct"):
        assert [row[field] for row in log(".", "e.responses")] == [r[field] for r in log(run, "last_eval.responses")]


@pytest.mark.parametrize("model", ["model", "best", "checkpoints/step-000001"])
def test_as_trained_gives_trainings_scores_and_writes_nothing_to_the_run(project, model):
    train_in_project(**SCORED)
    before = contents("out")
    scores = evaluated(f"--model=out/{model}", "--as_trained")
    assert_as_logged(scores, "out")
    assert scores["seen"]["step"] == 1 and "trained_on" not in scores["seen"]
    assert contents("out") == before


def test_as_trained_scores_the_runs_problems_and_not_the_file_that_now_has_their_name(project):
    train_in_project(**SCORED)
    shutil.copy("plain.jsonl", "seen.jsonl")
    write_rows("plain.jsonl", [{"question": f"{n} + 1?", "answer": n + 1} for n in range(9)])
    assert_as_logged(evaluated("--model=out/model", "--as_trained"), "out")


def test_a_run_that_has_moved_is_evaluated_without_its_project(project, tmp_path, monkeypatch):
    train_in_project(**SCORED)
    moved = shutil.move("out", tmp_path / "renamed")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    shutil.rmtree(project)
    assert_as_logged(evaluated("--model=../renamed/model", "--as_trained"), moved)


@pytest.mark.parametrize("project_moves", [False, True])
def test_from_another_folder_as_trained_finds_the_runs_reward(project, tmp_path, monkeypatch, project_moves):
    train_in_project(**SCORED, reward="sums.py:boxed*0.2,sums.py:accuracy", scored_by="sums.py:accuracy")
    monkeypatch.chdir(tmp_path)
    if project_moves:
        project = project.rename(tmp_path / "elsewhere")
    scores = evaluated(f"--model={project.name}/out/model", "--as_trained")
    assert scores["seen"]["grader"].endswith("sums.py:accuracy") and scores["seen"]["changed_code"] == []
    logged = log(project / "out", "last_eval.responses")
    for field in ("response", "reward", "correct"):
        assert [row[field] for row in log(".", "e.responses")] == [row[field] for row in logged]


def test_a_flag_rewords_the_runs_own_problems(project):
    train_in_project(**SCORED, instruction="")
    Path("seen.jsonl").unlink()
    evaluated("--model=out/model", "--as_trained", "--instruction=Box it.")
    as_trained = [row["question"] for row in log("out", "last_eval.responses")]
    assert [row["question"] for row in log(".", "e.responses")] == [f"{text}\n\nBox it." for text in as_trained]


@pytest.mark.parametrize("is_of_another_run", [False, True])
def test_a_subfolder_of_a_run_is_not_taken_for_its_model(project, is_of_another_run):
    train_in_project(**SCORED)
    if is_of_another_run:
        train_in_project(**SCORED, out_dir="another", seed=1)
    shutil.copytree("another/model" if is_of_another_run else "model", "out/other")
    with pytest.raises(SystemExit, match="--as_trained needs a model that a run saved"):
        evaluated("--model=out/other", "--as_trained")
    scores = evaluated("--model=out/other", "--data=plain.jsonl", "--max_new_tokens=6")["plain"]
    assert scores["step"] is None and "trained_on" not in scores


def test_an_export_is_the_runs_model_inside_its_folder_and_gets_a_warning_outside(project, capsys):
    train_in_project(**SCORED)
    evaluation.main(["--model=out/checkpoints/step-000001", "--export=out/exports/first"])
    assert_as_logged(evaluated("--model=out/exports/first", "--as_trained"), "out")
    shutil.move("out/exports/first", "outside")
    evaluated("--model=outside", "--data=seen.jsonl", "--max_new_tokens=6")
    assert "is not in its run's folder" in capsys.readouterr().out


# The problems that the run trained on


def write_mixed_set():
    """Two problems of plain.jsonl, spaced otherwise, and then three new ones."""
    questions = {"1-0?": 1, "3-1?": 2, "21 - 20?": 1, "32 - 30?": 2, "41 - 40?": 1}
    write_rows("mixed.jsonl", [{"question": question, "answer": gold} for question, gold in questions.items()])


def shares_of_right(records):
    """Among the responses to the first two problems, and among those to the others."""
    trained_on = fmean(row["correct"] for row in records if row["problem"] < 2)
    others = fmean(row["correct"] for row in records if row["problem"] >= 2)
    assert trained_on != others
    return pytest.approx((trained_on, others))


@pytest.mark.parametrize("flag", ["--as_trained", "--max_new_tokens=6"])
@pytest.mark.parametrize("model", ["model", "checkpoints/step-000001"])
def test_any_evaluation_of_a_runs_model_scores_apart_what_it_trained_on(project, capsys, model, flag):
    train_in_project()
    Path("plain.jsonl").unlink()
    write_mixed_set()
    scores = evaluated(f"--model=out/{model}", "--data=mixed.jsonl", "--samples=8", flag)["mixed"]
    seen, unseen = scores["trained_on"], scores["not_trained_on"]
    assert (scores["problems"], seen["problems"], unseen["problems"]) == (5, 2, 3)
    assert (seen["pass@1"], unseen["pass@1"]) == shares_of_right(log(".", "e.responses"))
    assert "  not trained on " in capsys.readouterr().out

    rescored = evaluated(f"--rescore={shutil.copy('e.responses.jsonl', 'saved.jsonl')}")["mixed"]
    assert rescored == scores | {"changed_code": []}


def test_training_scores_them_apart_too(project, capsys):
    write_mixed_set()
    train_in_project(eval_data="mixed.jsonl", train_on_test=True, eval_every=1, eval_samples=8)
    last = log("out")[-1]
    apart = last["eval/mixed/trained_on"], last["eval/mixed/not_trained_on"]
    assert apart == shares_of_right(log("out", "last_eval.responses"))
    assert f"{apart[1]:.1%} on the 3 not trained on" in capsys.readouterr().out
    assert evaluated("--model=out/model", "--as_trained")["mixed"]["not_trained_on"]["pass@1"] == apart[1]


def test_problems_that_were_held_out_or_left_out_count_as_new(project):
    train_in_project(**SCORED)
    new = {row["question"] for row in log("out", "last_eval.responses")}
    evaluated("--model=out/model", "--data=plain.jsonl", "--max_new_tokens=6")
    assert {row["question"] for row in log(".", "e.responses") if not row.get("trained_on")} == new


# What else comes from the run


def test_a_reward_gets_the_format_of_its_run_and_a_constant_one_is_named(project, capsys):
    Path("r.py").write_text("def is_text(completions, **_): return [isinstance(c, str) for c in completions]")
    train_in_project(data=write_rows("text.jsonl", [{"prompt": "1 + 1?", "answer": 2}]), reward="r.py:is_text")
    Path("text.jsonl").unlink()
    assert evaluated("--model=out/model", "--as_trained", "--data=seen.jsonl")["seen"]["pass@1"] == 1
    assert "is_text was constant, 1 for all 12 answers to seen" in capsys.readouterr().out
    evaluation.main(["--rescore=e.responses.jsonl", "--reward=r.py:is_text"])
    assert log(".", "e.rescored.responses") == log(".", "e.responses")


def test_a_run_is_scored_on_the_commit_that_it_read(project, hub):
    hub.commit("me/sums", {"a.csv": b"question,answer\nHow many?,1\n"}, "dataset")
    train_in_project(eval_data="hf://me/sums/a.csv")
    hub.commit("me/sums", {"a.csv": b"question,answer\nHow many?,2\n"}, "dataset")
    for argv, gold in (
        (["--as_trained"], "1"),
        (["--as_trained", "--data=hf://me/sums/a.csv"], "1"),
        (["--max_new_tokens=2", "--data=hf://me/sums/a.csv"], "2"),
    ):
        evaluated("--model=out/model", *argv)
        assert log(".", "e.responses")[0]["gold"] == gold


def test_a_forks_sampler_can_read_a_flag_of_train_py(project, monkeypatch):
    train_in_project(dapo_rounds=7)
    seen = []
    plain = evaluation.sampling_from
    monkeypatch.setattr(evaluation, "sampling_from", lambda *args: seen.append(args[1]) or plain(*args))
    evaluated("--model=model", "--data=seen.jsonl", "--max_new_tokens=2")
    evaluated("--model=out/model", "--as_trained", "--data=seen.jsonl", "--max_new_tokens=2")
    assert [(settings.dapo_rounds, settings.max_new_tokens) for settings in seen] == [(3, 2), (7, 2)]
