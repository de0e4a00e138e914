import io
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import avdialog
from avdialog import Run, UserError
from avdialog.cli.main import run
from avdialog.data.extracted import read_record, write_extracted
from avdialog.demo.setup import make_demo_workspace
from avdialog.dialog.question import make_question
from avdialog.files.videos import video_id
from tests.helpers import QUICK, blocks, made_up_record, read, write
from tests.media import tiny_encoder, tiny_llava, write_video

TEST_FILE = "data/raw/test_set4DSTC7-AVSD.json"
TINY = [
    *(f"extract.{name}.{change}" for name in ("appearance", "motion") for change in ("model=dinov2", "size=32")),
    "extract.sound.model=whisper",
]


@pytest.fixture(scope="session")
def filmed_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("filmed") / "work space"
    make_demo_workspace(folder, video=True, train=6, val=1, test=3)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        tiny_encoder("dinov2"), tiny_encoder("whisper"), tiny_llava()
        assert run(["extract", "data/videos", *TINY]) == 0
        widths = ["streams.appearance.width=16", "streams.motion.width=32", "streams.sound.width=16"]
        # Barely trained and with large weights, so that any change in the input shows in the answer.
        loud = ["backbone.config.init_std=1.0", "train.max_steps=1", "input.caption=cap"]
        assert run(["train", "--tag", "mixer", *QUICK, *widths, *loud]) == 0
    return folder


@pytest.fixture
def filmed(filmed_once, tmp_path, monkeypatch):
    """The video demo's workspace at a tiny size. Its presets name the real encoders, and its run the tiny ones."""
    monkeypatch.chdir(shutil.copytree(filmed_once, tmp_path / "work space"))


def replayed(assistant, folder):
    """What a conversation and `evaluate` say to each test question, with the same history."""
    ours, theirs = [], []
    described = {
        d["image_id"]: {key: d.get(key, "") for key in ("caption", "summary")} for d in read(TEST_FILE)["dialogs"]
    }
    for dialog in read(f"{folder}/answers.json")["dialogs"]:
        *history, last = dialog["dialog"]
        chat = assistant.open(f"data/videos/{dialog['image_id']}.mp4", **described.get(dialog["image_id"], {}))
        chat.history += [avdialog.Turn(turn["question"], turn["answer"]) for turn in history]
        answer = chat.ask(last["question"])
        ours.append((answer.text, list(answer.span) if "reason" in last else None))
        theirs.append((last["answer"], last["reason"][0]["timestamp"] if "reason" in last else None))
    return ours, theirs


@pytest.mark.parametrize("features", [None, "data/features"])
def test_a_conversation_gives_the_answers_and_spans_of_evaluate(filmed, cli, features):
    shutil.copy(TEST_FILE, TEST_FILE.replace("DSTC7", "DSTC10"))
    cli("evaluate", "--dstc", 10)
    ours, theirs = replayed(avdialog.load_run("models/mixer", features=features), "models/mixer/dstc10")
    assert ours == theirs and len({text for text, _ in ours}) > 6 and all(0 <= a < b <= 2.1 for _, (a, b) in ours)


def test_it_does_so_with_captions_and_the_organisers_features_too(workspace, cli):
    cli("train", "--tag", "a", *QUICK, "backbone.config.init_std=1.0", "train.max_steps=1")
    shutil.copy(TEST_FILE, TEST_FILE.replace("DSTC7", "DSTC10"))
    Path("data/raw/test_set4DSTC10-AVSD_multiref+reason.json").unlink()
    cli("evaluate", "--dstc", 10)
    ours, theirs = replayed(avdialog.load_run("models/a", features="data/features"), "models/a/dstc10")
    assert ours == theirs and len({text for text, _ in ours}) > 6 and all(span for _, span in ours)


