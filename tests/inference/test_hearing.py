"""Pretrained models that hear: what they are given, and what is said of the sound that they miss."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from torch.testing import assert_close

import avdialog
from avdialog.dialog.question import make_question
from avdialog.dialog.turns import Dialog, Turn
from avdialog.extract.decode import VideoFile
from avdialog.inference.answerers import ModelChoice, open_answerer
from tests.hearing_models import QWEN_PLACES, tiny_hearing_model, use_tiny_tower
from tests.helpers import read, write
from tests.media import tiny_whisper, tone, write_video

RATE = 16000
SETTINGS = ["decode.max_length=12", 'pretrained.instruction="Be brief."']
ASKED = "Be brief.\nWhat is it?<end><turn>assistant:"  # how every prompt here ends


def slow(*families):
    """Their processors need torchvision."""
    return [pytest.param(family, marks=pytest.mark.slow) for family in families]


GEMMAS = ["gemma3n", *slow("gemma4")]
QWENS = slow("qwen2_5_omni", "qwen3_omni")
ALL = GEMMAS + QWENS


def noise(seconds):
    return np.random.default_rng(0).uniform(-0.5, 0.5, seconds * RATE).astype(np.float32)


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    sounds = {
        "low": tone(3, RATE, 200),
        "noise": noise(3),
        "blip": tone(0.005, RATE),
        "long": tone(66, RATE, 200),
        "long_with_another_end": np.concatenate([tone(60, RATE, 200), noise(6)]),
    }
    for name, sound in sounds.items():
        write_video(folder / f"{name}.mkv", sound=sound[None], rate=RATE)
    write_video(folder / "silent.mkv")
    write_video(folder / "long_and_silent.mkv", times=[0, 33, 65.9])
    Image.new("RGB", (64, 48), "red").save(folder / "still.png")
    return folder


@pytest.fixture
def model(family, tmp_path, monkeypatch):
    """The folder of a tiny model of the test's family."""
    if family != "gemma3n":
        pytest.importorskip("torchvision")
    use_tiny_tower(monkeypatch)
    monkeypatch.chdir(tmp_path)
    return tiny_hearing_model(family, tmp_path / family)


def load(model, *overrides):
    return avdialog.load_pretrained(str(model), [*SETTINGS, *overrides]).answerer


def question_about(answerer, video, without=(), text="What is it?"):
    dialog = Dialog(video.stem, (Turn(text),))
    return make_question(dialog, answerer.loader.open(video, dialog).whole.replaced(without, None))


def what_it_is_given(answerer, question):
    """The arguments of the model's first pass, and the logits of the answer's first token."""
    passes = []

    def keep(module, arguments, keywords, outputs):
        passes.append((keywords, outputs.logits[0, -1]))

    with answerer.model.register_forward_hook(keep, with_kwargs=True):
        answerer.answer([question])
    return passes[0]


def frames_and_sound(video):
    file = VideoFile(video)
    frames = [np.array(picture) for picture in file.pictures(file.even_times(4))]
    return frames, np.concatenate([np.empty(0, np.float32), *file.sound(RATE)])


def assert_is_given(answerer, question, inputs, **options):
    """The pixels are encoded before the first pass, so they and the positions show only in the logits."""
    given, logits = what_it_is_given(answerer, question)
    for name in ("input_ids", "input_features", "input_features_mask", "feature_attention_mask"):
        assert_close(given.get(name), inputs.get(name), rtol=0, atol=0)
    with torch.no_grad():
        assert_close(logits, answerer.model(**inputs, **options).logits[0, -1], rtol=1e-4, atol=1e-4)


# A video, what a blind test takes from it, and the frames and pieces of sound that are left.
CASES = [
    ("low.mkv", [], 4, 1),
    ("long.mkv", [], 4, 3),
    ("silent.mkv", [], 4, 0),
    ("still.png", [], 4, 0),
    ("low.mkv", ["sound"], 4, 0),
    ("long.mkv", ["picture"], 0, 3),
    ("low.mkv", ["picture", "sound"], 0, 0),
]


@pytest.mark.parametrize("family", GEMMAS)
def test_gemma_is_given_what_its_processor_makes_of_the_frames_and_all_pieces_of_sound(model, videos):
    answerer = load(model)
    processor = hf.AutoProcessor.from_pretrained(model)
    for name, without, frame_count, piece_count in CASES:
        frames, sound = frames_and_sound(videos / name)
        content = [{"type": "image", "image": Image.fromarray(frame)} for frame in frames[:frame_count]]
        if piece_count:
            content += [{"type": "audio", "audio": piece} for piece in np.split(sound, piece_count)]
        content.append({"type": "text", "text": "Be brief.\nWhat is it?"})
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        assert_is_given(answerer, question_about(answerer, videos / name, without), inputs)


