"""A run's problems as prompts of one model: which of them fit, and the length that the model is loaded for."""

from dataclasses import dataclass

from bicc import context_budget
from configurator import InputError, Settings
from data.problems import Benchmarks, some_sources
from engine.chat import CONTROL_TOKEN, Chat, Problem, Prompt
from engine.ranks import Report
from harness.origin import Origin

_MEASURED = 64  # prompts that are tokenised to find the longest, since all of a large set would take minutes


@dataclass(frozen=True)
class Prompts:
    chat: Chat
    problems: list[Problem]  # to train on: those whose prompts fit. Each is tokenised when a step needs it.
    benchmarks: dict[str, list[Prompt]]
    longest: int  # tokens in the longest training prompt, among those with the most text
    length: int  # tokens that the model is loaded for


def make_prompts(
    problems: list[Problem], benchmarks: Benchmarks, origin: Origin, settings: Settings, report: Report
) -> Prompts:
    chat = Chat(origin.config_folder, settings.thinking, settings.stop, settings.keep_stop, settings.raw_prompts)
    problems = training_problems(problems, chat, settings.max_prompt_tokens, report)
    prompts = benchmark_prompts(benchmarks, chat, report)
    length = _model_length(origin, chat, problems, prompts, settings)
    by_size = sorted(problems, key=lambda problem: len(_text(problem).encode()))
    longest = max(chat.prompt_length(problem) for problem in by_size[-_MEASURED:])
    if settings.bicc:
        shortest = chat.prompt_length(by_size[0])
        _report_capped_context(settings, origin.config(length).window, shortest, longest, report)
    return Prompts(chat, problems, prompts, longest, length)


def training_problems(problems: list[Problem], chat: Chat, max_prompt_tokens: int, report: Report) -> list[Problem]:
    """The problems whose prompts fit. A prompt that is too long is left out, and never truncated."""
    _report_special_tokens(problems, chat, report)
    kept = []
    too_long = []
    for problem in problems:
        if chat.prompt_length(problem, at_least=max_prompt_tokens) > max_prompt_tokens:
            too_long.append(problem)
        else:
            kept.append(problem)
    if not kept:
        raise InputError(f"every prompt is longer than --max_prompt_tokens={max_prompt_tokens}")
    if too_long:
        where = some_sources(too_long)
        report(f"left out {len(too_long)} prompts over --max_prompt_tokens={max_prompt_tokens} ({where})")
    return kept


def benchmark_prompts(benchmarks: Benchmarks, chat: Chat, report: Report) -> dict[str, list[Prompt]]:
    prompts = {}
    for name, problems in benchmarks.items():
        _report_special_tokens(problems, chat, report)
        prompts[name] = [chat.prompt(problem) for problem in problems]
    return prompts


def _report_special_tokens(problems: list[Problem], chat: Chat, report: Report) -> None:
    """A problem may spell a control token, of this model or of another, which Chat keeps as text."""
    found = []
    example = ""
    for problem in problems:
        text = _text(problem)
        if not problem.frame and (token := chat.control_tokens.search(text) or CONTROL_TOKEN.search(text)):
            found.append(problem)
            example = example or token[0]
    if found:
        report(
            f"{len(found)} prompts hold a special token such as {example}, which stays plain text; "
            f"--raw_prompts sends prompts as they are written ({some_sources(found)})"
        )


def _text(problem: Problem) -> str:
    if not problem.history:
        return problem.question
    return " ".join([problem.question, *(turn["content"] for turn in problem.history)])


def _model_length(
    origin: Origin, chat: Chat, problems: list[Problem], benchmarks: dict[str, list[Prompt]], settings: Settings
) -> int:
    """A length that covers every prompt with its answer. It chooses the rope table of a model that has two."""
    max_new_tokens = settings.max_new_tokens
    # All prompts up to this length give the same model, so they need not be tokenised.
    harmless = origin.config().window - max_new_tokens
    in_training = harmless
    if settings.max_prompt_tokens > harmless:
        in_training = max(chat.prompt_length(problem, harmless) for problem in problems)
    longest = in_training
    for prompts in benchmarks.values():
        longest = max(longest, *(len(prompt.ids) for prompt in prompts))
    if origin.config(longest + max_new_tokens) != origin.config(in_training + max_new_tokens):
        raise InputError(
            f"a prompt of {longest} tokens in --eval_data would switch all of training to the model's long "
            "rope table, or to its sliding window; score that set with eval.py, or lower --max_new_tokens"
        )
    return longest + max_new_tokens


def _report_capped_context(settings: Settings, window: int, shortest: int, longest: int, report: Report) -> None:
    """A context gets only the part of the window that the prompt and the longest answer leave."""
    share = settings.context_share
    max_new_tokens = settings.max_new_tokens
    if longest + max_new_tokens + context_budget(share, longest, max_new_tokens) <= window:
        return
    least = (window - longest - max_new_tokens) / window
    most = min(share, (window - shortest - max_new_tokens) / window)
    report(
        f"warning: the model's window of {window} tokens caps --context_share={share}: contexts get at most "
        f"{most:.0%} with the shortest prompt, and {least:.0%} with the longest. A lower --max_new_tokens leaves more"
    )
