"""Sampled answers get their rewards and verdicts, from the built-in verifier and the user's own functions."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from statistics import fmean
from types import SimpleNamespace
from typing import Any, NamedTuple

from engine.chat import Chat, Problem, Prompt, stop_strings
from engine.ranks import Ranks
from harness.custom_rewards import (
    SIGNATURES,
    VERIFIER,
    Call,
    Caller,
    RewardFunction,
    RewardLogs,
    Term,
    load_functions,
    reward_terms,
    trl_arguments,
)
from reward import is_correct
from rollout import RIGHT, Graded, Group, Score

# What one function says of one answer: its "reward", perhaps "right", and further parts. None if it does not apply.
_Result = dict[str, float] | None

FIRST_STEPS = 5  # that training watches, after a start or a resume


class Response(NamedTuple):
    problem: Problem
    response: str
    finished: bool
    ids: list[int]
    completion: str | None = None  # the response without special tokens, for TRL's signature; None if it is the same


def has_text_prompts(problems: Sequence[Problem]) -> bool:
    """Whether TRL would give this data's completions as text. Otherwise they are lists of messages."""
    return isinstance(problems[0].row.get("prompt"), str)


class Grader:
    def __init__(self, spec: str = "", strict: bool = True) -> None:
        """`spec` is as --reward, and empty for the built-in verifier."""
        self.name = spec or VERIFIER
        self.strict = strict
        self._terms = reward_terms(spec)
        self._names = _log_names(self._terms)
        self._functions = load_functions(self._terms)
        self._caller = Caller()
        self.is_custom = any(self._functions)
        self.files = list(dict.fromkeys(function.file for function in self._functions if function and function.file))
        self.file = self.files[0] if self.files else None

        self.state = SimpleNamespace(global_step=1, max_steps=1)  # what a TRL reward gets as trainer_state
        self.text_completions: bool | None = None  # one format for a whole run; if not set, the first answers choose
        self.hidden_stops: list[str] = []  # the stop strings that are taken out of the responses
        self.warned: set[str] = set()  # the warnings that have been given

    @classmethod
    def from_settings(cls, settings: dict[str, Any], report: Callable[[str], None] = print) -> "Grader":
        """The grader of train.py's or eval.py's settings. `report` is warned of a reward that --stop may defeat."""
        grader = cls(settings["reward"], settings["strict"])
        if not settings["keep_stop"]:
            grader.hidden_stops = stop_strings(settings["stop"])
        for stop in grader.hidden_stops:
            for file in grader.files:
                if stop.strip() and stop.strip().encode() in file.read_bytes():
                    report(f"warning: {file} mentions {stop!r}, but rewards see that only with --keep_stop=true")
        return grader

    def reward(self, response: str, finished: bool, problem: Problem) -> float:
        """The reward of one text, and 0 if no function applies."""
        (score,) = self.scores([Response(problem, response, finished, [])])
        return score.reward or 0.0

    def grade(self, chat: Chat, prompt: Prompt, group: Group) -> Graded:
        return self.grade_all(chat, [prompt], [group])[0]

    def grade_all(self, chat: Chat, prompts: Sequence[Prompt], groups: Sequence[Group]) -> list[Graded]:
        """All the groups are scored together, since a function in TRL's signature takes them in one call."""
        answers = [self._responses(chat, prompt, group) for prompt, group in zip(prompts, groups, strict=True)]
        scores = iter(self.scores([answer for own in answers for answer in own]))
        graded = []
        for prompt, group, own in zip(prompts, groups, answers, strict=True):
            texts = [answer.response for answer in own]
            graded.append(_graded(prompt, group, texts, list(islice(scores, len(own)))))
        return graded

    def _responses(self, chat: Chat, prompt: Prompt, group: Group) -> list[Response]:
        responses = []
        for ids, finished in zip(group.answers, group.finished, strict=True):
            completion = chat.response(prompt, ids, skip_special=True) if self.is_custom else None
            responses.append(Response(prompt.problem, chat.response(prompt, ids), finished, ids, completion))
        return responses

    def scores(self, answers: list[Response]) -> list[Score]:
        if not answers:
            return []
        if self.text_completions is None:
            self.text_completions = has_text_prompts([answers[0].problem])
        logs = RewardLogs()
        results = self._results(answers, logs)
        logged = logs.for_answers(len(answers))
        return [self._score([column[i] for column in results], logged[i]) for i in range(len(answers))]

    def interrupt(self) -> None:
        """For a signal's handler: end the reward that is running, and start no other."""
        self._caller.interrupt()

    def _results(self, answers: list[Response], logs: RewardLogs) -> list[list[_Result]]:
        """What each term says of each answer: (terms, answers)."""
        results: list[list[_Result]] = [[] for _ in self._terms]
        calls: list[Call] = []
        owners: list[int] = []  # the term of each call
        for i, (term, function) in enumerate(zip(self._terms, self._functions, strict=True)):
            if function is None:
                results[i] = [self._verify(answer) for answer in answers]
                continue
            own = self._calls(term, function, answers, logs)
            calls += own
            owners += [i] * len(own)
        for i, values in zip(owners, self._caller.run(calls), strict=True):
            results[i] += values
        return results

    def _verify(self, answer: Response) -> _Result:
        right = float(answer.finished and is_correct(answer.response, answer.problem.answer, self.strict))
        return {"reward": right, "right": right}

    def _calls(self, term: Term, function: RewardFunction, answers: list[Response], logs: RewardLogs) -> list[Call]:
        """A call for each answer, or in TRL's signature one for all."""
        flag = f"--reward={term.source}:{term.name}"
        if not function.batched:
            return [Call(flag, _where([a]), partial(function.call, a.response, a.problem), _read_one) for a in answers]
        problems = [a.problem for a in answers]
        completions = [a.response if a.completion is None else a.completion for a in answers]
        ids = [a.ids for a in answers]
        arguments: dict[str, Any] = trl_arguments(problems, completions, ids, bool(self.text_completions))
        arguments |= {"trainer_state": self.state, "log_metric": logs.log_metric, "log_extra": logs.log_extra}
        if function.keywords is not None:
            arguments = {name: value for name, value in arguments.items() if name in function.keywords}
        return [Call(flag, _where(answers), partial(function.call, **arguments), partial(_read_batch, len(answers)))]

    def _score(self, results: list[_Result], logged: dict[str, Any]) -> Score:
        """The reward is the weighted sum of the functions that apply."""
        weighted = []
        parts = dict(logged)
        values: dict[str, float | None] = {}
        for name, term, result in zip(self._names, self._terms, results, strict=True):
            if result is None:
                values[name] = None
                continue
            weighted.append(term.weight * result["reward"])
            values[name] = result["reward"]
            if len(self._terms) > 1:
                parts[name] = result["reward"]
            for part, value in result.items():
                if part not in ("reward", "right"):
                    parts[part] = value
                if part != "reward" and term.source:  # the verifier's verdict only repeats its reward
                    values[f"{name}[{part!r}]"] = value
        return Score(sum(weighted) if weighted else None, self._verdict(results), parts, values)

    def _verdict(self, results: list[_Result]) -> bool:
        """The first verdict that a function gives. Failing that, the first value decides."""
        given = {name: result for name, result in zip(self._names, results, strict=True) if result is not None}
        for result in given.values():
            if "right" in result:
                return result["right"] >= RIGHT
        first = self._names[0]
        if not given:
            self._warn_once("no function applies to some answers, so they have no reward and are not trained on")
            return False
        name = next(iter(given))
        if name != first:
            self._warn_once(f"{first} does not apply to some answers, so {name} gives the verdict")
        return given[name]["reward"] >= RIGHT

    def _warn_once(self, warning: str) -> None:
        if warning not in self.warned:
            self.warned.add(warning)
            print(f"warning: --reward: {warning}", flush=True)


