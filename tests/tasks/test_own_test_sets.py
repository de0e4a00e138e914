"""A user's own data as a benchmark: `dataset.test_turns`, and `--benchmark` in training."""

from pathlib import Path

import pytest

from avdialog import Run, load_settings
from avdialog.config.load import with_benchmark
from avdialog.tasks import get_task
from avdialog.tasks.task import asked_dialogs
from tests.helpers import QUICK, TRAIN_FILE, lines_of, read, write

pytestmark = pytest.mark.usefixtures("workspace")

SHORT = [*QUICK, "train.max_steps=1", "train.samples=0"]
TURNS = [("who ?", "a man"), ("", "he waves"), ("where ?", "outside")]
MINE = f'mine {{ dataset {{ train = "{TRAIN_FILE}", holdout = 2, test = "test.json", test_turns = all }} }}'


@pytest.fixture(autouse=True)
def mine(workspace):
    turns = [{"question": question, "answer": answer} for question, answer in TURNS]
    write("test.json", {"dialogs": [{"image_id": "TE0000", "dialog": turns}]})
    Path("config/mine.conf").write_text(MINE)


def asked(*overrides):
    task = get_task(load_settings("mixer", overrides).dataset, "test")
    return [dialog.turns[-1].question for dialog in asked_dialogs(task.dialogs(), task)]


def test_all_turns_with_a_question_are_asked_unless_references_are_for_the_last():
    assert asked("dataset.test=test.json") == ["who ?", "where ?"]
    assert asked("dataset.test=test.json", "dataset.test_turns=last") == ["where ?"]
    assert asked("dataset.test=test.json", "dataset.test_turns=all") == ["who ?", "where ?"]
    assert asked("dataset.test=test.json", "dataset.test_turns=all", "dataset.references=r.json") == ["where ?"]
    assert asked("dataset.test_turns=all") == asked()


def test_only_last_turns_are_asked_of_a_file_that_was_made_for_that():
    first, last = {"question": "who ?", "answer": "a man"}, {"question": "where ?", "answer": "outside"}

    def asked_of(*dialogs):
        write("own.json", {"dialogs": [{"image_id": "a", "dialog": turns} for turns in dialogs]})
        return asked("dataset.test=own.json")

    assert asked_of([first, last | {"answer": "__UNDISCLOSED__"}]) == ["where ?"]
    assert asked_of([first], [first, last]) == ["who ?", "where ?"]  # each once
    write("own_multiref.json", {})
    assert asked_of([first, last]) == ["where ?"]


def test_all_turns_of_a_chat_are_asked():
    texts = ["who ?", "a man", "where ?", "outside"]
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    chats = "dataset.reader=table", f"dataset.test={write('chats.json', [{'video': 'a', 'messages': messages}])}"
    assert asked(*chats, "dataset.test_turns=last") == ["where ?"]
    assert asked(*chats) == asked(*chats, "dataset.test_turns=all") == ["who ?", "where ?"]
    write("chats.json", [{"video": "a", "messages": messages[:3], "answer": "outside"}])
    assert asked(*chats) == ["where ?"]
    write("chats.json", [{"video": "a", "messages": messages[:count]} for count in (2, 4)])
    assert asked(*chats) == ["who ?", "where ?"]


def test_a_run_trains_on_a_benchmark_and_is_tested_on_its_turns_and_on_dstc(cli):
    folder = Path(cli("train", "--benchmark", "mine", *SHORT).out.strip())
    assert folder.name.startswith("mixer-mine-") and Run(folder).settings.dataset.val is None
    cli("evaluate", "--no-meteor", "--no-report")
    assert [line["references"] for line in lines_of(folder / "mine/questions.jsonl")] == [["a man"], ["outside"]]
    cli("evaluate", "--no-meteor", "--no-report", "--dstc", 7)
    (official,) = folder.glob("dstc7*/scores.json")
    assert "|refs:6:" in read(official)["signature"]
    cli("export", "--run", folder, "--out", "shared")
    assert "dataset.test_turns=all" in Path("shared/README.md").read_text()


def test_a_mixture_with_weights_is_tested_on_a_benchmark(cli):
    mixture = "dataset.weight=2", f'mixture.more={{train = "{TRAIN_FILE}", weight = 1}}', "dataset.val=null"
    cli("train", "--tag", "a", *SHORT, *mixture)
    cli("evaluate", "--benchmark", "mine", "--no-meteor", "--no-report")
    assert len(lines_of("models/a/mine/questions.jsonl")) == 2


@pytest.mark.parametrize("command", ["train", "check"])
def test_a_test_set_is_not_trained_on_avsd(cli, command):
    assert "daily_omni has no training split" in cli.refuses(command, "--benchmark", "daily_omni")


def test_a_benchmark_may_stand_in_the_models_own_file():
    Path("both.conf").write_text('small { seed = 5 }\nother { dataset.test = "test.json" }')
    settings = with_benchmark(load_settings("small", config="both.conf"), "other", ["seed=6"], Path("both.conf"))
    assert (settings.dataset.test, settings.seed) == (Path("test.json"), 6)
