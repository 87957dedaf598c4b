"""Sampled answers get their rewards and verdicts, from the built-in verifier and the user's own functions."""

import ast
import inspect
import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from configurator import InputError, Settings
from data.problems import NAMED
from engine.chat import Chat, Problem, stop_strings
from engine.ranks import Ranks, Report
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

_RIGHT = 0.5  # a value that stands in for a verdict counts as right from here up
_NOT_THE_PROBLEM = {"completions", "completion_ids", "trainer_state", "log_metric", "log_extra"}  # in TRL's signature

# What one function says of one answer: its "reward", perhaps "right", and further parts. None if it does not apply.
_Result = dict[str, float] | None
Values = dict[str, float | None]  # of each function and each of its parts, for one answer and before the weights


class Verdict(NamedTuple):
    grader: str  # the function that gave it
    right: bool | None  # None if that function does not apply to the answer
    values: Values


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
    def __init__(self, spec: str = "", strict: bool = True, scored_by: str = "") -> None:
        """The arguments are as --reward, --strict and --scored_by."""
        self.name = spec or VERIFIER
        self.strict = strict
        self._terms = reward_terms(spec)
        self._names = _log_names(self._terms)
        self._functions = load_functions(self._terms)
        self._caller = Caller()
        self.is_custom = any(self._functions)
        self.files = list(dict.fromkeys(function.file for function in self._functions if function and function.file))

        self._chosen = [i for i, term in enumerate(self._terms) if scored_by in (self._names[i], term.label)]
        if scored_by and not self._chosen:
            raise InputError(
                f"--scored_by must be a function of --reward ({', '.join(self._names)}), not {scored_by!r}"
            )
        # Only these functions can know whether an answer is right.
        self._checkers = [i for i, function in enumerate(self._functions) if function and _reads_problem(function)]

        self.state = SimpleNamespace(global_step=1, max_steps=1)  # what a TRL reward gets as trainer_state
        self.text_completions: bool | None = None  # one format for a whole run; if not set, the first answers choose
        self.hidden_stops: list[str] = []  # the stop strings that are taken out of the responses
        self._warned: set[str] = set()  # the warnings that have been given

    @classmethod
    def from_settings(cls, settings: Settings) -> "Grader":
        """The grader of train.py's or eval.py's settings."""
        grader = cls(settings.reward, settings.strict, settings.scored_by)
        if not settings.keep_stop:
            grader.hidden_stops = stop_strings(settings.stop)
        return grader

    def grade(self, groups: Sequence[Group]) -> list[Values]:
        """For training: set each answer's reward, verdict and parts. Returns what the functions said of each."""
        problems = [group.prompt.problem for group in groups for _ in group.answers]
        answers = [answer for group in groups for answer in group.answers]
        values = []
        for answer, results in zip(answers, self._call_all(problems, answers), strict=True):
            values.append(self._set_reward(answer, results))
            answer.right = self._training_verdict(results)
        return values

    def score(self, set_name: str, problems: list[Problem], answers: list[Answer]) -> list[Verdict]:
        """For an evaluation of this set: set each answer's reward, and return the verdicts that its scores count."""
        verdicts = []
        for problem, answer, results in zip(problems, answers, self._call_all(problems, answers), strict=True):
            values = self._set_reward(answer, results)
            judge = self._judge(set_name, problem, results)
            result = self._verify(problem, answer) if judge is None else results[judge]
            grader = VERIFIER if judge is None else self._terms[judge].label
            verdicts.append(Verdict(grader, _is_right(result) if result else None, values))
        return verdicts

    def _training_verdict(self, results: list[_Result]) -> bool:
        """The first verdict that a function gives. Failing that, the first value decides."""
        given = [i for i, result in enumerate(results) if result]
        if explicit := _with_verdict(results):
            return _is_right(results[explicit[0]])
        if not given:
            self.warn_once("no function applies to some answers, so they have no reward and are not trained on")
            return False
        if given[0] > 0:
            stand_in = self._names[given[0]]
            self.warn_once(f"{self._names[0]} does not apply to some answers, so {stand_in} gives the verdict")
        return _is_right(results[given[0]])

    def _judge(self, set_name: str, problem: Problem, results: list[_Result]) -> int | None:
        """The index of the function whose verdict a score counts, or None for the verifier."""
        if explicit := self._chosen or _with_verdict(results):
            return explicit[0]
        benchmark, _, _ = set_name.partition("@")
        if benchmark in NAMED and problem.answer:
            return None
        # A sum's first function may be a format reward, which would count every tidy answer as right.
        if len(results) > 1 and not self._checkers and problem.answer:
            return None
        candidates = self._checkers or range(len(results))
        applying = [i for i in candidates if results[i]]
        return (applying or candidates)[0]

    def _call_all(self, problems: list[Problem], answers: list[Answer]) -> list[list[_Result]]:
        """What each function says of each answer: (answers, functions). In TRL's signature, that is one call."""
        if not answers:
            return []
        if self.text_completions is None:
            self.text_completions = has_text_prompts(problems)
        logs = RewardLogs()
        by_function: list[list[_Result]] = [[] for _ in self._terms]
        calls: list[Call] = []
        owners: list[int] = []  # the function of each call
        for i, (term, function) in enumerate(zip(self._terms, self._functions, strict=True)):
            if function is None:
                by_function[i] = list(map(self._verify, problems, answers))
                continue
            own = self._calls(f"--reward={term.label}", function, problems, answers, logs)
            calls += own
            owners += [i] * len(own)
        for i, results in zip(owners, self._caller.run(calls), strict=True):
            by_function[i] += results
        for answer, logged in zip(answers, logs.for_answers(len(answers)), strict=True):
            answer.parts = logged
        return [list(results) for results in zip(*by_function, strict=True)]

    def _verify(self, problem: Problem, answer: Answer) -> _Result:
        golds = (problem.answer, *problem.alternatives)
        right = float(not answer.truncated and any(is_correct(answer.text, gold, self.strict) for gold in golds))
        return {"reward": right, "right": right}

    def _calls(
        self, flag: str, function: RewardFunction, problems: list[Problem], answers: list[Answer], logs: RewardLogs
    ) -> list[Call]:
        if not function.batched:
            return [
                Call(flag, _where([problem]), partial(function.call, answer.text, problem), _read_one)
                for problem, answer in zip(problems, answers, strict=True)
            ]
        completions = [answer.plain_text for answer in answers]
        ids = [answer.tokens for answer in answers]
        arguments: dict[str, Any] = trl_arguments(problems, completions, ids, bool(self.text_completions))
        arguments |= {"trainer_state": self.state, "log_metric": logs.log_metric, "log_extra": logs.log_extra}
        if function.keywords is not None:
            arguments = {name: value for name, value in arguments.items() if name in function.keywords}
        return [Call(flag, _where(problems), partial(function.call, **arguments), partial(_read_batch, len(answers)))]

    def _set_reward(self, answer: Answer, results: list[_Result]) -> Values:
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
        return values

    def warn_once(self, warning: str, report: Report = print) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            report(f"warning: --reward: {warning}")