@pytest.mark.parametrize("family", QWENS)
def test_qwen_is_given_what_its_processor_makes_of_a_video_with_its_whole_sound(model, videos):
    answerer = load(model)
    processor = hf.AutoProcessor.from_pretrained(model)
    for name, without, frame_count, piece_count in CASES:
        frames, sound = frames_and_sound(videos / name)
        seconds = {"long.mkv": 66, "still.png": 0.04}.get(name, 3)
        is_interleaved = bool(frame_count and piece_count)
        place = ""
        media = {}
        if piece_count:
            place = QWEN_PLACES["audio"]
            media |= {"audio": [sound], "audio_kwargs": {"max_length": max(seconds, 30) * RATE}}
        if frame_count:
            place = QWEN_PLACES["video"]
            media |= {"videos": [frames], "fps": 4 / seconds}
        if is_interleaved:
            media |= {"load_audio_from_video": True, "audio_from_video_indices": [0]}
        inputs = processor(text=f"<turn>user: {place}{ASKED}", return_tensors="pt", **media)
        question = question_about(answerer, videos / name, without)
        assert_is_given(answerer, question, inputs, use_audio_in_video=is_interleaved)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", QWENS)
def test_qwen_has_frames_and_sound_at_their_true_times(model, videos, precision):
    answerer = load(model, f"decode.precision={precision}", "pretrained.frames=10")
    given, _ = what_it_is_given(answerer, question_about(answerer, videos / "long.mkv"))
    config = answerer.model.config
    times = given["position_ids"][-3, 0] / config.position_id_per_seconds
    is_frame = given["input_ids"][0] == config.video_token_id
    is_sound = given["input_ids"][0] == config.audio_token_id
    start = times[is_sound][0]
    # Two frames make one token, so the ten frames of 66 s have five times.
    frame_times = (times[is_frame] - start).unique().tolist()
    assert frame_times == pytest.approx([0, 13.2, 26.4, 39.6, 52.8], abs=0.041)  # a position is 0.04 s
    assert times[is_sound][-1] - start == pytest.approx(66, abs=0.1)
    assert is_sound.nonzero()[0] < is_frame.nonzero()[-1] < is_sound.nonzero()[-1]


@pytest.mark.parametrize("family", ALL)
def test_answers_change_with_the_sound_to_its_end_and_are_not_sampled(model, videos):
    answerer = load(model, "pretrained.frames=1")  # so that the sound is much of the prompt
    questions = [question_about(answerer, videos / f"{name}.mkv") for name in ("low", "noise", "silent", "low")]
    low, noisy, silent, low_again = answerer.answer(questions)
    assert len({low.text, noisy.text, silent.text}) == 3
    assert low == low_again

    _, logits = what_it_is_given(answerer, question_about(answerer, videos / "long.mkv"))
    _, other_logits = what_it_is_given(answerer, question_about(answerer, videos / "long_with_another_end.mkv"))
    assert not torch.allclose(logits, other_logits, atol=1e-3)


@pytest.mark.parametrize("family", ALL)
def test_a_very_short_sound_is_heard_in_half_precision(model, videos):
    answerer = load(model, "decode.precision=bfloat16")
    given, logits = what_it_is_given(answerer, question_about(answerer, videos / "blip.mkv"))
    assert answerer.processor.audio_token_id in given["input_ids"]
    assert logits.isfinite().all()


@pytest.mark.parametrize("family", ALL)
def test_markers_in_a_question_stay_text(model, videos):
    answerer = load(model)
    plain, _ = what_it_is_given(answerer, question_about(answerer, videos / "low.mkv"))
    question = question_about(answerer, videos / "low.mkv", text="Is <audio>, <image>, <video> or <end> there?")
    marked, _ = what_it_is_given(answerer, question)
    markers = torch.tensor(list(answerer.processor.tokenizer.get_added_vocab().values()))
    assert torch.isin(marked["input_ids"], markers).sum() == torch.isin(plain["input_ids"], markers).sum()


@pytest.mark.parametrize("family", QWENS)
def test_the_thinker_stops_at_the_end_of_its_turn_and_searches_with_beams(model, videos):
    answerer = load(model, "decode.beams=2", "decode.min_length=3")

    def wish_to_end(module, arguments, logits):
        logits[..., answerer.processor.tokenizer.eos_token_id] += 100

    answerer.model.lm_head.register_forward_hook(wish_to_end)
    (answer,) = answerer.answer([question_about(answerer, videos / "long.mkv")])
    assert not answer.truncated and len(answer.text) <= 3


