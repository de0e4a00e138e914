"""By default a model reads all that its context holds, has room for its answer, and decodes as `transformers` does."""

import json
from pathlib import Path

import pytest
import torch
import transformers as hf

import avdialog
from avdialog import Turn
from avdialog.data.arrays import align
from avdialog.extract.decode import VideoFile
from tests.helpers import QUICK, read, write
from tests.media import tiny_llava, write_video
from tests.video_models import stock_inputs, tiny_video_model

QUESTIONS = ["What is it?", "It is a red circle?", "What", "Frame from seconds?", "a a a", "user It is"]
DEAF = "extract.transcript=null"


@pytest.fixture
def clip(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("videos").mkdir()
    write_video(Path("videos/a.mp4"))
    return Path("videos/a.mp4")


def model_that_ends(family, **generation):
    """A tiny model, whose generation settings give it so many end tokens that its answers have many lengths."""
    tiny_video_model(family)
    config = hf.GenerationConfig(eos_token_id=[1, 2, *range(20, 250, 16)], pad_token_id=1, **generation)
    config.suppress_tokens = [3, 4, 8]  # a real model never writes the tokens that stand for a video
    config.save_pretrained(family)
    return hf.AutoModelForImageTextToText.from_pretrained(family), hf.AutoTokenizer.from_pretrained(family)


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize(
    ("family", "generation"),
    [("smolvlm", {}), ("qwen2_5_vl", {"repetition_penalty": 3.0}), ("smolvlm", {"no_repeat_ngram_size": 1})],
)
def test_a_pretrained_model_answers_as_the_librarys_generate_does(cli, clip, family, generation, beams):
    model, tokenizer = model_that_ends(family, **generation)
    video = VideoFile(clip)
    pictures = list(video.pictures(video.even_times(4)))
    expected = []
    for question in QUESTIONS:
        inputs = stock_inputs(family, pictures, video.seconds, [question])
        with torch.no_grad():
            ids = model.generate(**inputs, do_sample=False, num_beams=beams, max_new_tokens=24)
        new = ids[0, inputs["input_ids"].shape[1] :].tolist()
        ended = new[-1] in model.generation_config.eos_token_id
        expected.append(tokenizer.decode(new[:-1] if ended else new, skip_special_tokens=True).strip())
    assert len(set(map(len, expected))) > 1

    write("test.json", [{"video": "a", "question": question, "answer": "x"} for question in QUESTIONS])
    settings = DEAF, 'pretrained.instruction=""', f"decode.beams={beams}", "decode.max_length=24"
    table = "dataset.reader=table", "dataset.test=test.json", "extract.video={kind = tower, size = 32, frames = 4}"
    cli("evaluate", "--pretrained", family, "--videos", "videos", "--out", "out", "--no-meteor", *settings, *table)
    assert [entry["dialog"][-1]["answer"] for entry in read("out/answers.json")["dialogs"]] == expected


@pytest.mark.parametrize("name", ["smolvlm", "llava"])
def test_a_baseline_reads_all_that_fits_and_marks_what_does_not(cli, clip, name):
    tiny_video_model(name) if name == "smolvlm" else tiny_llava()
    assistant = avdialog.load_pretrained(name, [DEAF, "decode.max_length=2"])

    def answer(rounds, caption=""):
        chat = assistant.open(clip, caption=caption)
        chat.history = [Turn("What is it?", "red")] * rounds
        return chat.ask("What?")

    assert not answer(6, "red " * 20).input_cut
    assert answer(2000).input_cut and answer(0, "a " * 4000).input_cut

    rows = [{"video": "a", "question": "What?", "answer": "red", "about": "a " * words} for words in (1, 4000)]
    write("test.json", rows)
    table = "dataset.reader=table", "dataset.test=test.json", "dataset.columns.caption=about", "decode.max_length=2"
    printed = cli("evaluate", "--pretrained", name, "--videos", "videos", "--no-meteor", "--json", DEAF, *table).out
    assert "|inputs-cut:1|answers-cut:2|" in json.loads(printed)["signature"]


@pytest.mark.parametrize("preset", ["pretrained", "smolvlm", "qwen_vl_7b", "mixer_smollm", "mixer_t5", "mixer_video"])
def test_only_the_published_recipe_has_its_limits(preset):
    settings = avdialog.load_settings(preset)
    assert settings.input.history is settings.input.max_length is settings.decode.max_length is None
    assert settings.decode.length_reward == 0 and settings.input.alignment == "per_stream"


def test_the_published_programs_settings_keep_its_recipe(tmp_path):
    (tmp_path / "theirs.conf").write_text("mixer { task = avsd, bart_size = large }")
    for settings in avdialog.load_settings("mixer"), avdialog.load_settings("mixer", config=tmp_path / "theirs.conf"):
        reads, decode = settings.input, settings.decode
        assert (reads.alignment, reads.history, reads.max_length) == ("shortest", 3, 1024)
        assert (decode.beams, decode.min_length, decode.max_length, decode.length_reward) == (5, 1, 20, 0.3)


def test_a_stream_of_one_row_cuts_no_other():
    reads = avdialog.load_settings("mixer_video").input
    kept = align([torch.rand(30, 2).numpy(), torch.rand(1, 2).numpy()], reads.rows, reads.alignment)
    assert [len(rows) for rows in kept] == [30, 1]


def test_a_run_has_room_for_its_training_answers_and_no_more_than_it_can_write(cli, workspace):
    write("train.json", [{"video": "a", "question": "what ?", "answer": " ".join(["red"] * 100)}])
    write("test.json", [{"video": "b", "question": "what ?", "answer": "red"}])
    table = "dataset={reader = table, train = train.json, val = null, test = test.json}", "streams=null"
    cli("train", "--tag", "a", *QUICK, *table, "train.max_steps=1", "decode.max_length=null", "decode.length_reward=0")
    cli("export", "--run", "models/a", "--out", "shared")

    def room(folder, *overrides):
        return avdialog.load_run(folder, overrides).answerer.generator.decode.max_length

    assert 200 < room("models/a") == room("shared") < 256
    assert room("models/a", "decode.max_length=400") == 256  # the demo's BART has so many positions
    cli("evaluate", "--no-meteor", "decode.max_length=400", "decode.method=sample", "decode.epsilon=0")
