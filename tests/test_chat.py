import json
import shutil

import pytest
from tiny import BOS, END, START, TEMPLATE, THINK, write_tokenizer

from chat import Chat
from data import Problem

PROBLEM = Problem("user 2 + 2?", "4", history=({"role": "system", "content": "user 2 + 2?"},))


@pytest.fixture
def chat_with(tiny, tmp_path):
    def make(template, adds_bos=False, thinking=None):
        shutil.copy(tiny / "config.json", tmp_path)
        write_tokenizer(tmp_path, template, adds_bos)
        return Chat(tmp_path, thinking)

    return make


@pytest.mark.parametrize(
    "template, adds_bos, count",
    [
        ("{{ bos_token }}" + TEMPLATE, True, 1),
        (TEMPLATE, True, 1),
        (None, True, 1),
        (TEMPLATE, False, 0),
        (None, False, 0),
    ],
)
def test_one_bos_where_the_model_has_one_and_the_question_is_found(chat_with, template, adds_bos, count):
    chat = chat_with(template, adds_bos)
    prompt = chat.prompt(PROBLEM)
    assert prompt.ids.count(BOS) == prompt.ids[:1].count(BOS) == count
    ending = "<|end|><|start|>assistant\n" if template else "\n\nSolution:"
    assert chat.decode(prompt.ids[prompt.question_start :]) == PROBLEM.question + ending


def test_a_prompt_does_not_depend_on_the_clock(chat_with):
    chat = chat_with("{{ strftime_now('%d %b %Y') }}" + TEMPLATE)
    assert chat.decode(chat.prompt(PROBLEM).ids).startswith("26 Jul 2024")


@pytest.mark.parametrize("thinking, opened", [(None, True), (True, True), (False, False)])
def test_a_prefilled_think_reaches_the_verifier(chat_with, thinking, opened):
    chat = chat_with(TEMPLATE + "{% if enable_thinking is not false %}<think>\n{% endif %}", thinking=thinking)
    assert chat.response(chat.prompt(PROBLEM), [*chat.encode("4"), END]) == ("<think>4" if opened else "4")


def test_template_faults_are_named(chat_with):
    with pytest.raises(ValueError, match="--thinking"):
        chat_with(TEMPLATE, thinking=True)
    with pytest.raises(ValueError, match="no system turn"):
        chat_with("{{ raise_exception('no system turn') }}").prompt(PROBLEM)


def test_stop_ids_are_the_union_of_three_files(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "m")
    (folder / "config.json").write_text(
        json.dumps(json.loads((tiny / "config.json").read_text()) | {"eos_token_id": 7})
    )
    (folder / "generation_config.json").write_text('{"eos_token_id": [8, 9]}')
    assert Chat(folder).stop_ids == {7, 8, 9, END}


def test_structure_and_unknown_ids_never_reach_a_context(tiny):
    chat = Chat(tiny)
    a, b = chat.encode("ab")
    assert chat.words_only([a, START, 270, THINK, b, END]) == [a, b]
    assert chat.decode([a, 270, b]) == "ab"
