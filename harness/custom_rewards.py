"""A user's reward functions: the syntax of --reward, importing them, and calling them."""

import asyncio
import importlib
import importlib.util
import inspect
import math
import os
import re
import signal
import sys
import threading
import traceback
import zlib
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

from configurator import InputError
from engine.chat import Problem

VERIFIER = "verifier"  # the built-in one, in --reward
_TERM = re.compile(
    rf"(?:{VERIFIER}|(?P<source>.+?):(?P<name>\w+))"
    r"(?:\*(?P<weight>-?\d*\.?\d+(?:e-?\d\d?)?))?"
    r"(?:, *|$)"
)

CONCURRENT_CALLS = 64  # of async rewards, on each rank
SLOW_SECONDS = 120.0  # after which a running reward is named in a warning
_REPEAT_SECONDS = 2.0  # between interruptions of a reward that has not ended
_OUR_FILES = ("grading.py", "custom_rewards.py")

SIGNATURES = "a reward is f(response, problem) for one answer, or f(prompts, completions, **kwargs) as in TRL"
_TRL_NAMES = {"prompts", "completions", "completion_ids"}
_OTHER_TRAINERS = (  # and the parameters that give their functions away
    ("verl", {"solution_str", "ground_truth"}),
    ("verl", {"solution_strs", "ground_truths"}),
    ("OpenRLHF", {"queries", "labels"}),
)

__path__: list[str] = []  # a module that has this is a package

_NOT_PASSED = ("prompt", "completion")  # TRL keeps these columns back


class Term(NamedTuple):
    source: str  # a file or a module's name; empty for the verifier
    name: str  # of the function
    weight: float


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


class RewardError(Exception):
    """A custom reward failed, or was stopped."""


class _Interrupted(BaseException):
    """Raised inside a reward that must stop. `except Exception` does not catch it."""


class Call(NamedTuple):
    reward: str  # as in --reward=file.py:function, for messages
    where: str  # the problem, for messages
    start: Callable[[], Any]  # returns the function's result, or an awaitable of it
    read: Callable[[Any], Any]  # checks and converts that result


class Caller:
    def __init__(self) -> None:
        self._runner = asyncio.Runner()  # one loop for the whole run, since a judge's client is bound to it
        self._running: list[Call] = []
        self._stopping = False

    def run(self, calls: list[Call]) -> list[Any]:
        """Each call's result. Plain functions run in turn, and then all the async ones together."""
        results: list[Any] = [None] * len(calls)
        waiting: dict[int, Awaitable[Any]] = {}
        try:
            with _ctrl_c_gets_through():
                for i, call in enumerate(calls):
                    with self._watching(call):
                        result = call.start()
                        if inspect.isawaitable(result):
                            waiting[i] = result
                        else:
                            results[i] = call.read(result)
                if waiting:
                    self._await_all(calls, waiting, results)
        except _Interrupted:  # in the event loop, while the rewards were waiting
            raise _stopped(self._running[0] if self._running else calls[0]) from None
        finally:
            self._running.clear()
            for awaitable in waiting.values():
                if inspect.iscoroutine(awaitable) and inspect.getcoroutinestate(awaitable) == inspect.CORO_CREATED:
                    awaitable.close()  # or Python would warn of each one that a failure left unstarted
        return results

    def _await_all(self, calls: list[Call], waiting: dict[int, Awaitable[Any]], results: list[Any]) -> None:
        """Fill in the results of the async calls. Each of a bounded number of workers awaits one at a time."""
        queue = deque(waiting.items())

        async def work() -> None:
            while queue:
                i, awaitable = queue.popleft()
                with self._watching(calls[i]):
                    results[i] = calls[i].read(await awaitable)

        loop = self._runner.get_loop()
        workers = [loop.create_task(work()) for _ in range(min(CONCURRENT_CALLS, len(waiting)))]
        try:
            done, _ = loop.run_until_complete(asyncio.wait(workers, return_when=asyncio.FIRST_EXCEPTION))
        finally:  # after a failure or a signal, the other calls are not needed
            queue.clear()
            for worker in workers:
                worker.cancel()
            loop.run_until_complete(asyncio.gather(*workers, return_exceptions=True))
        for worker in done:
            worker.result()  # raises its error, if it had one

    @contextmanager
    def _watching(self, call: Call) -> Iterator[None]:
        """Turn whatever ends the call into a RewardError, and warn if it takes long."""
        warning = f"warning: {call.reward} has been running for {SLOW_SECONDS:.0f} s on {call.where}"
        timer = threading.Timer(SLOW_SECONDS, lambda: print(warning, file=sys.stderr, flush=True))
        timer.daemon = True
        try:
            try:
                timer.start()
                self._running.append(call)
                self._raise_if_stopping()
                yield
                self._raise_if_stopping()  # a bare `except:` swallowed the interruption, so the result is not real
            finally:
                self._running = [other for other in self._running if other is not call]
                timer.cancel()
        except _Interrupted:
            raise _stopped(call) from None
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            raise RewardError(f"{call.reward} failed on {call.where}: {describe_error(error)}") from error

    def _raise_if_stopping(self) -> None:
        if self._stopping:
            raise _Interrupted

    def interrupt(self) -> None:
        """For a signal's handler. A reward may hang, so a run that must stop waits for none."""
        self._stopping = True
        if self._running:
            # The repeat has a signal of its own, since a second SIGTERM can mean "stop without saving".
            signal.signal(signal.SIGUSR2, lambda number, frame: self.interrupt())
            again = threading.Timer(_REPEAT_SECONDS, self._signal_if_running)
            again.daemon = True
            again.start()
            raise _Interrupted

    def _signal_if_running(self) -> None:
        """The reward may have caught the interruption, or be waiting for a pool's hung thread."""
        if self._running:
            os.kill(os.getpid(), signal.SIGUSR2)


