import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from avdialog.data.extracted import write_extracted
from tests.helpers import QUICK, TRAIN_FILE, made_up_record, read, write

VAL_FILE = "data/raw/valid_set4DSTC7-AVSD.json"
TRAIN = "train", "--tag", "a", *QUICK, "train.max_steps=1", "train.samples=0"
EVALUATE = "evaluate", "--no-meteor", "--no-report", "--json"
ALLOWED = "dataset.allow_overlap=true"


pytestmark = pytest.mark.usefixtures("workspace")


@pytest.fixture
def seen(workspace):
    return write("seen.json", {"dialogs": read(TRAIN_FILE)["dialogs"][:2]})


def signature(cli, *arguments):
    return json.loads(cli(*EVALUATE, *arguments).out)["signature"]


@pytest.mark.parametrize("command", [TRAIN, ("check", "--no-measure")])
@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["dataset.test=seen.json"], "2 videos of the test split seen.json are also in the training data"),
        (["dataset.val=seen.json"], "2 videos of the val split seen.json are also in the training data"),
        (["dataset.dstc8=seen.json"], "2 videos of the test split seen.json are also in the training data"),
        ([f"mixture.more.train={VAL_FILE}"], "3 videos of the val split"),
        ([f"dataset.test={VAL_FILE}"], "3 videos of the test split .* would also choose the checkpoint"),
    ],
)
def test_train_and_check_refuse_a_leak(cli, seen, command, overrides, cause):
    message = cli.refuses(*command, *overrides)
    assert re.search(cause, message) and ALLOWED in message and not Path("models/a").exists()


@pytest.mark.slow
def test_an_overlap_that_is_asked_for_is_in_the_signature(cli, seen):
    cli(*TRAIN, "dataset.test=seen.json", ALLOWED)
    assert "|trained-on-videos:2|" in signature(cli)
    for command in ("table", "compare"):
        for style in ("latex", "csv"):
            assert "(leak)" in cli(command, "models/a", "--format", style).out
    cli("export", "--run", "models/a", "--out", "shared")
    assert ALLOWED in cli.refuses(*EVALUATE, "--run", "shared")


@pytest.mark.parametrize("folder", ["models/small", "shared"])
def test_evaluate_refuses_videos_that_trained_a_run_or_chose_its_checkpoint(cli, trained, seen, folder):
    cli("export", "--run", trained, "--out", "shared")
    run = "--run", folder
    assert "was trained on 2 of these" in cli.refuses(*EVALUATE, *run, "dataset.test=seen.json")
    assert "was trained on 2 of these" in cli.refuses(*EVALUATE, *run, "--split", "val", "dataset.val=seen.json")
    assert "was chosen on 3 of these" in cli.refuses(*EVALUATE, *run, f"dataset.test={VAL_FILE}")
    assert "|chosen-on-videos:3|" in signature(cli, *run, f"dataset.test={VAL_FILE}", ALLOWED)
    assert "|chosen-on-videos:3|" in signature(cli, *run, "--split", "val")


def test_a_checkpoint_that_nothing_chose_may_be_scored_on_the_validation_videos(cli, trained):
    cli("export", "--run", trained, "--checkpoint", "last", "--out", "shared")
    assert "-on-videos" not in signature(cli, f"dataset.test={VAL_FILE}", "--checkpoint", "last")
    assert "-on-videos" not in signature(cli, f"dataset.test={VAL_FILE}", "--run", "shared")
    cli("average", "--run", trained, "best", "last")
    assert "was chosen on" in cli.refuses(*EVALUATE, f"dataset.test={VAL_FILE}", "--checkpoint", "average")


def test_a_run_that_recorded_no_validation_videos_has_them_read_from_its_split(cli, trained):
    (trained / "seen_videos.json").unlink()
    assert "was chosen on 3 of these" in cli.refuses(*EVALUATE, f"dataset.test={VAL_FILE}")


def test_what_a_parent_has_seen_counts_too(cli, trained, seen):
    write("other.json", {"dialogs": read(TRAIN_FILE)["dialogs"][5:]})
    child = *TRAIN, f"train.init_from={trained}", "dataset.train=other.json", "dataset.val=null"
    assert f"all that {trained} was trained on" in cli.refuses(*child, "dataset.test=seen.json")
    assert "choose the checkpoint" in cli.refuses(*child, f"dataset.test={VAL_FILE}")
    cli(*child)
    assert "was chosen on" in cli.refuses(*EVALUATE, "--run", "models/a", f"dataset.test={VAL_FILE}")


def test_a_renamed_copy_of_a_training_video_is_a_leak(cli):
    origin = {"kind": "sound", "model": "made-up"}
    for video, content in {"a": "1-aa", "b": "2-bb", "copy": "1-aa"}.items():
        write_extracted(
            Path(f"data/features/own/{video}.npz"), np.ones((2, 3), "f4"), made_up_record(origin, content, 2)
        )
        write(f"{video}.json", [{"video": video, "question": "what ?", "answer": "red"}])
    data = "streams=null", "streams.own.width=3", "dataset={reader = table, train = a.json, val = null}"
    assert "training data: copy" in cli.refuses(*TRAIN, *data, "dataset.test=copy.json")
    cli(*TRAIN, *data, "dataset.test=b.json")
    assert "these videos: copy" in cli.refuses(*EVALUATE, "dataset.test=copy.json")
    write_extracted(Path("apart/own/a.npz"), np.ones((2, 3), "f4"), made_up_record(origin, "3-cc", 2))
    namesake = f"dataset.test={shutil.copy('a.json', 'namesake.json')}", "dataset.features=apart"
    assert "|named-as-training-videos:1|" in signature(cli, *namesake)


def test_a_table_that_names_no_videos_is_not_tested_on_itself(cli):
    shutil.copy(write("rows.json", [{"question": "what ?", "answer": "red"}]), "other.json")
    data = "streams=null", "dataset={reader = table, train = rows.json, val = null}"
    assert "would train on the test split" in cli.refuses(*TRAIN, *data, "dataset.test=rows.json")
    assert "would be chosen on" in cli.refuses(*TRAIN, *data, "dataset.val=other.json", "dataset.test=other.json")
    cli(*TRAIN, *data, "dataset.val=other.json")
    assert "was chosen on other.json" in cli.refuses(*EVALUATE, "dataset.test=other.json")
    assert "was trained on rows.json" in cli.refuses(*EVALUATE, "dataset.test=rows.json")
