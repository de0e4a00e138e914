"""Python does what the commands do."""

import pkgutil
import shutil
from pathlib import Path

import pytest

import avdialog
from avdialog import UserError
from tests.helpers import TRAIN_FILE, last, read, same_weights, write
from tests.media import tiny_encoder, write_video
from tests.training.test_state import SHORT, stop_at

pytestmark = pytest.mark.usefixtures("workspace")


def test_no_name_is_that_of_a_subpackage_which_would_replace_it():
    assert not {module.name for module in pkgutil.iter_modules(avdialog.__path__)} & set(avdialog.__all__)


def test_from_stores_to_a_report(capsys):
    settings = avdialog.load_settings("mixer", SHORT)
    (stored,) = avdialog.preprocess(settings, "train")
    assert (stored.source, stored.dialogs) == (TRAIN_FILE, 12) and stored.folder.is_dir()
    avdialog.check(settings, measure=False)
    assert "Ready to train." in capsys.readouterr().out
    with pytest.raises(UserError, match="The check found"):
        avdialog.check(avdialog.change_settings(settings, {"dataset.train": "absent.json"}))

    run = avdialog.train(settings)
    folder, _ = avdialog.evaluate(run, split="val", meteor=False, report=False)
    assert avdialog.write_report(str(folder)).is_file()
    (listed,) = avdialog.list_runs()
    assert (listed["run"], listed["state"], list(listed["scores"])) == (str(run.folder), "finished", ["val"])
    assert avdialog.change_settings(settings, {"train.init_from": run}).train.init_from == run.folder
    assert list(avdialog.table([run], on=["val"]).results["val"]["systems"]) == ["backbone"]


def test_extraction_goes_on_past_a_broken_video_and_then_names_it():
    Path("clips").mkdir()
    write_video(Path("clips/a.mp4"))
    Path("clips/b.mp4").write_text("no video")
    extractor = {"kind": "frames", "model": tiny_encoder("vit"), "size": 32}
    settings = avdialog.load_settings("mixer", {"extract.look": extractor})
    with pytest.raises(UserError, match="1 of 2 videos failed"):
        avdialog.extract_features("clips", settings, out="made")
    outcome = avdialog.extract_features([Path("clips/a.mp4")], settings, out="made")
    assert (outcome.extracted, outcome.skipped) == (0, 1)

    write_video(Path("clips/VA0000.mp4"))
    assert avdialog.extract_features("clips", settings, out="asked", only_in_dialogs=True).extracted == 1
    assert [file.stem for file in Path("asked/look").iterdir()] == ["VA0000"]


@pytest.mark.slow
def test_features_are_extracted_as_for_a_run(cli):
    write_video(Path("clips/a.mp4"))
    write("one.json", {"dialogs": [{"image_id": "a", "dialog": [{"question": "who ?", "answer": "a man"}]}]})
    overrides = {
        "streams": None,
        "streams.look.width": 16,
        "extract.look": {"kind": "frames", "model": tiny_encoder("vit"), "size": 32},
        "dataset": {"train": "one.json", "val": None},
        "train.max_steps": 1,
    }
    settings = avdialog.load_settings("mixer", [*SHORT, overrides])
    avdialog.extract_features("clips", settings)
    run = avdialog.train(settings)
    assert avdialog.extract_features("clips", run=run, out="again").extracted == 1
    assert cli("extract", "clips", "--run", run.folder, "--out", "again").out.startswith("again: 0 extracted, 1 done")


def test_a_stopped_run_goes_on_where_its_data_has_moved(cli):
    cli("train", "--tag", "whole", *SHORT)
    stop_at(2, "--tag", "a", *SHORT)
    shutil.move("data", "moved")
    moved = [f"dataset.train=moved/raw/{TRAIN_FILE.name}", "dataset.val=moved/raw/valid_set4DSTC7-AVSD.json"]
    moved.append("dataset.features=moved/features")
    dialogs = read(f"moved/raw/{TRAIN_FILE.name}")
    dialogs["dialogs"][0]["dialog"][0]["answer"] = "another answer"
    other = f"dataset.train={write('other.json', dialogs)}"
    assert "began with other training data" in cli.refuses("train", "--tag", "a", *SHORT, *moved, other)
    cli("train", "--tag", "a", *SHORT, *moved)
    run = avdialog.Run("models/a")
    assert same_weights(last("a"), last("whole")) and run.settings.dataset.features == Path("moved/features")
    assert run.record.experiment == avdialog.Run("models/whole").record.experiment
    assert "dataset.train was" in cli.refuses("train", "--tag", "a", *SHORT, *moved, other)
