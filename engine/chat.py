"""Text to token ids and back: the chat template, where the question stands, and what ends an answer."""

import json
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bicc import question_span
from configurator import InputError

_PLAIN_FRAME = ("Problem: ", "\n\nSolution:")  # for a model that has no chat template
_NEXT_PROBLEM = ("\nProblem:", "\nProblem 2")  # with which such a model goes on to a problem of its own
_MARK = "\ue000"  # a private-use character, which stands for a message in a rendered prompt
_BREAK = "\ufdd0"  # a noncharacter, which keeps a control token as text when it is put inside its spelling
# Some templates ask for the date, and a prompt must not depend on the clock. This makes it 26 July 2024.
_FIXED_DATE = (
    "{% macro strftime_now(format) %}"
    "{{ format | replace('%d', '26') | replace('%m', '07') | replace('%b', 'Jul') | replace('%B', 'July')"
    " | replace('%Y', '2024') }}"
    "{% endmacro %}{{ '' }}"
)
_UNWRITTEN_TOKENS = 2  # a tokenizer may add a BOS and a leading space to the text
_STOP_WINDOW = 32  # tokens; the sampler looks for a stop string at least every 16
# A prompt's end that opens the reasoning, as most models, Mistral, Gemma 4 and gpt-oss spell that.
_OPENS_REASONING = re.compile(
    r"(<think>|\[THINK\]|<\|channel>(thought)?|<\|channel\|>(analysis(<\|message\|>)?)?)\s*\Z"
)
# A few words and a colon that open a line, or a usual name for the one who answers.
_LABEL = re.compile(r"\n\n?[#* ]{0,8}\w+( \w+){0,3}:| (A|Answer|Assistant|Solution):")

# The control tokens of the usual chat templates: ChatML, Llama, Phi, DeepSeek, Gemma and Mistral.
CONTROL_TOKEN = re.compile(r"<[|｜][\w▁]+[|｜]>|</?s>|<bos>|<(?:start|end)_of_turn>|\[/?INST\]")


@dataclass(frozen=True)
class Problem:
    question: str  # the last user turn as the model sees it, instruction included
    answer: str  # the gold
    row: dict[str, Any] = field(default_factory=dict, hash=False)  # the source row, for custom rewards
    history: tuple[dict[str, str], ...] = field(default=(), hash=False)  # the chat messages before the question
    source: str = ""  # such as "train.jsonl:17"
    frame: tuple[str, str] | None = None  # of a raw prompt: the text around the question, in place of a chat template
    alternatives: tuple[str, ...] = ()  # further golds, each as right as `answer`
    cue: str = ""  # of a raw prompt: the words that --question_template puts after its last field, such as "\nA:"
    id: int = 0  # its position among the problems of --data, or of its evaluation set, as they were read
    trained_on: bool = False  # of an evaluation's problem: the run trains on it too


@dataclass(frozen=True)
class Prompt:
    problem: Problem
    ids: list[int]
    question_start: int  # index in ids
    question_end: int
    prefill: str = ""  # the tag with which the prompt has already opened the answer's reasoning


