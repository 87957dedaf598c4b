"""The start of a run, new or resumed, in the order in which it happens.

`check_start` reads and checks, and writes nothing but the lock. A dry run ends there. `open_run` goes on to the
model's weights. train.py then builds its model and optimizer, and `begin` makes the first writes.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from configurator import InputError, Settings, built_in_task, short_errors
from engine.memory import out_of_memory_advice, tune_allocator
from engine.ranks import Ranks, Report, data_parallel, joined
from harness import checkpoint, code, resume, upgrade
from harness.estimate import plan_for, require_room
from harness.files import checksum
from harness.grading import has_text_prompts, load_grader
from harness.loop import Loop, review_best
from harness.origin import at_one_commit, find_origin
from harness.prompts import make_prompts
from harness.run import LOADING, Run, keep_apart
from harness.runfolder import RunFolder
from harness.sets import Sets, fingerprint, new_sets, resumed_sets
from harness.settings import RunConfig, as_flag, check_method
from harness.signals import lasting_output
from model import Model


def check_start(
    settings: Settings,
    train_globals: dict[str, Any],
    folder: RunFolder,
    ranks: Ranks,
    report: Report,
    shared_sets: Sets | None = None,
) -> Run:
    """All ranks call this. New runs on the same data can pass `shared_sets`, so that it is read only once."""
    if settings.data == "arithmetic":
        flags = [as_flag(name, getattr(settings, name)) for name in built_in_task()]
        report(f"the built-in task, with {' '.join(flags)}")

    # 1. Import the reward, and take the checksums of the code.
    grader = load_grader(settings)
    this_code = code.training_code(grader.files, train_globals)

    # 2. Read config.json. `stored` is empty unless the folder holds a run that has trained, whose settings must match.
    stored = ranks.first(folder.read)
    resume.check_same_settings(folder, stored, settings, grader)
    if stored and not settings.scored_by:
        settings.scored_by = stored["scored_by"]

    # 3. Read the problems: a stored run's from its folder, and a new run's from their sources.
    if stored:
        stored = ranks.first(lambda: upgrade.with_code_and_commit(stored, this_code, checksum(grader.files)))
        resume.check_same_code(folder, stored, settings, this_code)
        stored, kept = upgrade.open_sets(folder.path, stored, settings.data, settings.eval_data, report)
        sets = resumed_sets(kept, settings, report)
    else:
        sets = shared_sets or new_sets(settings, report)
    grader.text_completions = has_text_prompts(sets.training.problems)

    # 4. Lock the folder, so that no other run can change it from here on.
    ranks.first(folder.require_writable if settings.dry_run else folder.claim)

    # 5. Fetch the model's config and tokenizer, and make the prompts.
    origin = find_origin(ranks.first(lambda: at_one_commit(settings.model, stored)), settings.transformers_layers)
    if origin.checkpoints:
        report(f"note: a resume will need {settings.model}, which its run may prune; eval.py --export makes a copy")
    prompts = make_prompts(sets.training.problems, sets.benchmarks(settings.eval_limit), origin, settings, report)
    model_record = resume.describe_model(origin, prompts.chat)
    resume.check_same_description(folder, stored, model_record)

    # 6. Find the newest checkpoint that is whole, and note what this command changes from there on.
    step, saved = ranks.first(lambda: resume.find_step(folder, settings, report))
    scored = [prompt.problem for benchmark in prompts.benchmarks.values() for prompt in benchmark]
    config: RunConfig = {
        "format": upgrade.FORMAT,
        "version": code.VERSION,
        "run_id": ranks.first(lambda: folder.config.get("run_id", uuid.uuid4().hex)),
        "changes": [],
        **vars(settings),
        **model_record,
        "own_head": stored["own_head"] if saved else origin.own_head,  # a checkpoint may have no head of its own
        "data_crc32": sets.training.source["problems_crc32"],
        "eval_data_crc32": fingerprint(scored, with_rows=bool(settings.reward)),
        "sets": sets.record(),
        "text_completions": grader.text_completions,
        "reward_crc32": checksum(grader.files),
        "code": this_code.checksums,
        "scoring_code": code.scoring_code(grader.files).checksums,
        "code_copy": code.copy_name(this_code),
        "working_dir": str(Path.cwd()),
    }
    if saved:
        config["changes"] = resume.changes(stored, config, step, this_code, report)
    origin.own_head = config["own_head"]
    return Run(settings, ranks, folder, stored, config, this_code, grader, sets, origin, prompts, step, saved)


@contextmanager
def open_run(settings: Settings, train_globals: dict[str, Any]) -> Iterator[Run]:
    """An OSError during a start is the user's to fix, so it gets no traceback."""
    tune_allocator(settings.device)
    with (
        lasting_output(),
        joined(settings.timeout_minutes, settings.device) as ranks,
        RunFolder(Path(settings.out_dir)) as folder,
    ):
        with short_errors(OSError):
            check_method(settings, ranks.size, ranks.say)
            run = check_start(settings, train_globals, folder, ranks, ranks.say)
            _load(run)
        yield run


