"""Each input of a feature changes in turn, and nothing stale is reused."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from avdialog import UserError, load_settings
from avdialog.config.settings import ExtractorSettings
from avdialog.data.extracted import Origin, read_record, write_extracted
from avdialog.data.store import Source
from avdialog.extract.encoders import model_files_id
from avdialog.extract.extraction import Extraction, extract_to_files
from avdialog.files import formats
from avdialog.files.videos import among_videos, video_id
from avdialog.inference.loaders import FileLoader
from avdialog.inference.stream_loader import check_extractors
from avdialog.tasks import get_task
from avdialog.training.examples import _check_tower_weights
from tests.helpers import read, write
from tests.media import tiny_encoder, tiny_whisper

pytestmark = pytest.mark.filterwarnings("ignore:At least one mel filter")

FEATURES = Path("out/look/a.npz")


def draw(middle=0, path="in/a.bmp"):
    """A picture whose file has the same size, time and ends, whatever its middle."""
    pixels = np.zeros((480, 640, 3), np.uint8)
    pixels[200:280] = middle
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    os.utime(path, (1e9, 1e9))
    return Path(path)


def change_weights(model="dinov2"):
    path = f"{model}/model.safetensors"
    save_file({name: tensor + 0.1 for name, tensor in load_file(path).items()}, path, {"format": "pt"})


def change_json(path, **changes):
    write(path, read(path) | changes)


def extraction(**changes):
    settings = ExtractorSettings(**{"kind": "frames", "model": "dinov2", "size": 32} | changes)
    return Extraction({"look": settings}, torch.device("cpu"))


def extracted(video="in/a.bmp", **changes):
    """How many videos were extracted."""
    return extract_to_files(extraction(**changes), {"a": Path(video)}, Path("out")).extracted


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(formats, "KNOWN_HASHES", tmp_path / "hashes")
    tiny_encoder("dinov2")
    draw()


MODEL_CHANGES = {
    "weights": change_weights,
    "configuration": lambda: change_json("dinov2/config.json", layer_norm_eps=0.1),
    "preprocessor": lambda: change_json("dinov2/preprocessor_config.json", image_mean=[0, 0, 0]),
}


@pytest.mark.parametrize("change", MODEL_CHANGES.values(), ids=MODEL_CHANGES)
def test_a_changed_model_is_refused_by_its_features_its_run_and_its_backbone(change):
    extracted()
    before = FEATURES.read_bytes()
    run = SimpleNamespace(origins={"look": read_record(FEATURES).origin}, folder="run")
    tower = "backbone.name=dinov2", "streams.sound=null"
    tokens = {"video": Origin(kind="tower", model="dinov2", weights=model_files_id("dinov2"))}
    checks = [
        extracted,
        lambda: check_extractors(run, extraction()),
        lambda: _check_tower_weights(tokens, load_settings("smolvlm", tower)),
    ]
    for check in checks:
        check()
    change()
    for check in checks:
        with pytest.raises(UserError, match="weights"):
            check()
    assert FEATURES.read_bytes() == before


@pytest.mark.parametrize("setting", [{"size": 48}, {"seconds": 2}, {"kind": "differences"}], ids=str)
def test_a_changed_setting_is_refused(setting):
    extracted()
    with pytest.raises(UserError, match="Give another --out"):
        extracted(**setting)


def test_a_picture_that_changes_in_its_middle_is_made_again_and_another_of_its_name_is_refused():
    extracted()
    before = np.load(FEATURES)["rows"]
    assert extracted(draw(255)) == 1 and not np.allclose(np.load(FEATURES)["rows"], before)
    with pytest.raises(UserError, match="the name of another"):
        extracted(draw(100, "other/a.bmp"))


def test_a_store_notices_a_changed_picture_that_a_table_names_from_its_own_folder():
    extracted(draw(path="pictures/train/a.bmp"))
    write("rows.json", [{"video": "train/a.bmp", "question": "what ?", "answer": "red"}])
    data = "streams=null", "streams.look.width=16", "dataset={reader = table, train = rows.json, features = out}"
    source = Source(load_settings("mixer", data), "train")
    source.store()
    draw(255, "pictures/train/a.bmp")
    with pytest.raises(UserError, match="has changed since"):
        source.store()


def test_what_shapes_no_features_makes_none_again():
    extracted()
    shutil.copytree("dinov2", "renamed")
    Path("renamed/README.md").write_text("A card.")
    assert extracted(shutil.copy("in/a.bmp", "a.bmp"), model="renamed", batch_size=1) == 0


def test_a_hub_model_is_told_by_the_files_of_its_revision(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    assert model_files_id("made/up") is None
    repository = Path("hub/models--made--up")
    (repository / "refs").mkdir(parents=True)
    ids = []
    for revision in ("a" * 40, "b" * 40):
        shutil.copytree("dinov2", repository / "snapshots" / revision)
        (repository / "refs/main").write_text(revision)
        ids.append(model_files_id("made/up"))
        assert ids[-1] == model_files_id("dinov2")
        change_weights()
    assert ids[0] != ids[1]


def test_an_adapter_is_told_by_its_base_too():
    Path("adapter").mkdir()
    write("adapter/adapter_config.json", {"base_model_name_or_path": "dinov2"})
    save_file({"a": torch.ones(1)}, "adapter/adapter_model.safetensors")
    before = model_files_id("adapter")
    change_weights()
    assert before != model_files_id("adapter")


def test_a_transcripts_origin_follows_all_that_writes_it():
    tiny_whisper("distilled", "hello", 2)
    tiny_whisper("whole", "hello")
    changes = [
        lambda: None,
        lambda: change_weights("distilled"),
        lambda: change_weights("whole"),
        lambda: change_json("distilled/generation_config.json", num_beams=2),
    ]
    origins = set()
    for change in changes:
        change()
        origins.add(extraction(kind="speech", model="distilled", speech_detector="whole").origin("look"))
    assert len(origins) == len(changes)


def test_features_with_unknown_weights_and_a_short_id_are_kept_and_still_compared():
    extracted()
    record = read_record(FEATURES)
    short = record.source.rpartition("-")[0]
    unknown = record.origin.model_copy(update={"weights": None})
    write_extracted(FEATURES, np.load(FEATURES)["rows"], record.model_copy(update={"source": short, "origin": unknown}))
    assert extracted() == 0
    other = video_id(draw(255, "b.bmp"))
    assert among_videos([record.source, other, "1-aa"], [record.source]) == {record.source}
    assert among_videos([short], [record.source]) and among_videos([record.source], [short])


def test_a_remembered_hash_is_used_until_the_file_is_written(monkeypatch):
    monkeypatch.setattr(formats, "LARGE_BYTES", 0)
    path = draw()
    first = formats.content_id(path)
    assert not formats.KNOWN_HASHES.exists()  # it was written just now
    monkeypatch.setattr(formats, "SETTLED_SECONDS", -1)
    formats.content_id(path)
    (known,) = formats.KNOWN_HASHES.iterdir()
    assert known.read_text() == first
    known.write_text("remembered")
    assert formats.content_id(path) == "remembered"
    assert formats.content_id(draw(255)) not in (first, "remembered")


def test_a_baselines_data_follows_its_videos_and_references_but_not_their_place():
    turns = [{"question": "what ?", "answer": "__UNDISCLOSED__"}]
    write("test.json", {"dialogs": [{"image_id": "a", "dialog": turns}]})

    def data(videos, reference):
        answered = [turns[0] | {"answer": reference}]
        write("references.json", {"dialogs": [{"image_id": "a", "dialog": answered}]})
        settings = load_settings("mixer", ["dataset.test=test.json", "dataset.references=references.json"])
        return FileLoader(settings, Path(videos)).split(get_task(settings.dataset, "test")).fingerprint

    shutil.copytree("in", "copy", copy_function=shutil.copyfile)
    draw(255, "other/a.bmp")
    assert data("in", "red") == data("copy", "red")
    assert len({data("in", "red"), data("other", "red"), data("in", "blue")}) == 3
