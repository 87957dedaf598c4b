"""Sampled answers get their rewards and verdicts, from the built-in verifier and the user's own functions.

The reward is the weighted sum of all functions. The verdict, right or wrong, comes from one of them. It sets BiCC's
sides in training, and the scores of an evaluation count it.
"""

import math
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
    RewardError,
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


def load_grader(settings: Settings) -> "Grader":
    """This imports the functions of --reward."""
    terms = reward_terms(settings.reward)
    if settings.scored_by and not functions_named(settings.scored_by, terms):
        names = ", ".join(log_names(terms))
        raise InputError(f"--scored_by must be a function of --reward ({names}), not {settings.scored_by!r}")
    return Grader(settings, terms, load_functions(terms))


def functions_named(scored_by: str, terms: list[Term]) -> list[int]:
    """The positions of the terms that have this name in the logs, or are spelled so in --reward."""
    names = log_names(terms)
    return [i for i, term in enumerate(terms) if scored_by in (names[i], term.label)]


class Grader:
    def __init__(self, settings: Settings, terms: list[Term], functions: list[RewardFunction | None]) -> None:
        """`settings` are train.py's or eval.py's. Each term has its function, or None if it is the verifier."""
        self.settings = settings
        self.name = settings.reward or VERIFIER
        self.is_custom = any(functions)
        self.files = list(dict.fromkeys(function.file for function in functions if function and function.file))
        self.state = SimpleNamespace(global_step=1, max_steps=1)  # what a TRL reward gets as trainer_state
        self.text_completions: bool | None = None  # one format for a whole run; if not set, the first answers choose
        self._terms = terms
        self._names = log_names(terms)
        self._functions = functions
        self._caller = Caller()
        self._applied: set[int] = set()  # the functions that have returned a value so far
        self._returned_right: set[int] = set()  # those that have returned a verdict of their own
        self._warned: set[str] = set()  # the warnings that have been given

    @property
    def may_need_scored_by(self) -> bool:
        return len(self._terms) > 1 and all(self._functions) and not self.settings.scored_by

    def grade(self, groups: Sequence[Group]) -> list[Values]:
        """For training: set each answer's reward, verdict and parts. Returns what the functions said of each."""
        problems = [group.prompt.problem for group in groups for _ in group.answers]
        answers = [answer for group in groups for answer in group.answers]
        verdicts = self.score("", problems, answers)
        for answer, verdict in zip(answers, verdicts, strict=True):
            answer.right = bool(verdict.right)
            if not answer.rewarded:
                self.warn_once("no function applies to some answers, so they have no reward and are not trained on")
            elif verdict.right is None:
                self.warn_once(f"{verdict.grader} gives the verdict, so answers that it does not apply to are wrong")
        return [verdict.values for verdict in verdicts]

    def score(self, set_name: str, problems: list[Problem], answers: list[Answer]) -> list[Verdict]:
        """Set each answer's reward, and return its verdict. On a named benchmark, that is always the verifier's."""
        by_answer = self._call_all(problems, answers)
        for results in by_answer:
            self._applied |= {i for i, result in enumerate(results) if result}
            self._returned_right |= {i for i, result in enumerate(results) if result and "right" in result}
        benchmark, _, _ = set_name.partition("@")
        verdicts = []
        for problem, answer, results in zip(problems, answers, by_answer, strict=True):
            values = self._set_reward(answer, results)
            if self.is_custom and benchmark in NAMED and problem.answer:
                grader = VERIFIER
                result = self._verify(problem, answer)
            else:
                judge = self._judge()
                grader = self._terms[judge].label
                result = results[judge]
            right = result.get("right", result["reward"]) >= _RIGHT if result else None
            verdicts.append(Verdict(grader, right, values))
        return verdicts

    def _judge(self) -> int:
        """The function that --scored_by names, or else the one that returns `right`, or else the only one."""
        if self.settings.scored_by:
            return functions_named(self.settings.scored_by, self._terms)[0]
        candidates = list(range(len(self._terms)))
        if self._returned_right:  # a function that has not applied yet may return one too
            candidates = [i for i in candidates if i in self._returned_right or i not in self._applied]
        if len(candidates) > 1:
            flags = " or ".join(f"--scored_by={self._names[i]}" for i in candidates)
            raise RewardError(f"which function of --reward says whether an answer is right? Pass {flags}")
        return candidates[0]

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
        matches = (is_correct(answer.text, gold, self.settings.strict, problem.question) for gold in golds)
        right = float(not answer.truncated and any(matches))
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


def log_names(terms: list[Term]) -> list[str]:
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
        stops = stop_strings(grader.settings.stop)
        if stops and not grader.settings.keep_stop:
            warning += f"; it does not see the stop string {stops[0]!r} without --keep_stop=true"
        grader.warn_once(warning, ranks.say)  # a run evaluates the same set many times
