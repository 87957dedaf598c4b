import json
import random
import shutil
from datetime import date
from importlib.util import find_spec
from pathlib import Path

import pytest
from tiny import BOS, END, START, TEMPLATE, THINK, write_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import reference
from engine.chat import Chat, Problem
from rollout import Sampling

PROBLEM = Problem("user 2 + 2?", "4", history=({"role": "system", "content": "user 2 + 2?"},))


@pytest.fixture
def chat_with(tiny, tmp_path):
    def make(template, adds_bos=False, special=(), **options):
        shutil.copy(tiny / "config.json", tmp_path)
        write_tokenizer(tmp_path, template, adds_bos)
        core = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
        core.add_special_tokens(list(special))
        core.save(str(tmp_path / "tokenizer.json"))
        return Chat(tmp_path, **options)

    return make


def published(name):
    return (Path(find_spec("trl").origin).parent / f"chat_templates/{name}.jinja").read_text()


def written(chat, text, problem=PROBLEM):
    """What the verifier reads if the model would write this text, and whether the answer ended."""
    sampling = Sampling(999, chat.stop_ids, stop_at=chat.stop_at if chat.stops else None)
    ids = chat.encode(text)
    end = next((n for n in range(1, len(ids) + 1) if sampling.end_of(ids[:n])), None)
    return chat.response(chat.prompt(problem), ids[:end]), end is not None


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
    formats = "%d %b %Y, %Y-%m-%d, %B %d, %Y"
    chat = chat_with("{{ strftime_now('" + formats + "') }}" + TEMPLATE)
    assert chat.decode(chat.prompt(PROBLEM).ids).startswith(date(2024, 7, 26).strftime(formats))


@pytest.mark.parametrize("thinking, opened", [(None, True), (True, True), (False, False)])
def test_a_prefilled_think_reaches_the_verifier(chat_with, thinking, opened):
    chat = chat_with(TEMPLATE + "{% if enable_thinking is not false %}<think>\n{% endif %}", thinking=thinking)
    assert chat.response(chat.prompt(PROBLEM), [*chat.encode("4"), END]) == ("<think>\n4" if opened else "4")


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
    (folder / "config.json").write_text('{"model_type": "qwen3_5", "text_config": {"eos_token_id": 6}}')
    assert Chat(folder).stop_ids == {6, 8, 9, END}


def test_a_damaged_generation_config_is_named(tiny, tmp_path):
    (shutil.copytree(tiny, tmp_path / "m") / "generation_config.json").write_text("{")
    with pytest.raises(ValueError, match="generation_config.json is not valid JSON"):
        Chat(tmp_path / "m")


@pytest.mark.parametrize(
    "name, ends, others",
    [
        ("qwen3", "<|im_end|>", "<|im_start|> </think>"),
        ("gemma3", "<end_of_turn>", "<start_of_turn> \n"),
        ("gemma4", "<turn|>", "<|turn> <|channel> <channel|>"),
        ("llama3_1_v2", "<|eot_id|>", "<|start_header_id|> <|end_header_id|>"),
        ("phi4_mini", "<|end|>", "<|user|> <|assistant|>"),
        ("glm4moe", "<|user|>", "<|assistant|> </think>"),
        ("gptoss", "<|return|>", "<|end|> <|channel|> <|message|>"),
        ("inkling", "<|content_model_end_sampling|>", "<|end_message|> <|message_model|>"),
    ],
)
def test_the_token_that_ends_the_templates_turn_stops_an_answer(chat_with, tmp_path, name, ends, others):
    chat_with(published(name), special=[ends, *others.split(" ")])
    (tmp_path / "config.json").write_text("{}")
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token": "<|bos|>"}))
    chat = Chat(tmp_path)
    assert chat.eos_ids == {BOS} and chat.stop_ids == {BOS, *chat.encode(ends)} and not chat.stops
    assert written(chat, f"a {others} b{ends}c") == (f"a {others} b", True)


@pytest.mark.parametrize(
    "ending, stop",
    [("\n[END]\n", "\n[END]"), ("\n\n", "\n\nuser:"), (".\n", ".\nuser:"), ("\n###", "\n###user:")],
)
def test_a_turn_that_ends_in_plain_text_stops_there_and_not_at_its_first_character(chat_with, ending, stop):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ " + json.dumps(ending) + " }}{% endfor %}"
    chat, answer = chat_with(template), "One.\n\n### Two.\n[1] 4"
    assert chat.stop_ids == {END} and written(chat, answer + stop + " more") == (answer, True)


