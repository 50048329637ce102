"""The arithmetic of benchmarks/train.py."""

import json
from itertools import islice

import pytest
from transformers import AutoModelForCausalLM

from benchmarks.teacher import lessons
from benchmarks.train import prompt_sets, syntax_flags, syntax_only_steps, tie_gap


def test_keys_punctuation_and_element_types_are_syntax(tokenizer):
    text = r'{"elements":[{"type":"obj","bbox":[10,250],"desc":"x \"y\": z"}]}'
    *flags, end_of_turn = syntax_flags(tokenizer, text)
    content = [token for token, syntax in zip(tokenizer.encode(text), flags, strict=True) if not syntax]
    assert end_of_turn and tokenizer.decode(content) == r"10250x \"y\": z"


@pytest.mark.parametrize(("pattern", "steps"), [("s" * 9, 2), ("c" * 9, 8), ("sssccsssc", 3)])
def test_a_drafter_of_syntax_alone_stops_at_each_value(pattern, steps):
    assert syntax_only_steps([kind == "s" for kind in pattern], block=3) == steps


def test_a_wrong_token_is_no_tie(student, tokenizer, records):
    model = AutoModelForCausalLM.from_pretrained(student[0])
    assert tie_gap(model, tokenizer, records[0]["prompt"], ['{"high_level_description', '{"zebra']) > 3


def test_prompts_that_were_trained_on_are_never_measured(tmp_path):
    taught = [prompt for prompt, _ in islice(lessons(0), 2)]
    cases = [{"prompt": prompt, "tag": "", "include": []} for prompt in (taught[0], "a cup")]
    (tmp_path / "geneval.jsonl").write_text("\n".join(map(json.dumps, cases)))
    (tmp_path / "parti.tsv").write_text(f"Prompt\n{taught[1].upper()}\nbond\n")
    first, second, sets = prompt_sets(tmp_path / "geneval.jsonl", tmp_path / "parti.tsv", 2)
    prompts = {name: [case["prompt"] for case in cases] for name, cases in sets.items()}
    assert (prompts["geneval"], prompts["parti"]) == (["a cup"], ["bond"])
    assert len(set(prompts["templates"]) - {record["prompt"] for record in first + second["templates"]}) == 2


def test_free_form_prompts_are_measured_or_trained_on_but_never_both(tmp_path):
    (tmp_path / "geneval.jsonl").write_text(json.dumps({"prompt": "a cup", "tag": "", "include": []}))
    (tmp_path / "parti.tsv").write_text("Prompt\nbond\nBond\nmoss\nsalt\n")
    _, trained_on, sets = prompt_sets(tmp_path / "geneval.jsonl", tmp_path / "parti.tsv", 2)
    measured, drafted = ({case["prompt"].lower() for case in cases} for cases in (sets["parti"], trained_on["parti"]))
    assert drafted and not measured & drafted and measured | drafted == {"bond", "moss", "salt"}
