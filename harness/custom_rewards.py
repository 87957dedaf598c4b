"""A user's reward functions: the syntax of --reward, their signatures, what TRL would pass them, and calling them."""

import asyncio
import importlib
import importlib.util
import inspect
import os
import re
import sys
import threading
import traceback
import zlib
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

from configurator import InputError
from engine.chat import Problem
from harness.files import plain
from harness.signals import after, interruptible

VERIFIER = "verifier"  # the built-in one, in --reward
_TERM = re.compile(
    rf"(?:{VERIFIER}|(?P<source>.+?):(?P<name>\w+))"
    r"(?:\*(?P<weight>-?\d*\.?\d+(?:e-?\d\d?)?))?"
    r"(?:, *|$)"
)

SIGNATURES = "a reward is f(response, problem) for one answer, or f(prompts, completions, **kwargs) as in TRL"
_TRL_NAMES = {"prompts", "completions", "completion_ids"}
_OTHER_TRAINERS = (  # and the parameters that give their functions away
    ("verl", {"solution_str", "ground_truth"}),
    ("verl", {"solution_strs", "ground_truths"}),
    ("OpenRLHF", {"queries", "labels"}),
)

_CONCURRENT_CALLS = 64  # of async rewards, on each rank
_THREADS = min(32, (os.cpu_count() or 1) + 4)  # for asyncio.to_thread, as in Python's own pool
SLOW_SECONDS = 120.0  # after which a running reward is named in a warning


class RewardError(Exception):
    """A custom reward failed."""


# From --reward to functions


class Term(NamedTuple):
    source: str  # a file or a module's name; empty for the verifier
    name: str  # of the function
    weight: float

    @property
    def label(self) -> str:
        """As in --reward, without its weight."""
        return f"{self.source}:{self.name}" if self.source else VERIFIER


def reward_terms(spec: str) -> list[Term]:
    """The terms of a sum such as `a.py:f,verifier*0.5`. An empty spec is the verifier alone."""
    terms = []
    rest = spec or VERIFIER
    while rest:
        match = _TERM.match(rest)
        if not match:
            raise InputError(
                "--reward must be file.py:function or module:function, "
                f"or several as in `verifier,a.py:f*0.2`, not {spec!r}"
            )
        terms.append(Term(match["source"] or "", match["name"] or VERIFIER, float(match["weight"] or 1)))
        rest = rest[match.end() :]
    return terms


class RewardFunction(NamedTuple):
    call: Callable[..., Any]
    file: Path | None  # its source, if it has one
    batched: bool  # it has TRL's signature, and not f(response, problem)
    keywords: set[str] | None  # the arguments that it names; None if it takes any


def load_functions(terms: list[Term]) -> list[RewardFunction | None]:
    """One function for each term, and None for the verifier."""
    modules: dict[str, ModuleType] = {}  # each is imported once, so that its functions share a judge model
    for source in dict.fromkeys(term.source for term in terms if term.source):
        try:
            modules[source] = _import_source(source)
        except (Exception, SystemExit) as error:
            raise InputError(f"--reward: importing {source} failed: {_describe(error)}") from error
    return [_function(modules[term.source], term) if term.source else None for term in terms]


def _function(module: ModuleType, term: Term) -> RewardFunction:
    call = getattr(module, term.name, None)
    if not callable(call):
        raise InputError(f"--reward: {term.source} has no function {term.name!r}")
    source_file = term.source if term.source.endswith(".py") else getattr(module, "__file__", None)
    file = Path(source_file) if source_file else None
    try:
        signature = inspect.signature(call.forward if isinstance(call, nn.Module) else call)
    except ValueError:  # a compiled function may not tell its parameters
        return RewardFunction(call, file, batched=False, keywords=None)
    takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    keywords = None if takes_any_keyword else set(signature.parameters)
    return RewardFunction(call, file, _is_batched(term.name, signature, takes_any_keyword), keywords)