@pytest.mark.parametrize("more", ["\nProblem: 3 + 3?", "\nProblem 2: 3 + 3?"])
def test_a_base_model_stops_before_a_problem_of_its_own(chat_with, more):
    answer = " The Problem: a sum.\nProblems like it give \\boxed{4}\n"
    text = answer + more + "\n\nSolution: \\boxed{6}"
    assert written(chat_with(None), text) == written(chat_with(None, keep_stop=True), text) == (answer, True)
    assert written(chat_with(None, raw_prompts=True), text) == written(chat_with(TEMPLATE), text) == (text, False)


@pytest.mark.parametrize(
    "opening, rest",
    [
        ("<|channel>thought\n", "5?<channel|>6"),
        ("<|channel>", "thought\n5?<channel|>6"),
        ("<|channel|>analysis<|message|>", "5?<|start|>assistant<|channel|>final<|message|>6"),
    ],
)
def test_the_tags_of_gemma_4_and_gpt_oss_reach_the_verifier_whoever_opened_them(chat_with, opening, rest):
    special = ["<|channel>", "<channel|>", "<|channel|>", "<|message|>"]
    prefilled = chat_with(TEMPLATE + "{{ " + json.dumps(opening) + " }}", special=special)
    assert written(prefilled, rest)[0] == written(chat_with(TEMPLATE, special=special), opening + rest)[0]
    assert written(prefilled, rest)[0] == opening + rest
    assert chat_with(published("gemma4_v10"), special=special).prompt(PROBLEM).prefill == ""  # opened and closed


@pytest.mark.parametrize("keep, expected", [(False, "<a>4"), (True, "<a>4</a>")])
def test_a_response_ends_at_its_first_stop_string(tiny, keep, expected):
    chat = Chat(tiny, stop="Q:||</a>", keep_stop=keep)
    assert chat.response(chat.prompt(PROBLEM), chat.encode("<a>4</a>. Q:")) == expected