def _with_verdict(results: list[_Result]) -> list[int]:
    return [i for i, result in enumerate(results) if result and "right" in result]


def _is_right(result: _Result) -> bool:
    return result is not None and result.get("right", result["reward"]) >= _RIGHT


def _reads_problem(function: RewardFunction) -> bool:
    """Whether its code uses an argument that tells of the problem. If not, it cannot know that an answer is right."""
    call: Any = function.call
    if not inspect.isroutine(call):
        call = getattr(call, "forward", call.__call__)
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(call)))
    except (OSError, TypeError, SyntaxError):  # without its source, it may read anything
        return True
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    parameters = list(inspect.signature(call).parameters)
    if function.batched:
        return bool(used & (set(parameters) - _NOT_THE_PROBLEM))
    return bool(used & set(parameters[1:] or parameters))  # a lone parameter is *args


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


def warn_of_constants(grader: Grader, answers: list[Values], which_answers: str, ranks: Ranks) -> None:
    """Name each function or part that has one value for all answers. Every rank calls this, with its own answers."""
    if not grader.is_custom:
        return
    counts_of: dict[str, Counter[float | None]] = defaultdict(Counter)
    for seen in ranks.gather(Counter(pair for values in answers for pair in values.items())):
        for (name, value), count in seen.items():
            counts_of[name][value] += count
    for name, counts in sorted(counts_of.items()):
        given = [value for value in counts if value is not None]
        if counts.total() < 2 or len(given) > 1:
            continue
        found = f"{given[0]:g} for all {counts[given[0]]}" if given else f"None for all {counts[None]}"
        warning = f"{name} was constant, {found} answers {which_answers}. Check it against the logged answers"
        if grader.hidden_stops:
            warning += f"; it does not see the stop string {grader.hidden_stops[0]!r} without --keep_stop=true"
        grader.warn_once(warning, ranks.say)  # a run evaluates the same set many times