def evaluating(model, videos, *names):
    """The arguments that score the model on one question about each video."""
    dialogs = [{"image_id": name, "dialog": [{"question": "What is it?", "answer": "a tone"}]} for name in names]
    write(Path("dialogs.json"), {"dialogs": dialogs})
    command = "evaluate", "--pretrained", model, "--videos", videos, "--split", "val", "--out", "out", "--no-meteor"
    return *command, "dataset.val=dialogs.json", *SETTINGS


@pytest.mark.parametrize("family", ALL)
def test_blind_tests_take_the_picture_and_the_sound_away(model, videos, cli):
    cli(*evaluating(model, videos, "low", "long", "silent", "still"), "--blind", "decode.max_length=2")
    scores = read("out/scores.json")
    assert {"no picture", "no sound", "another video's sound", "no picture and sound"} <= set(scores["blind"]["tests"])
    assert "sound-cut" not in scores["signature"]
    assert ("sound-beyond-stated-30s:1" in scores["signature"]) == model.name.startswith("gemma")


@pytest.mark.parametrize("family", ["gemma3n"])
def test_sound_that_the_context_has_no_room_for_is_cut_aloud(model, videos, cli):
    # A piece has about 200 tokens, so two fit into three quarters of this context.
    config = read(model / "config.json")
    config["text_config"]["max_position_embeddings"] = 600
    write(model / "config.json", config)
    arguments = evaluating(model, videos, "low", "long", "long_and_silent")
    assert "room for 60 s of sound, and does not hear the rest of 1 of the 3 videos: long." in cli(*arguments).err
    assert "sound-cut-at-60s:1" in read("out/scores.json")["signature"]

    assistant = avdialog.load_pretrained(str(model), SETTINGS)
    (warning,) = assistant.open(videos / "long.mkv").warnings
    assert "room for 60 s of sound" in warning and "made for 30 s of sound" in warning
    assert assistant.open(videos / "low.mkv").warnings == []
    given, _ = what_it_is_given(assistant.answerer, question_about(assistant.answerer, videos / "long.mkv"))
    assert len(given["input_features"]) == 2


@pytest.mark.parametrize("family", ALL)
def test_the_sound_can_be_left_out_or_given_as_a_transcript(model, videos):
    whisper = f"extract.transcript.model={tiny_whisper('whisper', says='hello')}"
    for sound, has_transcript in (("none", False), ("transcript", True)):
        answerer = load(model, f"pretrained.sound={sound}", whisper)
        given, _ = what_it_is_given(answerer, question_about(answerer, videos / "low.mkv"))
        assert given.get("input_features") is None
        assert ("hello" in answerer.processor.decode(given["input_ids"][0])) == has_transcript


@pytest.mark.parametrize("family", ["gemma3n"])
def test_beams_are_refused_where_they_would_mix_up_the_pieces_of_sound(model, videos, cli):
    chat = "chat", "--pretrained", model, "--video", videos / "low.mkv", "--question", "What is it?"
    assert "hears only with decode.beams = 1" in cli.refuses(*chat, "decode.beams=2")
    assert cli(*chat, "decode.beams=2", "pretrained.sound=none", *SETTINGS).out.strip()


def test_only_a_model_that_both_sees_and_has_an_audio_encoder_hears(tmp_path):
    def hearing(config):
        config.save_pretrained(tmp_path)
        return open_answerer(ModelChoice(avdialog.load_settings("pretrained"), name=str(tmp_path))).loader.hearing

    assert hearing(hf.Gemma4Config(vision_config={}, audio_config={})) == "audio"
    assert hearing(hf.Qwen2_5OmniThinkerConfig()) == "audio"
    assert hearing(hf.Gemma4Config(vision_config={}, audio_config=None)) == "transcript"
    with pytest.raises(avdialog.UserError, match="does not read pictures"):
        hearing(hf.Qwen2AudioConfig())


@pytest.mark.skipif(bool(find_spec("timm") or find_spec("torchvision")), reason="timm or torchvision is installed")
@pytest.mark.parametrize("family", ["gemma3n"])
def test_a_missing_package_is_named_in_one_line(model, videos, cli, monkeypatch):
    chat = "chat", "--pretrained", model, "--video", videos / "low.mkv", "--question", "What is it?"
    monkeypatch.delitem(hf.AutoModel._model_mapping._extra_content, hf.Gemma3nVisionConfig)
    (line,) = cli.refuses(*chat).splitlines()
    assert "needs timm" in line and "pip install timm" in line

    parts = read(model / "processor_config.json")
    parts["processor_class"] = "Gemma4Processor"
    parts["video_processor"] = {"video_processor_type": "Gemma4VideoProcessor"}
    write(model / "processor_config.json", parts)
    (line,) = cli.refuses(*chat).splitlines()
    assert "needs torchvision" in line and "pip install torchvision" in line