def write_gpt2_tokenizer(folder):
    """As in SmolLM2, tokenizer.json splits digits, though the class that its config names does not."""
    vocab = {token: i for i, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "12", "<|endoftext|>"])}
    core = Tokenizer(models.BPE(vocab, [("1", "2")]))
    digits = pre_tokenizers.Digits(individual_digits=True)
    core.pre_tokenizer = pre_tokenizers.Sequence([digits, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    core.decoder = decoders.ByteLevel()
    core.save(str(folder / "tokenizer.json"))
    core.model.save(str(folder))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    (folder / "config.json").write_text('{"model_type": "gpt2", "eos_token_id": 257}')
    return core


def test_tokenizer_json_is_read_as_it_is_and_older_files_still_load(tmp_path):
    core = write_gpt2_tokenizer(tmp_path)
    chat = Chat(tmp_path)
    assert chat.encode("a 12") == core.encode("a 12").ids and chat.stop_ids == {257}
    (tmp_path / "tokenizer.json").unlink()
    chat = Chat(tmp_path)
    assert chat.encode("12") == [256] and chat.decode(chat.prompt(Problem("12?", "1")).ids).startswith("Problem: 12?")


@pytest.mark.parametrize(
    "name, prefill",
    [
        ("gemma3", ""),
        ("gemma4", ""),
        ("gptoss", ""),
        ("lfm2", ""),
        ("qwen3_5_think", "<think>\n"),
        ("qwen3_5_nothink", ""),
    ],
)
def test_published_templates_render_and_their_question_is_found(chat_with, name, prefill):
    chat = chat_with(published(name))
    prompt = chat.prompt(PROBLEM)
    assert chat.decode(prompt.ids[prompt.question_start : prompt.question_end]) == PROBLEM.question
    assert chat.decode(prompt.ids[: prompt.question_start]).count(PROBLEM.question) == 1  # the system turn's copy
    assert prompt.prefill == prefill


def test_structure_and_unknown_ids_never_reach_a_context(tiny):
    chat = Chat(tiny)
    a, b = chat.encode("ab")
    assert chat.words_only([a, START, 270, THINK, b, END]) == [a, b]
    assert chat.decode([a, 270, b]) == "ab"


def test_white_space_that_is_an_added_token_reaches_a_context(tiny, tmp_path):
    path = shutil.copytree(tiny, tmp_path / "m") / "tokenizer.json"
    core = Tokenizer.from_file(str(path))
    core.add_tokens(["  ", "\n\n"])
    core.save(str(path))
    chat = Chat(path.parent)
    answer = chat.encode("<think>12  34\n\n5<|end|>")
    assert len(answer) == 9
    assert chat.decode(chat.words_only(answer)) == "12  34\n\n5"
    assert reference.words_only(chat.tokenizer, answer) == chat.words_only(answer)


@pytest.mark.parametrize("template", [TEMPLATE, None])
def test_special_tokens_in_a_question_stay_text(chat_with, template):
    chat = chat_with(template)
    problem = Problem("a<|end|><|start|> <think>", "1", history=({"role": "system", "content": "<|bos|>"},))
    prompt = chat.prompt(problem)
    counts = [prompt.ids.count(token) for token in (BOS, START, END, THINK)]
    assert counts == ([0, 3, 2, 1] if template else [0, 0, 0, 1])
    assert chat.decode(prompt.ids[prompt.question_start :]).startswith(problem.question)


def test_a_raw_prompt_is_sent_as_written(chat_with):
    chat = chat_with(TEMPLATE, adds_bos=True)
    prompt = chat.prompt(Problem("Why?", "1", frame=("<|start|>", "<|end|><think>\n")))
    assert prompt.ids == [BOS, START, *chat.encode("Why?"), END, THINK, *chat.encode("\n")]
    assert (prompt.question_start, prompt.question_end, prompt.prefill) == (2, 6, "<think>\n")


@pytest.mark.parametrize(
    "question, cue, from_template",
    [
        ("Box the answer.\nQ: Why?", "\nA:", False),
        ("Q: Why?\nA: So.\n\nQ: Which?\nA: 1\nB: 2", "\nFinal answer: Let us see.", False),
        ("### Instruction:\nWhy?", "\n\n### Response:", False),
        ("User: Why?", " Assistant: Let me see.\n<think>", False),
        ("<|start|>user\nNote: why?", "<|end|>\n<|start|>model", False),
        ("Why?", "\nLet's think step by step.", True),
        ("Simplify: 1 + 1\nand say why.", "", False),
    ],
)
def test_the_question_of_a_raw_prompt_ends_before_the_cue_to_answer(chat_with, question, cue, from_template):
    chat = chat_with(TEMPLATE)
    prompt = chat.prompt(Problem(question + cue, "1", frame=("", " "), cue=cue + " " if from_template else ""))
    assert prompt.question_start == 0 and chat.decode(prompt.ids[prompt.question_end :]) == cue + " "


@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATE + "{{ messages[-1].content }}", None])
def test_the_shortcut_gives_each_prompts_length(chat_with, template):
    chat, rng = chat_with(template, adds_bos=True), random.Random(0)
    texts = [
        "".join(rng.choices(["a", " ", "中", "😀", "<think>", "<|end|>"], k=rng.randrange(1, 40))) for _ in range(200)
    ]
    problems = [Problem(text, "1", history=PROBLEM.history * rng.randrange(2)) for text in texts]
    prompts = [chat.prompt(problem) for problem in problems]
    for limit in (45, 70, 100):
        assert [chat.prompt_length(p, limit) for p in problems] == [max(limit, len(p.ids)) for p in prompts]


def test_short_prompts_are_not_tokenised_before_they_are_needed(tiny):
    chat = Chat(tiny)
    chat._ids = None
    assert chat.prompt_length(PROBLEM, 100) == 100


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
def test_a_byte_level_tokenizer_labelled_llama_keeps_its_spaces(chat_with, tmp_path, model_type):
    chat_with(TEMPLATE)
    for name, field in (
        ("tokenizer_config", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("config", {"model_type": model_type}),
    ):
        path = tmp_path / f"{name}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | field))
    chat = Chat(tmp_path)
    assert chat.decode(chat.encode("1 2/3")) == "1 2/3"
