"""The demo, from a wheel that is installed outside the checkout."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from avdialog import Run
from avdialog.demo.corpus import TOPICS
from avdialog.evaluation.answerer import ModelAnswerer
from avdialog.evaluation.blind import blind_tests
from avdialog.evaluation.exam import Exam
from avdialog.evaluation.kinds import kind_of
from avdialog.files.lines import read_lines
from avdialog.scoring.scored import Item
from tests.helpers import ROOT, read, split_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder / "site", ROOT], check=True
    )
    environment = os.environ | {
        "PYTHONPATH": str(folder / "site"),
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(folder / "empty"),
    }

    def python(*arguments):
        result = subprocess.run(
            [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert python("-c", "import avdialog; print(avdialog.__file__)").startswith(str(folder / "site"))
    output = python("-m", "avdialog", "demo", "--out", "my demo")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder / "my demo")
        yield output


def test_it_shows_its_commands_and_answers_nine_in_ten_exactly(demo):
    assert re.findall(r"^\$ python (\S+)", demo, re.MULTILINE) == ["data/preprocess.py", "train.py", "evaluate.py"]
    right, asked = map(int, re.search(r"Exactly right: (\d+) of (\d+)", demo).groups())
    assert right >= 0.9 * asked
    steps = read_lines(Path("models/mixer/metrics.jsonl"))[-1]["step"]
    assert steps >= 10 * Run("models/mixer").settings.train.save_every


def test_blind_tests_name_the_source_of_each_kind_of_question(demo):
    found = {
        kind: result["needs"] for kind, result in read("models/mixer/dstc7/scores.json")["blind"]["by_kind"].items()
    }
    assert found == {kind_of(Item("", "", topic.question, "", [])): topic.source for topic in TOPICS.values()}


def test_with_another_videos_stream_its_questions_fall_to_chance(demo):
    run = Run("models/mixer")
    exam = Exam.of(split_of(run.blueprint(), "test"), run.settings)
    answerer = ModelAnswerer(run.load(), run.settings.decode, 0)
    for name, stream, questions in blind_tests(exam.questions, run.settings):
        if stream and name.startswith("another"):
            items = exam.score(answerer.answer(questions), meteor=False).items
            theirs = {topic.question for topic in TOPICS.values() if topic.source == stream}
            for about_it, least, most in [(True, 0.05, 0.4), (False, 0.9, 1)]:  # chance is 0.2
                right = [item.answer in item.references for item in items if (item.question in theirs) == about_it]
                assert least <= sum(right) / len(right) <= most, name


def test_time_spans_beat_the_whole_video(demo, cli):
    summary = json.loads(cli("evaluate", "--dstc", 10, "--no-meteor", "--json").out)
    assert all(summary["intervals"][name][0] > guess for name, guess in summary["whole_video"].items())