def _graded(prompt: Prompt, group: Group, responses: list[str], scores: list[Score]) -> Graded:
    known = [score.reward for score in scores if score.reward is not None]
    filler = fmean(known) if known else 0.0
    return Graded(
        prompt,
        group,
        responses,
        rewards=[filler if score.reward is None else score.reward for score in scores],
        verdicts=[score.right for score in scores],
        parts=[score.parts for score in scores],
        missing=frozenset(i for i, score in enumerate(scores) if score.reward is None),
        scores=scores,
    )


def _log_names(terms: list[Term]) -> list[str]:
    """The functions' names. Those that share one are told apart by their position."""
    names = [term.name for term in terms]
    return [f"{name}{position}" if names.count(name) > 1 else name for position, name in enumerate(names, 1)]


def _where(answers: list[Response]) -> str:
    problem = answers[0].problem
    where = f"{problem.source} ({problem.question[:80]!r})"
    if len(answers) > 1:
        where += f" and {len(answers) - 1} more"
    return where


def _read_one(returned: Any) -> list[_Result]:
    """What f(response, problem) returned. None is refused here, since it is most often a forgotten `return`."""
    if isinstance(returned, list):
        raise TypeError(f"it returned a list for one answer; {SIGNATURES}")
    return [_checked(returned)]