class Chat:
    def __init__(
        self,
        folder: Path,
        thinking: bool | None = None,
        stop: str = "",
        keep_stop: bool = False,
        raw_prompts: bool = False,
    ) -> None:
        """`thinking` is the template's enable_thinking, or None for its default. The others are as their flags."""
        self.tokenizer = _load_tokenizer(folder)
        self._size = len(self.tokenizer)
        bos = self.tokenizer.bos_token_id
        self._bos = [bos] if self.tokenizer.encode("a")[0] == bos else []
        self._frames: dict[str, str] = {}  # rendered prompts, with _MARK in place of the question

        self._template_options: dict[str, bool] = {}
        if thinking is not None:
            if "enable_thinking" not in str(self.tokenizer.chat_template):
                raise InputError("--thinking is set, but this model's chat template has no such switch")
            self._template_options["enable_thinking"] = thinking

        # An added token that is white space, as Pythia's run of two spaces is, belongs to an answer's text.
        added = self.tokenizer.added_tokens_decoder
        self._structure = {i for i in added if self.tokenizer.decode([i]).strip()}
        # Some models do not flag their turn markers as special. Other added tokens, such as <think>, are words.
        controls = [t.content for t in added.values() if t.special or CONTROL_TOKEN.fullmatch(t.content)]
        never_matches = "(?!)"
        self.control_tokens = re.compile("|".join(map(re.escape, controls)) or never_matches)

        self.eos_ids = _eos_ids(folder, self.tokenizer.eos_token_id)
        self.stop_ids = self.eos_ids
        self.stops = stop_strings(stop)
        self._kept_stops = stop_strings(stop) if keep_stop else []
        if self.tokenizer.chat_template:
            end = self._end_of_turn()
            if isinstance(end, int):
                self.stop_ids |= {end}
            elif end and not raw_prompts:
                self.stops.append(end)
        elif not raw_prompts:
            self.stops += _NEXT_PROBLEM

    # Prompts

    def prompt(self, problem: Problem) -> Prompt:
        cue = self._cue(problem)
        start, end = question_span(problem.question.removesuffix(cue), lambda words: self._ids(problem, words + cue))
        opened = _OPENS_REASONING.search(self._render(problem, problem.question))
        return Prompt(problem, self._ids(problem, problem.question), start, end, opened[0] if opened else "")

    def _cue(self, problem: Problem) -> str:
        """Where a raw prompt is all question, its end is the cue to answer, and BiCC's context must precede that."""
        if not problem.frame or problem.frame[1].strip():
            return ""
        text = problem.question
        if problem.cue.strip() and text.endswith(problem.cue.rstrip()):
            return problem.cue.rstrip()
        if markers := re.search(rf"((?:{self.control_tokens.pattern})\w*\s*)+\Z", text):
            return markers[0]
        labels = list(_LABEL.finditer(text))
        return text[labels[-1].start() :] if labels else ""

    def prompt_length(self, problem: Problem, at_least: int = 0) -> int:
        """max(at_least, the prompt's tokens). No token is shorter than a byte, so most prompts need no tokenising."""
        key = repr((problem.history, problem.frame))
        if key not in self._frames:
            self._frames[key] = self._render(problem, _MARK)
        text = self._frames[key].replace(_MARK, problem.question)
        most_bytes = max(len(text.encode()), len(unicodedata.normalize("NFC", text).encode()))
        if most_bytes + _UNWRITTEN_TOKENS <= at_least:
            return at_least
        return max(at_least, len(self._ids(problem, problem.question)))

    def _ids(self, problem: Problem, question: str) -> list[int]:
        """The whole prompt's token ids, with `question` in place of the problem's own."""
        ids = self.tokenizer.encode(self._render(problem, question), add_special_tokens=False, verbose=False)
        return ids if ids[:1] == self._bos else self._bos + ids

    def _render(self, problem: Problem, question: str) -> str:
        history = problem.history
        if not problem.frame:
            question = self._as_text(question)
            history = tuple(turn | {"content": self._as_text(turn["content"])} for turn in history)
        if problem.frame or not self.tokenizer.chat_template:
            before, after = problem.frame or _PLAIN_FRAME
            earlier_turns = "".join(turn["content"] + "\n\n" for turn in history)
            return earlier_turns + before + question + after
        try:
            return self._apply_template([*history, {"role": "user", "content": question}], add_generation_prompt=True)
        except Exception as error:  # a template can raise anything
            raise InputError(f"{problem.source}: the model's chat template refuses this prompt: {error}") from error

    def _apply_template(self, turns: list[dict[str, str]], add_generation_prompt: bool = False) -> str:
        return self.tokenizer.apply_chat_template(
            turns,
            chat_template=_FIXED_DATE + self.tokenizer.get_chat_template(),
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            **self._template_options,
        )

    def _as_text(self, text: str) -> str:
        """The text with a break after the first character of each control token."""
        return self.control_tokens.sub(lambda match: match[0][:1] + _BREAK + match[0][1:], text)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, ids: list[int], skip_special: bool = False) -> str:
        """The head can have more rows than the tokenizer has ids. Those ids decode to nothing."""
        known = [i for i in ids if i < self._size]
        return self.tokenizer.decode(known, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False)

    # Answers

    def _end_of_turn(self) -> int | str:
        """The token with which the chat template ends an answer, or else its plain text, which may be none."""
        question = {"role": "user", "content": "?"}
        answer = {"role": "assistant", "content": _MARK}
        thought = "\ue001"
        try:
            chat = self._apply_template([question, answer | {"thinking": thought, "reasoning_content": thought}])
            before, _, ending = chat.partition(_MARK)
            if not re.search(r"\w", ending):  # then an answer ends where the user's next turn opens
                longer_chat = self._apply_template([question, answer, question | {"content": _MARK}])
                ending = longer_chat.split(_MARK)[1]
        except Exception:  # a template that cannot write an answer names no end for one
            return ""

        closes_reasoning = self.encode(before.partition(thought)[2])
        for i in self.encode(ending):
            if i in self._structure and i not in closes_reasoning:
                return i
        return ending.rstrip() if re.search(r"\w", ending) else ""

    def response(self, prompt: Prompt, answer: list[int], skip_special: bool = False) -> str:
        """What a reward reads: the template's prefill, then the answer up to its stop token or stop string."""
        prefill = prompt.prefill
        if prefill and skip_special:  # where <think> is special, it must go along with </think>
            prefill = self.decode(self.encode(prefill), skip_special)
        text = self.decode([i for i in answer if i not in self.stop_ids], skip_special)
        ends = [len(text)]
        for stop in self.stops:
            if stop in text:
                start = text.index(stop)
                ends.append(start + len(stop) if stop in self._kept_stops else start)
        return prefill + text[: min(ends)]

    def stop_at(self, answer: list[int], stops: Sequence[str] = ()) -> int:
        """The number of tokens up to the one that completes a stop string, or 0. Only the answer's end is searched.

        `stops` count beside the chat's own.
        """
        stops = [*self.stops, *stops]
        longest_stop = max(len(stop.encode()) for stop in stops)  # in bytes, so it has at most this many tokens
        start = max(0, len(answer) - _STOP_WINDOW - longest_stop)

        def has_stop(end: int) -> bool:
            text = self.decode(answer[start:end])
            return any(stop in text for stop in stops)

        if not has_stop(len(answer)):
            return 0
        return next(end for end in range(start + 1, len(answer) + 1) if has_stop(end))

    def words_only(self, answer: list[int]) -> list[int]:
        """The answer without the tokens that would act as structure inside a context."""
        return [i for i in answer if i < self._size and i not in self._structure and i not in self.stop_ids]


