"""A sampled group gets its rewards, from the built-in verifier or from the user's own function."""

import importlib.util
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from chat import Chat, Prompt
from configurator import InputError
from data import Problem
from reward import is_correct
from rollout import Group

RIGHT = 0.5  # a reward of this or more counts as right


class RewardError(Exception):
    """A custom reward failed on one problem."""


@dataclass
class Graded:
    prompt: Prompt
    group: Group
    responses: list[str]
    rewards: list[float]

    @property
    def right(self) -> list[bool]:
        return [reward >= RIGHT for reward in self.rewards]

    @property
    def mixed(self) -> bool:
        return any(self.right) and not all(self.right)


class Grader:
    def __init__(self, spec: str = "", strict: bool = True) -> None:
        """`spec` is file.py:function, or empty for the built-in verifier."""
        self._spec, self.strict = spec, strict
        self.file = Path(spec.rpartition(":")[0]) if spec else None
        self._custom = _load_function(spec) if spec else None

    def reward(self, response: str, finished: bool, problem: Problem) -> float:
        if self._custom is None:
            return float(finished and is_correct(response, problem.answer, self.strict))
        try:
            value = self._custom(response, problem)
            if not hasattr(value, "__float__") or not math.isfinite(value):
                raise TypeError(f"it returned {value!r}, not a finite number")
            return float(value)
        except Exception as error:
            where = f"{problem.source} ({problem.question[:80]!r})"
            raise RewardError(f"--reward={self._spec} failed on {where}: {type(error).__name__}: {error}") from error

    def grade(self, chat: Chat, prompt: Prompt, group: Group) -> Graded:
        responses = [chat.response(prompt, answer) for answer in group.answers]
        rewards = [self.reward(r, done, prompt.problem) for r, done in zip(responses, group.finished, strict=True)]
        return Graded(prompt, group, responses, rewards)


def _load_function(spec: str) -> Callable[[str, Problem], float]:
    file, _, name = spec.rpartition(":")
    module_spec = importlib.util.spec_from_file_location("_custom_reward", file)
    if module_spec is None or module_spec.loader is None:
        raise InputError(f"--reward must be file.py:function, not {spec!r}")
    if not Path(file).is_file():
        raise InputError(f"--reward: there is no file {file}")
    module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
    sys.path.append(str(Path(file).resolve().parent))  # its own helpers import, and shadow none of ours
    try:
        module_spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"--reward: importing {file} failed: {type(error).__name__}: {error}") from error
    if not callable(getattr(module, name, None)):
        raise InputError(f"--reward: {file} has no function {name!r}")
    return getattr(module, name)