def test_an_extractors_folder_may_move_and_nothing_else_may_change(filmed, cli):
    asking = "chat", "--video", "new_clip.mp4", "--question", "What?"
    before = cli(*asking).out
    Path("moved").mkdir()
    Path("whisper").rename("moved/whisper")
    assert cli(*asking, "extract.sound.model=moved/whisper").out == before
    for change in ("extract.sound.model=dinov2", "extract.motion.size=48"):
        assert "only batch_size and precision can change" in cli.refuses(*asking, change)


def test_the_command_keeps_the_history_and_reads_questions_from_input(filmed, cli, monkeypatch):
    chat = avdialog.load_run("models/mixer").open("new_clip.mp4")
    expected = [" ".join(chat.ask("What is </s> it?").text.split()) for _ in range(2)]
    assert expected[0] != expected[1] and [turn.question for turn in chat.history] == ["What is </s> it?"] * 2
    assert cli("chat", "--video", "new_clip.mp4", *["--question", "What is </s> it?"] * 2).out.splitlines() == expected
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeffWhat is </s> it?\r\n\nWhat is </s> it?"))
    assert cli("chat", "--video", "new_clip.mp4").out.splitlines() == expected


def test_a_silent_video_goes_without_sound_and_mistakes_are_named(filmed, cli):
    assert "no rows of sound" in cli("chat", "--video", write_video("silent.webm"), "--question", "What?").err
    assert "is not a file" in cli.refuses("chat", "--video", "absent.mp4")
    assert "not a video" in cli.refuses("chat", "--video", TEST_FILE)
    assert "is empty" in cli.refuses("chat", "--video", "new_clip.mp4", "--question", " ")
    assert "Looked in data/features/motion" in cli.refuses("chat", "--video", "X", "--features", "data/features")
    assert "go together" in cli.refuses("evaluate", "--pretrained", "llava")


def test_other_features_of_the_same_width_are_refused(filmed, cli):
    cli("extract", "data/videos", "--out", "other", *TINY, "extract.motion.size=48")
    assert "size = 32" in cli.refuses("evaluate", "dataset.features=other")
    assert "size = 48" in cli.refuses("chat", "--video", "TE0000", "--features", "other")
    widths = [f"streams.{name}.width={stream.width}" for name, stream in Run("models/mixer").settings.streams.items()]
    again = "train", "--tag", "b", *QUICK, *widths, "train.max_steps=1", "train.init_from=models/mixer"
    assert re.search(r"New weights: (projections\.1\.\w+(, |\.$)){6}", cli(*again, "dataset.features=other").err, re.M)
    shutil.copy("other/motion/TE0001.npz", "data/features/motion")
    assert "The stream motion mixes two kinds of features" in cli.refuses("evaluate", "--run", "models/mixer")


def test_a_run_on_the_organisers_features_takes_only_files_of_them(trained, cli):
    assert "cannot read a video file" in cli.refuses("chat", "--video", write_video("TE0000.mp4"))
    asking = "chat", "--video", "TE0000.mp4", "--features", "data/features", "--question", "what ?"
    assert "trained with captions" in cli(*asking).err and "captions" not in cli(*asking, "--caption", "a hall").err
    source = video_id(Path("TE0000.mp4"))
    for path in Path("data/features/i3d_rgb_testset").iterdir():
        write_extracted(
            path.with_suffix(".npz"), np.load(path), made_up_record({"kind": "frames", "model": "mine"}, source, 9)
        )
        path.unlink()
    for message in (cli.refuses("evaluate"), cli.refuses(*asking)):
        assert "the organisers' I3D) as its stream i3d_rgb, but data/features has features from mine" in message