def _is_batched(name: str, signature: inspect.Signature, takes_any_keyword: bool) -> bool:
    """TRL calls by keyword, so its functions show in their parameters' names. Other signatures are refused."""
    names = list(signature.parameters)
    refusal = f"--reward: {name}({', '.join(names)[:200]})"
    for trainer, telltale in _OTHER_TRAINERS:
        if telltale <= set(names) and "completions" not in names:
            raise InputError(f"{refusal} has {trainer}'s signature, but {SIGNATURES}; call it from one of those")
    if "input_ids" in names:
        raise InputError(f"{refusal} is a model that takes tokens, but {SIGNATURES}; call it from one of those")

    names_trl = bool(_TRL_NAMES & set(names))
    takes_two = _takes_two_arguments(signature)
    if takes_any_keyword:
        return names_trl or not takes_two
    if takes_two and not set(names[:2]) <= _TRL_NAMES:  # such as f(completions, problem), which TRL could not call
        return False
    if names_trl:
        return True
    raise InputError(f"{refusal} cannot be called: {SIGNATURES}")


def _takes_two_arguments(signature: inspect.Signature) -> bool:
    try:
        signature.bind("response", "problem")
    except TypeError:
        return False
    return True


# Importing a user's file or module, so that the workers which it spawns can import it too. A file outside any package
# is imported from a package that stands for its folder. So it can have any name, even that of a module which is
# already imported, and `from . import data` gives it the data.py beside it.


def _import_source(source: str) -> ModuleType:
    """`source` is the path of a .py file, or a module's name."""
    if not source.endswith(".py"):
        _add_to_path(Path.cwd())
        return importlib.import_module(source)
    file = Path(source).resolve()
    if (file.parent / "__init__.py").is_file():
        return _import_from_package(file)
    return _import_lone_file(file)


def _import_lone_file(file: Path) -> ModuleType:
    _add_to_path(file.parent, Path.cwd())
    name = f"{_package_for(str(file.parent))}.{file.stem.replace('.', '_')}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader  # as for any .py file
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


def _import_from_package(file: Path) -> ModuleType:
    """Under its dotted name, as in open_r1.rewards, unless another package has taken that."""
    top = file.parent
    while top.parent != top and (top.parent / "__init__.py").is_file():
        top = top.parent
    _add_to_path(file.parent, top.parent, Path.cwd())
    name = ".".join(file.relative_to(top.parent).with_suffix("").parts).removesuffix(".__init__")
    found = importlib.util.find_spec(top.name)
    if not (found and found.origin and Path(found.origin).resolve().parent == top):
        name = f"{_package_for(str(top.parent))}.{name}"
    return importlib.import_module(name)


def _add_to_path(*folders: Path) -> None:
    """At the end, so that a user's code.py or datasets.py hides nothing from torch and transformers."""
    for folder in folders:
        if str(folder) not in sys.path:
            sys.path.append(str(folder))


def _package_for(folder: str) -> str:
    """The name of the package that stands for this folder. It can be imported from then on."""
    name = f"{__name__}.f{zlib.crc32(ascii(folder).encode()):08x}"
    spec = ModuleSpec(name, loader=None)
    spec.submodule_search_locations = [folder]
    sys.modules.setdefault(name, importlib.util.module_from_spec(spec))
    return name


# A spawned worker inherits sys.path, and imports this file on its way to a name from _package_for.
for _folder in sys.path:
    _package_for(_folder)


# What a function in TRL's signature is given


def trl_arguments(
    problems: list[Problem], completions: list[str], ids: list[list[int]], as_text: bool
) -> dict[str, list[Any]]:
    """One entry for each answer in every list. Prompts and completions are text, or else lists of messages."""
    rows = [{"answer": problem.answer} | problem.row for problem in problems]
    arguments: dict[str, list[Any]] = {}
    for row in rows:
        for column in row:
            if column not in arguments and column not in ("prompt", "completion"):  # TRL keeps these two back
                arguments[column] = [other.get(column) for other in rows]
    if as_text:
        arguments["prompts"] = [_prompt_text(problem) for problem in problems]
        arguments["completions"] = list(completions)
    else:
        arguments["prompts"] = [_prompt_messages(problem) for problem in problems]
        arguments["completions"] = [[{"role": "assistant", "content": text}] for text in completions]
    arguments["completion_ids"] = [list(answer) for answer in ids]
    return arguments


def _prompt_text(problem: Problem) -> str:
    before, after = problem.frame or ("", "")
    return before + problem.question + after


def _prompt_messages(problem: Problem) -> list[dict[str, str]]:
    history = [dict(turn) for turn in problem.history]  # a copy, so that a reward cannot edit later prompts
    return [*history, {"role": "user", "content": problem.question}]