def stop_strings(stop: str) -> list[str]:
    """The strings that --stop names."""
    return [text.replace("\\n", "\n") for text in stop.split("||") if text]


def _load_tokenizer(folder: Path) -> Any:
    # transformers takes seconds to import, which --help and a mistyped flag should not wait for.
    import transformers
    from tokenizers import pre_tokenizers

    loader: Any
    if (folder / "tokenizer.json").is_file():
        # This takes the file as it is. AutoTokenizer would rebuild it by model family, and lose SmolLM2's digit split.
        loader = transformers.PreTrainedTokenizerFast
    elif (folder / "tokenizer.model").is_file() or (folder / "vocab.json").is_file():
        loader = transformers.AutoTokenizer
    else:
        raise InputError(f"{folder} has no tokenizer.json")
    try:
        tokenizer = loader.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises the bare class
        raise InputError(f"the tokenizer in {folder} cannot be read: {error}") from error

    # Added tokens are looked for before this step, so the break hides a control token and is then dropped.
    backend = tokenizer.backend_tokenizer
    steps = [pre_tokenizers.Split(_BREAK, "removed")]
    if backend.pre_tokenizer:
        steps.append(backend.pre_tokenizer)
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer


def _eos_ids(folder: Path, tokenizer_eos: int | None) -> frozenset[int]:
    """Every end-of-sequence id that the model's files name, since each file may lack one that another has."""
    ids = [tokenizer_eos]
    for path in filter(Path.is_file, [folder / "config.json", folder / "generation_config.json"]):
        try:
            config = json.loads(path.read_bytes())
        except ValueError as error:
            raise InputError(f"{path} is not valid JSON: {error}") from None
        for part in (config, config.get("text_config") or {}):  # the latter stands beside a vision tower
            named = part.get("eos_token_id")
            ids += named if isinstance(named, list) else [named]
    return frozenset(i for i in ids if i is not None)
