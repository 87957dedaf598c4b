"""Sampled answers get their rewards and verdicts, from the built-in verifier and the user's own functions."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from engine.chat import Chat, Problem, stop_strings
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
from rollout import Answer, Group

# What one function says of one answer: its "reward", perhaps "right", and further parts. None if it does not apply.
_Result = dict[str, float] | None

FIRST_STEPS = 5  # that training watches, after a start or a resume


RIGHT = 0.5  # where no function gives a verdict, the first one's value counts as right from here up
Values = dict[str, float | None]  # of each function and each of its parts, for one answer and before the weights
_Asked = tuple[Problem, Answer]


def decode_answers(chat: Chat, groups: Sequence[Group]) -> None:
    """Give each answer the text that rewards read."""
    for group in groups:
        for answer in group.answers:
            answer.text = chat.response(group.prompt, answer.tokens)
            answer.plain_text = chat.response(group.prompt, answer.tokens, skip_special=True)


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

    def grade(self, groups: Sequence[Group]) -> list[Values]:
        """Set each answer's reward, verdict and parts from its text. Returns what the functions said of each.

        All the groups are graded together, since a function in TRL's signature takes them in one call.
        """
        answers = [(group.prompt.problem, answer) for group in groups for answer in group.answers]
        if not answers:
            return []
        if self.text_completions is None:
            self.text_completions = has_text_prompts([groups[0].prompt.problem])
        logs = RewardLogs()
        results = self._results(answers, logs)
        logged = logs.for_answers(len(answers))
        values = []
        for i, (_, answer) in enumerate(answers):
            answer.parts = logged[i]
            values.append(self._score(answer, [column[i] for column in results]))
        return values

    def interrupt(self) -> None:
        """For a signal's handler: end the reward that is running, and start no other."""
        self._caller.interrupt()

    def _results(self, answers: list[_Asked], logs: RewardLogs) -> list[list[_Result]]:
        """What each term says of each answer: (terms, answers)."""
        results: list[list[_Result]] = [[] for _ in self._terms]
        calls: list[Call] = []
        owners: list[int] = []  # the term of each call
        for i, (term, function) in enumerate(zip(self._terms, self._functions, strict=True)):
            if function is None:
                results[i] = [self._verify(problem, answer) for problem, answer in answers]
                continue
            own = self._calls(term, function, answers, logs)
            calls += own
            owners += [i] * len(own)
        for i, values in zip(owners, self._caller.run(calls), strict=True):
            results[i] += values
        return results

    def _verify(self, problem: Problem, answer: Answer) -> _Result:
        right = float(not answer.truncated and is_correct(answer.text, problem.answer, self.strict))
        return {"reward": right, "right": right}

    def _calls(self, term: Term, function: RewardFunction, answers: list[_Asked], logs: RewardLogs) -> list[Call]:
        """A call for each answer, or in TRL's signature one for all."""
        flag = f"--reward={term.source}:{term.name}"
        if not function.batched:
            return [
                Call(flag, _where([problem]), partial(function.call, answer.text, problem), _read_one)
                for problem, answer in answers
            ]
        problems = [problem for problem, _ in answers]
        completions = [answer.plain_text for _, answer in answers]
        ids = [answer.tokens for _, answer in answers]
        arguments: dict[str, Any] = trl_arguments(problems, completions, ids, bool(self.text_completions))
        arguments |= {"trainer_state": self.state, "log_metric": logs.log_metric, "log_extra": logs.log_extra}
        if function.keywords is not None:
            arguments = {name: value for name, value in arguments.items() if name in function.keywords}
        return [Call(flag, _where(problems), partial(function.call, **arguments), partial(_read_batch, len(answers)))]

    def _score(self, answer: Answer, results: list[_Result]) -> Values:
        """The reward is the weighted sum of the functions that apply."""
        weighted = []
        values: Values = {}
        for name, term, result in zip(self._names, self._terms, results, strict=True):
            if result is None:
                values[name] = None
                continue
            weighted.append(term.weight * result["reward"])
            values[name] = result["reward"]
            if len(self._terms) > 1:
                answer.parts[name] = result["reward"]
            for part, value in result.items():
                if part not in ("reward", "right"):
                    answer.parts[part] = value
                if part != "reward" and term.source:  # the verifier's verdict only repeats its reward
                    values[f"{name}[{part!r}]"] = value
        answer.rewarded = bool(weighted)
        answer.reward = float(sum(weighted))
        answer.right = self._verdict(results)
        return values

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


def _log_names(terms: list[Term]) -> list[str]:
    """The functions' names. Those that share one are told apart by their position."""
    names = [term.name for term in terms]
    return [f"{name}{position}" if names.count(name) > 1 else name for position, name in enumerate(names, 1)]


def _where(problems: list[Problem]) -> str:
    problem = problems[0]
    where = f"{problem.source} ({problem.question[:80]!r})"
    if len(problems) > 1:
        where += f" and {len(problems) - 1} more"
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
        self._steps = 0

    def add(self, answers: Iterable[Values]) -> None:
        if self._steps >= FIRST_STEPS:
            return
        for values in answers:
            for name, value in values.items():
                self._values[name].append(value)

    def after_step(self, last: bool) -> None:
        self._steps += 1
        if self._steps == FIRST_STEPS or (last and self._steps < FIRST_STEPS):
            self._warn("of the first steps")

    def after_evaluation(self, name: str) -> None:
        self._warn(f"to {name}")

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