class RewardLogs:
    """What the functions log about one batch of answers."""

    def __init__(self) -> None:
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._columns: dict[str, list[Any]] = defaultdict(list)

    def log_metric(self, name: str, value: float) -> None:
        self._metrics[name].append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        """As in TRL, a second call adds to the column, so a function may log one answer at a time."""
        self._columns[column].extend(plain(value) for value in values)

    def for_answers(self, count: int) -> list[dict[str, Any]]:
        """Each answer's entry of every column, and the mean of every metric."""
        means = {name: plain(sum(values) / len(values)) for name, values in self._metrics.items()}
        logged = [dict(means) for _ in range(count)]
        for column, values in self._columns.items():
            for entries, value in zip(logged, values, strict=False):  # a fault in a log must not stop a run
                entries[column] = value
        return logged


# Calling them


class Call(NamedTuple):
    reward: str  # as in --reward=file.py:function, for messages
    where: str  # the problem, for messages
    start: Callable[[], Any]  # returns the function's result, or an awaitable of it
    read: Callable[[Any], Any]  # checks and converts that result


class Caller:
    def __init__(self) -> None:
        self._runner = asyncio.Runner()  # one loop for the whole run, since a judge's client is bound to it
        self._threads = _DaemonThreads()

    def run(self, calls: list[Call]) -> list[Any]:
        """Each call's result. Plain functions run in turn, and then all the async ones together."""
        results: dict[int, Any] = {}
        waiting: dict[int, Awaitable[Any]] = {}
        try:
            for i, call in enumerate(calls):
                with interruptible(), _watching(call):  # a reward may hang, so a run that must stop waits for none
                    result = call.start()
                    if inspect.isawaitable(result):
                        waiting[i] = result
                    else:
                        results[i] = call.read(result)
            if waiting:
                with interruptible():
                    results |= self._await_all(calls, waiting)
        finally:
            for awaitable in waiting.values():
                if inspect.iscoroutine(awaitable) and inspect.getcoroutinestate(awaitable) == inspect.CORO_CREATED:
                    awaitable.close()  # or Python would warn of each one that a failure left unstarted
        return [results[i] for i in range(len(calls))]

    def _await_all(self, calls: list[Call], waiting: dict[int, Awaitable[Any]]) -> dict[int, Any]:
        slots = asyncio.Semaphore(_CONCURRENT_CALLS)

        async def result(i: int) -> Any:
            async with slots:
                with _watching(calls[i]):
                    return calls[i].read(await waiting[i])

        loop = self._runner.get_loop()
        loop.set_default_executor(self._threads)
        tasks = {loop.create_task(result(i)): i for i in waiting}
        try:
            done, _ = loop.run_until_complete(asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION))
        finally:  # after a failure or a signal, the other calls are not needed
            for task in tasks:
                task.cancel()
            loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
        return {tasks[task]: task.result() for task in done}  # this raises the error of a call that failed


@contextmanager
def _watching(call: Call) -> Iterator[None]:
    """Turn the call's failure into a RewardError, and warn if it takes long."""
    warning = f"warning: {call.reward} has been running for {SLOW_SECONDS:.0f} s on {call.where}"
    timer = after(SLOW_SECONDS, lambda: print(warning, file=sys.stderr, flush=True))
    try:
        yield
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        raise RewardError(f"{call.reward} failed on {call.where}: {_describe(error)}") from error
    finally:
        timer.cancel()


class _DaemonThreads(ThreadPoolExecutor):
    """Runs asyncio.to_thread. Python waits for the usual pool's threads as it exits, even for one that hangs."""

    def __init__(self) -> None:
        super().__init__()
        self._slots = threading.Semaphore(_THREADS)

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def work() -> None:
            with self._slots:
                try:
                    if future.set_running_or_notify_cancel():
                        future.set_result(function(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        return future


def _describe(error: BaseException) -> str:
    """The error, and its traceback without our frames and importlib's. It is text, so that it can reach every rank."""
    theirs = []
    for frame in traceback.extract_tb(error.__traceback__):
        if Path(frame.filename).parent != Path(__file__).parent and "importlib" not in frame.filename:
            theirs.append(frame)
    text = f"{type(error).__name__}: {error}"
    if theirs:
        text += "\nTraceback (most recent call last):\n" + "".join(traceback.format_list(theirs))
    return text
