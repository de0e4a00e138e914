"""One name stands for one file, for videos and pictures, in every command."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from avdialog import UserError
from avdialog.data.extracted import read_record, write_extracted
from avdialog.files.videos import find_videos, video_key, video_name
from tests.helpers import QUICK, read, write
from tests.media import grey, tiny_encoder, write_video

pytestmark = pytest.mark.usefixtures("workspace")

FEATURES = Path("data/features/look")
TRAIN = "train", "--tag", "a", *QUICK, "train.max_steps=1", "train.samples=0"


@pytest.fixture
def look():
    """The settings for one stream, `look`, from a tiny encoder."""
    return [
        *("--model", "mixer"),
        f"extract.look={{kind = frames, model = {tiny_encoder('dinov2')}, size = 32}}",
        "streams={i3d_rgb = null, i3d_flow = null, sam = null, vggish = null, look.width = 16}",
    ]


def make(file, shade):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    if file.endswith(".mp4"):
        write_video(file, times=[0], draw=lambda _: grey(shade))
    else:
        Image.fromarray(grey(shade)).save(file)
    return file


def table(path, *files):
    Path(path).write_text("video,question,answer\n" + "".join(f"{file},what ?,this\n" for file in files))
    return path


@pytest.mark.parametrize(
    ("file", "name"),
    [("a/b.c.MP4", "b.c"), ("C:\\pictures\\b.jpg", "b"), ("a:b.mp4", "a:b"), ("b.c", "b.c"), ("a/b", "a/b")],
)
def test_a_name_has_no_folder_or_extension(file, name):
    assert video_name(file) == name


def test_spellings_of_one_name():
    assert video_key("clips/007.png") == video_key("7") != video_key("70")
    assert video_key("cafe\u0301.mp4") == video_key("caf\u00e9") != video_key("Caf\u00e9")


def test_a_folder_of_videos_and_pictures(caplog):
    for file in ("in/a.mp4", "in/a.jpg", "in/b.jpg", "in/one/0.jpg", "in/two/0.jpg"):
        make(file, 0)
    assert find_videos([Path("in")]) == {"a": Path("in/a.mp4"), "b": Path("in/b.jpg")}
    assert "left out pictures that have another file's name: in/a.jpg, in/one/0.jpg, in/two/0.jpg" in caplog.text
    with pytest.raises(UserError, match="have one name"):
        find_videos([Path("in/one"), Path(make("00.png", 1))])


@pytest.mark.parametrize(
    ("first", "second"),
    [("train/0.mp4", "val/0.mp4"), ("train/0.png", "val/0.png"), ("0.mp4", "0.png"), ("007.mp4", "7.mp4")],
)
def test_a_second_extract_overwrites_nothing(cli, look, first, second):
    cli("extract", make(first, 0), *look)
    before = {path: path.read_bytes() for path in FEATURES.iterdir()}
    message = cli.refuses("extract", make(second, 1), make("other.mp4", 2), *look)
    assert second in message and str(Path(first).resolve()) in message
    assert {path: path.read_bytes() for path in FEATURES.iterdir()} == before

    other_stream = "extract.more={kind = frames, model = dinov2, size = 32}", "--streams", "more"
    assert "the name of another" in cli.refuses("extract", second, *look, *other_stream)


def test_a_copy_is_done_and_an_edit_is_made_again_after_the_workspace_moves(cli, look, workspace, monkeypatch):
    cli("extract", make("clips/0.mp4", 0), *look)
    monkeypatch.chdir(shutil.copytree(workspace, workspace.with_name("moved")))
    assert "1 done before" in cli("extract", shutil.copy("clips/0.mp4", "0.mp4"), *look).out

    make("clips/0.mp4", 1)
    preprocess = "preprocess", "--split", "train", *look, f"dataset.train={table('t.csv', 'clips/0.mp4')}"
    assert "clips/0.mp4 has changed since" in cli.refuses(*preprocess)
    assert "made again" in cli("extract", "clips", *look).err
    cli(*preprocess)


def test_features_that_do_not_say_where_their_video_was_are_kept(cli, look):
    cli("extract", make("train/0.mp4", 0), *look)
    path = FEATURES / "0.npz"
    write_extracted(path, np.load(path)["rows"], read_record(path).model_copy(update={"file": None}))
    assert "made from another file" in cli.refuses("extract", make("val/0.mp4", 1), *look)
    assert "1 done before" in cli("extract", "train", *look).out


@pytest.mark.parametrize("suffix", ["mp4", "png"])
def test_no_command_reads_another_files_features(cli, look, suffix):
    trained_on, other = make(f"clips/train/0.{suffix}", 0), make(f"clips/val/0.{suffix}", 1)
    cli("extract", trained_on, *look)
    data = *look, f"dataset.train={table('train.csv', trained_on)}"
    for command in (TRAIN, ["preprocess"]):
        assert "have one name" in cli.refuses(*command, *data, f"dataset.val={table('val.csv', other)}")
    cli(*TRAIN, *data, "dataset.val=null")

    evaluate = "evaluate", "--no-meteor", "dataset.test=test.csv"
    table("test.csv", f"0.{suffix}")
    assert "was trained on 1 of these videos: 0." in cli.refuses(*evaluate)
    for spelling in (other, f"val/0.{suffix}"):  # the second starts at the folder of all clips
        table("test.csv", spelling)
        assert f"{other}. Give each file" in cli.refuses(*evaluate)

    chat = "chat", "--run", "models/a", "--features", "data/features", "--question", "what ?", "--video"
    cli(*chat, trained_on)
    assert f"not from {other}" in cli.refuses(*chat, other)

    cli("extract", other, "--out", "apart", *look)
    assert "named-as-training-videos:1" in cli(*evaluate, "dataset.features=apart").out


def test_tables_in_their_videos_folders_name_different_files(cli, look):
    cli("extract", make("train/0.mp4", 0), *look)
    make("val/0.mp4", 1)
    splits = [f"dataset.{split}={table(f'{split}/metadata.csv', '0.mp4')}" for split in ("train", "val")]
    assert "train/0.mp4 and val/0.mp4 have one name" in cli.refuses(*TRAIN, *look, *splits)


@pytest.mark.parametrize("other", ["val/TR0000.mp4", "train/TR0000.jpg", "train/TR0000.avi"])
def test_files_that_are_not_on_disk_are_told_by_their_paths(cli, other):
    train = f"dataset.train={table('train.csv', 'train/TR0000.mp4')}"
    assert "have one name" in cli.refuses(*TRAIN, train, f"dataset.val={table('val.csv', other)}")
    assert "have one name" in cli.refuses(*TRAIN, f"dataset.train={table('t.csv', 'train/TR0000.mp4', other)}")
    same_file = f"dataset.val={table('val.csv', '/data/train/TR0000.MP4')}"
    assert "also in the training data" in cli.refuses(*TRAIN, train, same_file)


def test_the_rule_holds_for_avsds_layout(cli):
    def dialogs(*files):
        entries = [{"image_id": file, "dialog": [{"question": "what ?", "answer": "this"}]} for file in files]
        return f"dataset.train={write('dialogs.json', {'dialogs': entries})}"

    assert "have one name" in cli.refuses(*TRAIN, dialogs("cats/TR0000.jpg", "dogs/TR0000.jpg"))
    cli(*TRAIN, dialogs("cats/TR0000.jpg", "dogs/TR0001.mp4"))
    assert read("models/a/training_videos.json") == ["TR0000", "TR0001"]


def test_simmcs_corrupt_pictures_are_named_and_do_not_stop_its_preset(cli, nltk_data):
    corrupt = "cloth_store_1416238_woman_4_8"
    make("scenes/good.png", 0)
    content = Path(make(f"scenes/{corrupt}.png", 1)).read_bytes()
    Path(f"scenes/{corrupt}.png").write_bytes(content[: len(content) // 2])
    turn = {"transcript": "hi", "system_transcript": "hello", "system_transcript_annotated": {"act": "GREET"}}
    scenes = enumerate(["good", f"m_{corrupt}"])
    write(
        "s.json", {"dialogue_data": [{"dialogue_idx": n, "scene_ids": {"0": s}, "dialogue": [turn]} for n, s in scenes]}
    )
    preset = [
        *("--model", "mixer_simmc"),
        f"extract={{objects = null, appearance.model = {tiny_encoder('dinov2')}, appearance.size = 32}}",
        "streams={objects = null, appearance.width = 16}",
        "backbone={name = backbone, pretrained = false}",
        "input.max_length=256",
        'dataset={train = "s.json", val = "s.json", test = "s.json", allow_overlap = true}',
    ]
    assert f"{corrupt}.png is damaged" in cli("extract", "scenes", *preset).err
    for command in ([*TRAIN, *preset], ["evaluate"]):
        assert "appearance is masked for 1 of 2 videos" in cli(*command).err

    Path("scenes/other.png").write_bytes(content[: len(content) // 2])
    assert "1 of 3 videos failed" in cli.refuses("extract", "scenes", *preset)