def _load(run: Run) -> None:
    ranks = run.ranks
    if not all(ranks.gather(run.folder.path.is_dir())):
        raise InputError(f"--out_dir={run.folder.path} must be on a file system that all nodes share")

    # 7. Check that the model fits, download its weights, and check that they are the stored run's.
    if not run.finished:
        ranks.each(lambda: require_room(plan_for(run.settings, run.origin, ranks, run.prompts.longest)))
    ranks.each(lambda: run.origin.source)
    run.config["model_crc32"] = ranks.first(lambda: checksum(run.origin.files()))
    resume.check_same_weights(run.folder, run.stored, run.config["model_crc32"])

    # 8. All checks have passed. The folder of an earlier release is upgraded now.
    if run.stored:
        ranks.first(lambda: upgrade.save(run.folder.path, run.stored, run.sets))

    # 9. Take up the run's state, and score best/ again if later steps will be scored in another way.
    run.state = checkpoint.load_state(run.checkpoint, ranks.device)
    run.grader.state.global_step = run.step
    run.grader.state.max_steps = run.settings.max_steps
    if run.settings.validation and not run.finished:
        review_best(run)


@short_errors(OSError)
def begin(run: Run, decoder: Model, reference: Model | None, optimizer: Optimizer) -> Loop:
    ranks = run.ranks

    # 10. Load the checkpoint's weights and the optimizer's state.
    keep_apart(reference)
    with out_of_memory_advice(*LOADING):
        policy = data_parallel(decoder, ranks.size)
        if run.checkpoint:
            checkpoint.load(run.checkpoint, decoder, optimizer)

    # 11. Write any new problems, the copy of our code and config.json. Cut from the logs the steps that come again.
    first_step = run.step + 1 if run.step else 0  # without a checkpoint, the evaluation of step 0 comes again too
    ranks.first(lambda: run.sets.write(run.folder.path))
    run.sets.unwritten.clear()
    ranks.first(lambda: code.keep_copy(run.code, run.folder.path))
    ranks.first(lambda: run.folder.begin(run.config, first_step))
    _announce(run)
    rows = ranks.first(run.folder.metrics)
    return run.folder.enter_context(Loop(run, policy, decoder, reference, optimizer, rows))


def _announce(run: Run) -> None:
    settings = run.settings
    ranks = run.ranks
    method = settings.algo
    if settings.bicc:
        method += " + BiCC"
    if settings.rcc:
        method += " + RCC"
    ranks.say(f"{settings.model}: {method} on {len(run.problems)} problems, {ranks.size} x {ranks.device.type}")
    if run.checkpoint:
        ranks.say(f"resuming from {run.checkpoint}")
    if settings.eval_every and not run.prompts.benchmarks:
        ranks.say("no --eval_data was given, so nothing is evaluated")
