"""The demo, from a wheel that is installed with no extras in an environment of its own."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from avdialog import Run, score
from avdialog.demo.corpus import TOPICS
from avdialog.evaluation.answering import blind_tests
from avdialog.files.atomic import read_lines
from avdialog.inference.generator import Generator
from avdialog.inference.stream_loader import questions_of
from avdialog.tasks.pairing import question_type
from tests.benchmark_files import dataset
from tests.helpers import ROOT, blocks, chat_backbone, read, scored_on, split_of, t5_backbone

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("demo")]


def shell(script, folder="."):
    result = subprocess.run(["sh", "-ec", script], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def pip(*arguments, python=sys.executable):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", "--python", python, *arguments], check=True)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    venv.create(folder / "venv")
    pip("install", "--constraint", ROOT / "constraints.txt", *folder.glob("*.whl"), python=folder / "venv/bin/python")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(folder / "venv/bin"), prepend=os.pathsep)
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_HOME", str(folder / "empty"))
        assert shell("python -c 'import avdialog; print(avdialog.__file__)'", folder).startswith(str(folder / "venv"))
        output = shell("avdialog demo --out 'my demo'", folder)
        patch.chdir(folder / "my demo")
        yield output


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_it_installs_from_a_git_url(tmp_path):
    pip("install", "--no-deps", "--target", tmp_path / "site", f"git+{ROOT.as_uri()}")
    shell(f"PYTHONPATH=site {shlex.quote(sys.executable)} -S -m avdialog init", tmp_path)
    assert (tmp_path / "config/mst_mixer.conf").exists() and (tmp_path / "train.py").exists()
    assert (tmp_path / "docs/data.md").read_text() == (ROOT / "docs/data.md").read_text()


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
    assert found == {question_type(topic.question): topic.source for topic in TOPICS.values()}


def test_with_another_videos_stream_its_questions_fall_to_chance(demo):
    run = Run("models/mixer")
    test = split_of(run.model_spec(), "test")
    asked, answerer = questions_of(test, run.settings), Generator(run.load(), run.settings)
    for (name, stream), questions in blind_tests(asked.questions, run.settings):
        if stream and name.startswith("another"):
            items = scored_on(test.task, asked.dialogs, answerer.answer(questions)).items
            theirs = {topic.question for topic in TOPICS.values() if topic.source == stream}
            for about_it, least, most in [(True, 0.05, 0.4), (False, 0.9, 1)]:  # chance is 0.2
                right = [item.answer in item.references for item in items if (item.question in theirs) == about_it]
                assert least <= sum(right) / len(right) <= most, name


def test_time_spans_beat_the_whole_video(demo, cli):
    summary = json.loads(cli("evaluate", "--run", "models/mixer", "--dstc", 10, "--no-meteor", "--json").out)
    assert all(summary["intervals"][name][0] > guess for name, guess in summary["whole_video"].items())


def test_init_makes_a_folder_in_which_the_main_job_runs(demo, tmp_path):
    shell("avdialog init", tmp_path)
    assert {path.name for path in tmp_path.glob("config/*")} == {path.name for path in ROOT.glob("config/*")}
    for name in ("data/raw", "backbone"):
        shutil.copytree(name, tmp_path / name, dirs_exist_ok=True)
    small = "--model mixer_text backbone.name=backbone backbone.pretrained=false input.max_length=256"
    job = (
        f"python data/preprocess.py {small}; python train.py {small} train.max_steps=1; python evaluate.py --no-meteor"
    )
    assert "CIDEr" in shell(job, tmp_path)


def test_the_ablation_with_three_seeds_in_the_docs(demo):
    (script,) = [block for block in blocks("docs/training.md", "sh") if "avdialog sweep" in block]
    table = shell(script).partition("\\begin{tabular}")[2]
    assert "mixer (max\\_steps=20, 3 seeds)" in table and "mixer\\_knn (max\\_steps=20, 3 seeds)" in table


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_other_families_learn_the_demo(demo, cli, family):
    recipe = (
        t5_backbone() if family == "t5" else [*chat_backbone("llama"), "train.epochs=8", "train.effective_batch=16"]
    )
    cli("train", "--tag", family, *recipe, "wandb.mode=disabled")
    cli("evaluate", "--run", f"models/{family}", "--no-meteor")
    references = "data/raw/test_set4DSTC7-AVSD_multiref.json"
    items = score(f"models/{family}/dstc7/answers.json", references, meteor=False).items
    assert sum(item.answer in item.references for item in items) >= 0.9 * len(items)


def test_multiple_choice_that_needs_the_streams_is_learned(demo, cli):
    cli("train", "--tag", "choice", *dataset("nextqa_choice"), "dataset.val=null", "wandb.mode=disabled")
    assert json.loads(cli("evaluate", "--run", "models/choice", "--json").out)["scores"]["Accuracy"] >= 0.95
    blind = json.loads(cli("evaluate", "--run", "models/choice", "--json", "dataset.streams=[]").out)
    assert blind["scores"]["Accuracy"] < 0.35
