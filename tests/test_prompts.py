"""A training prompt that is too long is left out, a special token stays text, and both are reported."""

import pytest

from engine.chat import Chat, Problem
from harness.prompts import training_problems


def test_a_long_prompt_is_left_out_and_never_truncated(tiny):
    chat = Chat(tiny)
    problems = [Problem("é" * size, "1", source=f"a.csv:{size}") for size in (10, 11, 9)]
    limit = len(chat.prompt(problems[0]).ids)
    said = []
    assert training_problems(problems, chat, limit, said.append) == problems[::2]
    assert said == [f"left out 1 prompts over --max_prompt_tokens={limit} (a.csv:11)"]
    with pytest.raises(ValueError, match="every prompt is longer"):
        training_problems(problems, chat, 5, print)


def test_special_tokens_are_reported_unless_the_prompt_is_raw(tiny):
    problems = [
        Problem("What is <|end|>?", "1", source="a.csv:2"),
        Problem("Why?", "1", history=({"role": "system", "content": "[INST]"},), source="a.csv:3"),
        Problem("What is <|end|>?", "1", source="a.csv:4", frame=("", "")),
        Problem("Why?", "1", source="a.csv:5"),
    ]
    said = []
    assert training_problems(problems, Chat(tiny), 100, said.append) == problems
    [note] = said
    assert all(words in note for words in ("2 prompts", "<|end|>", "--raw_prompts", "(a.csv:2, a.csv:3)"))
