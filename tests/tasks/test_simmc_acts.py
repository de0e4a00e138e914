"""SIMMC's acts as text, which does not depend on the order of a file's keys."""

import pytest

from avdialog.config.settings import DatasetSettings
from avdialog.tasks import get_task
from tests.helpers import read, write


def reordered(value, order):
    if isinstance(value, dict):
        return {key: reordered(value[key], order) for key in order(value)}
    if isinstance(value, list):
        return [reordered(entry, order) for entry in value]
    return value


def dialogs_of(path):
    return get_task(DatasetSettings(reader="simmc", train=path), "train").dialogs()


@pytest.mark.parametrize("order", [list, sorted, reversed])
def test_an_act_is_written_in_one_order(tmp_path, order):
    slots = {"Object ID: 7": {"size": "M", "price": 9.99}, "Object ID: 12": {"availableSizes": ["S", "L"]}}
    attributes = {"slot_values": slots, "request_slots": ["size", "price"], "objects": [7, 12], "note": "new"}
    turn = {"transcript": "hi", "system_transcript": "here"}
    turns = [turn | {"system_transcript_annotated": {"act": "INFORM:COMPARE", "act_attributes": attributes}}, turn]
    content = {"dialogue_data": [{"dialogue_idx": 1, "scene_ids": {"0": "shop", "1": "m_till"}, "dialogue": turns}]}

    first, second = dialogs_of(write(tmp_path / "simmc.json", reordered(content, order)))
    assert first.caption == (
        "INFORM:COMPARE, slot values: (Object ID: 7: (price: 9.99, size: M), Object ID: 12: (availableSizes: (S, L))), "
        "request slots: (size, price), objects: (7, 12), note: new"
    )
    assert (first.video, second.video, second.caption) == ("shop", "till", "")


def test_the_official_file_reads_the_same_with_its_keys_reversed(testdata, tmp_path):
    path = testdata / "data/simmc/simmc2_dials_dstc10_dev.json"
    dialogs = dialogs_of(path)
    assert len(dialogs) == 3494
    assert dialogs_of(write(tmp_path / "reversed.json", reordered(read(path), reversed))) == dialogs
