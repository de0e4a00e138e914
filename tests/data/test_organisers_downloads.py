"""A new user has some of the organisers' downloads, and each message names the command that works next."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.helpers import QUICK


def remove(*patterns):
    for pattern in patterns:
        for folder in Path("data/features").glob(pattern):
            shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def downloads(workspace):
    remove("sam*")
    Path("data/features/vggish/TR0000.npy").unlink()


@pytest.mark.parametrize("command", ["preprocess", "train", "check"])
def test_the_published_recipe_names_the_preset_for_them_before_it_reads_a_file(cli, command):
    Path("data/features/i3d_rgb/TR0001.npy").write_text("damaged")
    message = cli.refuses(command, "--model", "mixer")
    assert "python train.py --model mixer_official" in message
    assert "mixer_text" not in message and "damaged" not in message


def test_a_missing_stream_is_named_before_the_backbone_is_fetched(cli):
    assert "mixer_official" in cli.refuses("train", "--model", "mixer", "backbone.name=./not-there")


def test_the_commands_that_it_names_work(cli):
    message = cli.refuses("preprocess")
    cli("preprocess", *re.search(r"python data/preprocess.py (.*)", message)[1].split())
    cli("preprocess", "--model", "bart", *re.search(r"add `(.*)`", message)[1].split())


def test_with_no_features_the_model_of_text_alone_is_named(cli):
    remove("*")
    message = cli.refuses("preprocess")
    assert "python train.py --model mixer_text" in message and "mixer_official" in message


def test_without_the_sound_the_override_that_goes_without_is_named(cli):
    official = "preprocess", "--model", "mixer_official"
    remove("vggish_testset")
    message = cli.refuses(*official)
    assert "data/features/vggish_testset" in message
    cli(*official, *shlex.split(re.search(r"add (.*)\.", message)[1]))
    remove("vggish")
    cli(*official, re.search(r"add `(.*)`", cli.refuses(*official))[1])


def test_training_needs_no_test_features_and_evaluating_says_where_they_go(cli):
    remove("*_testset")
    assert "Only evaluating needs them" in cli.refuses("preprocess", "--model", "mixer_official")
    cli("train", "--model", "mixer_official", *QUICK, "train.max_steps=1")
    assert "Put their files in data/features/i3d_rgb_testset" in cli.refuses("evaluate")


def test_missing_dialogs_name_their_own_repository(cli):
    message = cli.refuses("preprocess", "--split", "train", "dataset.train=mine.json")
    assert "mine.json do not exist" in message and "GitHub" not in message
    shutil.rmtree("data/raw")
    assert "DSTC8-AVSD_official" in cli.refuses("preprocess", "--split", "test", "dataset.dstc=8")


def test_answers_that_had_no_references_are_scored_by_the_command_that_is_named(cli):
    Path("data/raw/test_set4DSTC7-AVSD_multiref.json").rename("FILE")
    cli("train", "--model", "mixer_official", *QUICK, "train.max_steps=1")
    command = re.search(r"`avdialog (score .*)`", cli("evaluate", "--no-report").err)[1]
    assert "CIDEr" in cli(*shlex.split(command), "--no-meteor").out
