"""A video's prompt is computed once for all its questions, and the answers are those of whole prompts."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import avdialog
from avdialog import Dialog, Turn
from avdialog.data.store import StreamMedia
from avdialog.dialog.question import make_question
from avdialog.dialog.time import Stretch
from avdialog.inference.generator import Generator
from avdialog.inference.stream_loader import questions_of
from tests.helpers import QUICK, chat_backbone, spec_of, split_of
from tests.video_models import FAMILIES, tiny_video_model

pytestmark = pytest.mark.usefixtures("workspace")


def count_positions(model):
    """A list whose sum is the positions that the model's first layer has run, with padding."""
    counts = []
    model.layers[0].register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].shape[:2].numel()))
    return counts


def without_sharing(model, settings):
    generator = Generator(model, settings)
    generator.prefixes = None
    return generator


@pytest.mark.parametrize(
    "more",
    [
        ["decode.batch_size=3"],
        ["input.history=1", "backbone.lora.rank=2", "decode.method=sample"],
        ["mixer.kind=none", "input.state_tokens=false", "input.caption=none"],
    ],
)
def test_answers_and_spans_are_those_of_whole_prompts(more):
    spec = spec_of(*chat_backbone("qwen3"), "decode.max_length=5", *more)
    dataset = split_of(spec)
    questions = [
        replace(
            each, media=dataset.store.media(each.dialog.video, dataset.timeline(each.dialog.video)), wants_span=True
        )
        for each in questions_of(dataset, spec.settings).questions
    ]
    model = spec.build().double()
    counts = count_positions(model)
    expected = without_sharing(model, spec.settings).answer(questions)
    whole = sum(counts)
    counts.clear()
    assert Generator(model, spec.settings).answer(questions) == expected
    assert sum(counts) < whole and all(answer.span for answer in expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_video_model_reads_each_video_once_and_tells_videos_apart(family):
    spec = spec_of(*tiny_video_model(family), "streams.sound=null", "mixer.kind=mst", preset="smolvlm")
    model = spec.build().double()
    rng = np.random.default_rng(0)
    tokens = {"smolvlm": 16, "llava_onevision": 17}.get(family, 8)
    media = [
        StreamMedia({"video": rng.normal(size=(tokens, spec.settings.streams["video"].width))}, Stretch(0, 7))
        for _ in "ab"
    ]
    turns = [Turn("What is it?", "It is a red circle."), Turn("Is it?", "It is."), Turn("What?")]
    generator = Generator(model, spec.settings)
    # Both have one name, as in a blind test.
    examples = [
        generator.example(make_question(Dialog("v", tuple(turns[:n])), each)) for n in (2, 1, 3) for each in media
    ]

    with torch.no_grad():
        for chosen in (examples[:4], examples[5:], examples):  # nothing kept; the next turn; one kept and one not
            decoders = generator.prefixes.start(chosen), model.start(spec.layout.collate(chosen))
            for _ in range(2):
                assert_close(decoders[0].log_probs, decoders[1].log_probs, atol=1e-5, rtol=0)
                for decoder in decoders:
                    decoder.extend(torch.zeros(len(chosen), 2, dtype=torch.long), torch.full((len(chosen), 2), 20))


def test_a_chat_runs_only_what_is_new_and_shows_its_words_as_they_come(cli):
    cli("train", "--tag", "a", *QUICK, *chat_backbone("llama"), "train.max_steps=1", "dataset.val=null")
    assistant = avdialog.load_run("models/a", ["decode.beams=1", "decode.min_length=4"], features="data/features")
    model = assistant.answerer.generator.model
    embedded = []
    model.projections[0].register_forward_hook(lambda *_: embedded.append(1))
    chat = assistant.open("TE0000", caption="a day .")
    for question in ("what colour is the shirt ?", "what falls ?", "and then ?"):
        shown = []
        answer = chat.ask(question, shown.append)
        assert answer.span and len(set(shown)) > 1 and shown[-1].startswith(answer.text.rstrip("\ufffd")[:3])
    assert len(embedded) == 1


def test_a_users_selector_may_read_the_question_so_nothing_is_shared():
    spec = spec_of(*chat_backbone("llama"), f"mixer.selector={__name__}.first")
    assert Generator(spec.build(), spec.settings).prefixes is None


def first(hidden, batch, attention, k):
    return batch.starts[..., None] + torch.arange(k)