def _stopped(call: Call) -> RewardError:
    return RewardError(f"a signal stopped {call.reward} on {call.where}")


@contextmanager
def _ctrl_c_gets_through() -> Iterator[None]:
    """Outside the training loop, Ctrl-C is a KeyboardInterrupt. Raise it again if a reward swallowed it."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    pressed = False

    def note(number: int, frame: object) -> None:
        nonlocal pressed
        pressed = True
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if pressed:
        raise KeyboardInterrupt


def describe_error(error: BaseException) -> str:
    """The error, and its traceback within the user's code. It is text, so that it can reach every rank."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not _is_machinery(frame.filename)]
    text = f"{type(error).__name__}: {error}"
    if theirs:
        text += "\nTraceback (most recent call last):\n" + "".join(traceback.format_list(theirs))
    return text


def _is_machinery(filename: str) -> bool:
    """Whether a frame belongs to our calling of a reward, or to Python's importing of it."""
    path = Path(filename)
    ours = path.name in _OUR_FILES and path.is_relative_to(Path(__file__).parent.parent)
    return ours or filename.startswith("<frozen") or path.parent.name == "importlib"


class RewardFunction(NamedTuple):
    call: Callable[..., Any]
    file: Path | None  # its source, if it has one
    batched: bool  # it has TRL's signature, and not f(response, problem)
    keywords: set[str] | None  # the arguments that it names; None if it takes any


def load_functions(terms: list[Term]) -> list[RewardFunction | None]:
    """One function for each term, and None for the verifier."""
    modules: dict[str, ModuleType] = {}  # each is imported once, so that its functions share a judge model
    functions: list[RewardFunction | None] = []
    for term in terms:
        if not term.source:
            functions.append(None)
            continue
        if term.source not in modules:
            modules[term.source] = _import(term.source)
        functions.append(_function(modules[term.source], term))
    return functions


def _import(source: str) -> ModuleType:
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise InputError(f"--reward: there is no file {source}")
    if not is_file and not all(part.isidentifier() for part in source.split(".")):
        raise InputError(f"--reward must be file.py:function or module:function, and {source!r} is neither")
    try:
        if is_file:
            return _import_file(Path(source).resolve())
        _add_to_path(Path.cwd())
        return importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise InputError(f"--reward: importing {source} failed: {describe_error(error)}") from error


def _add_to_path(folder: Path) -> None:
    """At the end, so that the user's files shadow none of ours."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _import_file(file: Path) -> ModuleType:
    _add_to_path(file.parent)  # as for a script, the files beside it can be imported
    if (file.parent / "__init__.py").is_file():
        return _import_from_package(file)
    package = importlib.import_module(package_for(str(file.parent)))
    name = f"{package.__name__}.{file.stem.replace('.', '_')}"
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
    _add_to_path(top.parent)
    name = ".".join(file.relative_to(top.parent).with_suffix("").parts).removesuffix(".__init__")
    found = importlib.util.find_spec(top.name)
    if not (found and found.origin and Path(found.origin).resolve().parent == top):
        name = f"{package_for(str(top.parent))}.{name}"
    return importlib.import_module(name)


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
    keywords = None if _takes_any_keyword(signature) else set(signature.parameters)
    return RewardFunction(call, file, _is_batched(term.name, signature), keywords)


def _is_batched(name: str, signature: inspect.Signature) -> bool:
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
    if _takes_any_keyword(signature):
        return names_trl or not takes_two
    if takes_two and not set(names[:2]) <= _TRL_NAMES:  # such as f(completions, problem), which TRL could not call
        return False
    if names_trl:
        return True
    raise InputError(f"{refusal} cannot be called: {SIGNATURES}")


def _takes_any_keyword(signature: inspect.Signature) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())


def _takes_two_arguments(signature: inspect.Signature) -> bool:
    try:
        signature.bind("response", "problem")
    except TypeError:
        return False
    return True


def package_for(folder: str) -> str:
    return f"{__name__}.f{zlib.crc32(ascii(folder).encode()):08x}"


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(__name__):
            return None
        for folder in sys.path:
            if name == package_for(folder):
                spec = ModuleSpec(name, loader=None, is_package=True)
                spec.submodule_search_locations = [folder]
                return spec
        return None


sys.meta_path.append(_Finder())


def trl_arguments(
    problems: list[Problem], completions: list[str], ids: list[list[int]], as_text: bool
) -> dict[str, list[Any]]:
    """One entry for each answer in every list. Prompts and completions are text, or else lists of messages."""
    rows = [{"answer": problem.answer} | problem.row for problem in problems]
    arguments: dict[str, list[Any]] = {}
    for row in rows:
        for column in row:
            if column not in arguments and column not in _NOT_PASSED:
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
        self._columns[column].extend(_plain(value) for value in values)

    def for_answers(self, count: int) -> list[dict[str, Any]]:
        """Each answer's entry of every column, and the mean of every metric."""
        means = {name: _plain(sum(values) / len(values)) for name, values in self._metrics.items()}
        logged = [dict(means) for _ in range(count)]
        for column, values in self._columns.items():
            for entries, value in zip(logged, values, strict=False):  # a fault in a log must not stop a run
                entries[column] = value
        return logged


def _plain(value: Any) -> Any:
    """A value that JSON can hold: numpy's and torch's become Python's, and a number that is not finite becomes None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