def _read_batch(count: int, returned: Any) -> list[_Result]:
    """What a function in TRL's signature returned. As there, None and NaN mean that it does not apply."""
    if isinstance(returned, str | Mapping) or not isinstance(returned, Iterable):
        raise TypeError(f"it returned {returned!r:.200}, not a value for each completion")
    values = list(returned)
    if len(values) != count:
        raise TypeError(f"it returned {len(values)} values for {count} completions")
    return [None if value is None or _is_nan(value) else _checked(value) for value in values]


def _is_nan(value: Any) -> bool:
    return hasattr(value, "__float__") and math.isnan(value)


def _checked(value: Any) -> dict[str, float]:
    result = value if isinstance(value, dict) else {"reward": value}
    if "reward" not in result or not all(hasattr(x, "__float__") and math.isfinite(x) for x in result.values()):
        raise TypeError(f'it returned {value!r}, not a finite number or a dict of those with a "reward"')
    return {str(key): float(x) for key, x in result.items()}


class ConstantRewards:
    """Watches the first steps of training, or one evaluation. All ranks must make the same `after_` calls."""

    def __init__(self, grader: Grader, ranks: Ranks) -> None:
        self._grader = grader
        self._ranks = ranks
        self._values: dict[str, list[float | None]] = defaultdict(list)  # of each function and part, on this rank
        self._rewards: list[float | None] = []
        self._steps = 0

    def add(self, scores: Iterable[Score]) -> None:
        if self._steps >= FIRST_STEPS:
            return
        for score in scores:
            self._rewards.append(score.reward)
            for name, value in score.values.items():
                self._values[name].append(value)

    def after_step(self, last: bool) -> None:
        self._steps += 1
        if self._steps == FIRST_STEPS or (last and self._steps < FIRST_STEPS):
            self._warn("of the first steps")

    def after_evaluation(self, name: str) -> None:
        self._warn(f"to {name}")
        rewards = self._on_all_ranks(self._rewards)
        if missing := rewards.count(None):
            self._ranks.say(f"warning: {missing} of {len(rewards)} answers to {name} got no reward, and count as wrong")

    def _on_all_ranks(self, own: list[float | None]) -> list[float | None]:
        return [value for part in self._ranks.gather(own) for value in part]

    def _warn(self, which_answers: str) -> None:
        grader = self._grader
        if not grader.is_custom:
            return
        names = {name for own in self._ranks.gather(list(self._values)) for name in own}
        for name in sorted(names):
            values = self._on_all_ranks(self._values[name])
            given = [value for value in values if value is not None]
            if len(values) < 2 or len(set(given)) > 1:
                continue
            found = f"{given[0]:g} for all {len(given)}" if given else f"None for all {len(values)}"
            warning = (
                f"warning: --reward: {name} was constant, {found} answers {which_answers}. "
                "Check it against the logged answers"
            )
            if grader.hidden_stops:
                warning += f"; it does not see the stop string {grader.hidden_stops[0]!r} without --keep_stop=true"
            if warning not in grader.warned:  # a run evaluates the same set many times
                grader.warned.add(warning)
                self._ranks.say(warning)