def test_transcripts_stand_in_for_captions(workspace, cli):
    arguments = "train", "--tag", "a", *QUICK, "train.max_steps=1", "dataset.transcripts=true"
    assert "no transcript of 12 of 12 videos" in cli.refuses(*arguments)
    origin = {"kind": "speech", "model": "mine"}
    for path in Path("data/features/sam").iterdir():
        record = made_up_record(origin, "", 9, text=f"this is {path.stem}")
        write_extracted(Path(f"data/features/transcript/{path.stem}.json"), np.empty(0), record)
    cli(*arguments, "backbone.config.init_std=1.0")  # large weights, so that the caption shows in the answer
    assert Run("models/a").origins["transcript"].as_json() == origin
    assistant = avdialog.load_run("models/a", features="data/features")
    with_none, with_its_text, with_another = (
        assistant.open("TR0003", caption=caption).ask("what ?") for caption in ("", "this is TR0003", "this is TR0004")
    )
    assert with_none == with_its_text != with_another
    assert "input.caption = sum skips" in cli.refuses(*arguments, "input.caption=sum")

    other = made_up_record(origin | {"model": "theirs"}, "", 9, text="")
    write_extracted(Path("data/features/transcript/VA0000.json"), np.empty(0), other)
    assert "mixes two kinds" in cli.refuses("evaluate", "--split", "val")
    assert "has features from theirs" in cli.refuses("chat", "--video", "VA0000", "--features", "data/features")


def test_damaged_and_newer_records_are_refused(tmp_path):
    with pytest.raises(UserError, match="from a newer avdialog"):
        read_record(write(tmp_path / "a.json", {"format": "features", "version": 99}))
    with pytest.raises(UserError, match=r"a\.json is damaged"):
        read_record(write(tmp_path / "a.json", {"format": "features", "version": 1}))


def test_a_pretrained_model_is_scored_from_the_videos_as_it_chats(filmed, cli):
    overrides = ["extract.transcript=null", "decode.max_length=6"]
    arguments = "evaluate", "--pretrained", "llava", "--videos", "data/videos", "--no-meteor", *overrides
    assert "CIDEr" in cli(*arguments, "--out", "out").out and Path("out/report.html").exists()
    assistant = avdialog.load_pretrained("llava", overrides)
    ours, theirs = replayed(assistant, "out")
    assert ours == theirs and len(set(ours)) > 3

    chat = assistant.open("new_clip.mp4", caption="<image>")
    chat.ask("is <image> or <end> there?")
    dialog = avdialog.Dialog("", chat.history, "<image>")
    media = assistant.answerer.loader.open(Path("new_clip.mp4"), dialog).whole
    prompt = assistant.answerer.prompt(make_question(dialog, media), 4)
    assert prompt.count("<image>") == 4 and prompt.count("<end>") == 1 and "is < image> or < end> there?" in prompt

    Path("data/videos/TE0001.mp4").unlink()
    assert "lacks 1 of the 3 videos" in cli.refuses(*arguments)
    assert "does not read pictures" in cli.refuses("chat", "--pretrained", "whisper", "--video", "new_clip.mp4")


@pytest.mark.slow
def test_check_download_also_fetches_the_extractors(filmed, cli):
    widths = "streams.appearance.width=16", "streams.motion.width=32", "streams.sound.width=16"
    assert "all that it needs is cached" in cli("check", "--download", *TINY, *widths).out
    assert "./gone does not exist" in cli.refuses("check", "--download", *TINY, *widths, "extract.sound.model=./gone")


def test_an_exports_card_leads_from_videos_to_scores(filmed, cli):
    cli("evaluate", "--no-meteor")
    cli("export", "--run", "models/mixer", "--out", "MODEL")
    shutil.copy(TEST_FILE, "YOUR_DIALOGS")
    shutil.copytree("data/videos", "YOUR_VIDEOS")
    _, extract, evaluate = (
        line.split()[1:] for line in blocks(Path("MODEL/README.md").resolve(), "sh")[0].splitlines()
    )
    assert "`avdialog extract VIDEOS` makes the features" in cli.refuses(*evaluate)
    cli(*extract)
    cli(*evaluate, "--no-meteor")
    assert read("results/answers.json") == read("models/mixer/dstc7/answers.json")
