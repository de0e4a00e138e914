"""Where a local model's turn ends, and what becomes of its reasoning. Each tiny model is made to follow a script."""

from pathlib import Path

import pytest
import torch
import transformers as hf
from PIL import Image

import avdialog
from avdialog.config.settings import DecodeSettings
from avdialog.dialog.question import Answer, make_question
from avdialog.dialog.turns import Dialog, Turn
from avdialog.inference import reasoning
from avdialog.models.build import ModelSpec
from avdialog.scoring.replies import final_answer
from tests.hearing_models import tiny_hearing_model, use_tiny_tower
from tests.helpers import read, write
from tests.video_models import tiny_video_model

# As in Qwen3.5, the model thinks unless it is told not to.
THINKS = "{% if add_generation_prompt and enable_thinking is not false %}<think>{% endif %}"


@pytest.fixture(params=["qwen2_vl", "gemma3n"])  # one answers through our decoder, and one through `generate`
def folder(request, tmp_path, monkeypatch):
    """A model that can think, and whose tokenizer alone knows the end token <eot>."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("avdialog.config.settings.ANSWER_ROOM", 3)
    monkeypatch.setattr("avdialog.data.layout.ANSWER_ROOM", 3)
    Image.new("RGB", (32, 32)).save("still.png")
    folder = Path(request.param)
    if request.param == "gemma3n":
        use_tiny_tower(monkeypatch)
        tiny_hearing_model("gemma3n", folder)
        template = folder / "chat_template.jinja"
        template.write_text(template.read_text() + THINKS)
    else:
        tiny_video_model("qwen2_vl")
        template = folder / "chat_template.json"
        write(template, {"chat_template": read(template)["chat_template"] + THINKS})

    # Three rare tokens are renamed, as the model has no embeddings to spare.
    pieces = read(folder / "tokenizer.json")
    vocabulary = pieces["model"]["vocab"]
    for rare, name in {"~": "<think>", "^": "</think>", "`": "<eot>"}.items():
        vocabulary[name] = vocabulary.pop(rare)
        pieces["added_tokens"].append(pieces["added_tokens"][0] | {"id": vocabulary[name], "content": name})
    write(folder / "tokenizer.json", pieces)
    write(folder / "tokenizer_config.json", read(folder / "tokenizer_config.json") | {"eos_token": "<eot>"})
    return folder


def reply(folder, tries, *overrides, on_text=None):
    """The answer of a model that writes the tokens of `tries`, one at each step."""
    answerer = avdialog.load_pretrained(
        str(folder), ["pretrained.frames=0", "pretrained.sound=none", *overrides]
    ).answerer
    model = answerer.generator.model.backbone if hasattr(answerer, "generator") else answerer.model
    script = iter(hf.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(tries.split()))

    def follow_script(module, arguments, logits):
        wanted = torch.full_like(logits, -100)
        wanted[..., next(script)] = 100
        return wanted

    model.get_output_embeddings().register_forward_hook(follow_script)
    dialog = Dialog("still", (Turn("What is it?"),))
    question = make_question(dialog, answerer.loader.open(Path("still.png"), dialog).whole)
    return answerer.answer_aloud(question, on_text) if on_text else answerer.answer([question])[0]


def test_thinking_is_off_and_a_turn_ends_at_the_tokenizers_end_token(folder):
    assert reply(folder, "a <eot> b") == Answer("a")


@pytest.mark.parametrize("folder", ["qwen2_vl"], indirect=True)
def test_a_sample_ends_there_too(folder):
    assert reply(folder, "a <eot> b", "decode.method=sample", "decode.max_length=4") == Answer("a")


def test_reasoning_keeps_its_tags_and_gets_more_room(folder):
    heard = []
    answer = reply(folder, "a a a  a a a </think> b <eot>", "decode.thinking=true", on_text=heard.append)
    assert answer == Answer("<think>aaa</think>b") and final_answer(answer.text) == "b"
    assert heard[-1] == answer.text


def test_reasoning_that_the_users_limit_cuts_off_is_no_answer(folder):
    answer = reply(folder, "a a a", "decode.thinking=true", "decode.max_length=3")
    assert "raise decode.max_length" in answer.failure and final_answer(answer.text) == ""


@pytest.mark.parametrize(("most", "expected"), [(10**6, [4096, 32768]), (2000, [2000]), (1024, [])])
def test_endless_reasoning_is_a_failure_once_the_context_is_full(most, expected):
    endless = Answer("<think>a", truncated=True)
    rooms = []

    def ask_again(room):
        rooms.append(room)
        return endless

    assert reasoning.with_room_to_finish(endless, ask_again, DecodeSettings(), 1024, most).failure
    assert rooms == expected


def test_an_answer_that_has_begun_is_not_asked_for_again():
    begun = Answer("<think>a</think>It is a", truncated=True)
    assert reasoning.with_room_to_finish(begun, pytest.fail, DecodeSettings(), 1024, 10**6) == begun


def test_a_run_cannot_be_told_to_think():
    with pytest.raises(avdialog.UserError, match="is for --pretrained"):
        ModelSpec(avdialog.load_settings("smolvlm", ["decode.thinking=true"]))
