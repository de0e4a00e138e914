import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from avdialog import Run, UserError, evaluate, load_run
from avdialog.cli import main
from avdialog.config.settings import StreamSettings
from avdialog.data.store import make_timeline
from avdialog.dialog.question import Timeline
from avdialog.evaluation.answering import blind_tests
from avdialog.inference.generator import attended_span
from avdialog.inference.stream_loader import questions_of
from tests.helpers import read, split_of, write
from tests.ideas import shifted

pytestmark = pytest.mark.usefixtures("trained")

TEST_FILE = "data/raw/test_set4DSTC7-AVSD.json"


@pytest.mark.parametrize("dstc", [7, 8, 10])
def test_answers_are_in_the_official_format_and_score_as_the_score_command_does(cli, dstc):
    printed = cli("evaluate", "--dstc", dstc, "--no-meteor", "--json")
    folder = Path(f"models/small/dstc{dstc}")
    for ours, theirs in zip(
        read(folder / "answers.json")["dialogs"],
        read(f"data/raw/test_set4DSTC{dstc}-AVSD.json")["dialogs"],
        strict=True,
    ):
        assert (ours["image_id"], ours["dialog"][:-1]) == (theirs["image_id"], theirs["dialog"][:-1])
        assert ("reason" in ours["dialog"][-1]) == (dstc == 10)
    summary = json.loads(printed.out)
    (references,) = Path("data/raw").glob(f"*DSTC{dstc}*multiref*")
    again = json.loads(cli("score", folder / "answers.json", "--references", references, "--no-meteor", "--json").out)
    assert summary == read(folder / "scores.json") and summary["scores"] == again["scores"]
    assert (
        ("tested without" in printed.err)
        == ("tested-without" in summary["signature"])
        == ("whole_video" in summary)
        == (dstc == 10)
    )


def test_validation_gives_losses_and_references_that_score_reads(cli):
    summary = json.loads(cli("evaluate", "--split", "val", "--out", "out", "--no-meteor", "--json").out)
    logged = json.loads(Path("models/small/metrics.jsonl").read_text().splitlines()[-1])
    assert [summary["gen_loss"], summary["auxiliary_losses"]["elbo_local"]] == pytest.approx(
        [logged["val/gen_loss"], logged["val/elbo_local"]]
    )
    again = json.loads(
        cli("score", "out/answers.json", "--references", "out/own_references.json", "--no-meteor", "--json").out
    )
    assert again["scores"] == summary["scores"] and "n:24" in again["signature"]


def test_gold_spans_and_answers_in_a_test_file_never_reach_the_output(cli):
    cli("evaluate", "--dstc", 10, "--out", "clean", "--no-meteor")
    content = read("data/raw/test_set4DSTC10-AVSD.json")
    for dialog in content["dialogs"]:
        dialog["dialog"][-1] |= {"answer": "a leak", "reason": [{"timestamp": [1, 2], "sentence": "gold"}]}
    write("data/raw/test_set4DSTC10-AVSD.json", content)
    cli("evaluate", "--dstc", 10, "--out", "leaky", "--no-meteor")
    assert read("leaky/answers.json") == read("clean/answers.json")


def test_without_references_there_are_answers_and_no_stale_scores(cli):
    cli("evaluate", "--no-meteor")
    Path("data/raw/test_set4DSTC7-AVSD_multiref.json").unlink()
    assert "no scores" in cli("evaluate").err
    assert sorted(path.name for path in Path("models/small/dstc7").iterdir()) == [
        "answers.json",
        "details.json",
        "earlier",
        "questions.jsonl",
        "report.html",
    ]


BATCH_SIZES = []
NOTING = f"mixer.selector={__name__}.noting_selector"


def noting_selector(hidden, batch, attention, k):
    """Notes the size of each batch that the model reads. While the file `interrupt` exists, the third gets Ctrl-C."""
    if attention is None:  # before the first layer
        if len(BATCH_SIZES) == 2 and Path("interrupt").exists():
            raise KeyboardInterrupt
        BATCH_SIZES.append(len(batch))
    return shifted(hidden, batch, attention, k)


def test_references_that_do_not_fit_stop_it_before_any_answering(cli):
    BATCH_SIZES.clear()
    content = read(TEST_FILE)
    write(TEST_FILE, content | {"dialogs": content["dialogs"][2:]})
    assert "2 questions have no answer" in cli.refuses("evaluate", NOTING)
    assert BATCH_SIZES == []


def test_without_a_run_it_takes_the_only_one_or_lists_them(cli):
    shutil.copytree("models/small", "models/other")
    assert "models/other, models/small" in cli.refuses("evaluate")
    shutil.rmtree("models")
    assert "no run" in cli.refuses("evaluate")


def test_an_interrupted_evaluation_goes_on_where_it_stopped(cli):
    evaluating = "evaluate", "--no-meteor", "gen_batch_size=4", NOTING
    cli(*evaluating, "--out", "whole")

    BATCH_SIZES.clear()
    Path("interrupt").touch()
    assert main.run([*evaluating, "--out", "parts"]) == 130 and not Path("parts/answers.json").exists()
    (partial,) = Path("parts").rglob("*.jsonl")
    partial.write_text(partial.read_text() + '[13, "cut sh')

    Path("interrupt").unlink()
    cli(*evaluating, "--out", "parts")
    answered = [size for size in BATCH_SIZES if size > 1]  # the report's examples are read one by one
    assert answered == [4, 4, 4, 2] and read("parts/answers.json") == read("whole/answers.json")


def test_other_decoding_goes_to_another_folder_and_weighs_by_training_answers(cli):
    Path("data/raw/train_set4DSTC7-AVSD.json").unlink()
    for overrides in (["decode.method=consensus", "decode.samples=4"], ["decode.precision=bfloat16"]):
        cli("evaluate", "--no-meteor", *overrides)
    assert len(list(Path("models/small").glob("dstc7-*/scores.json"))) == 2


def test_a_plain_evaluation_keeps_the_blind_tests_of_the_same_answers(cli):
    first = cli("evaluate", "--blind", "--no-meteor", "decode.max_length=2", "--out", "out").out
    assert cli("evaluate", "--no-meteor", "decode.max_length=2", "--out", "out").out == first
    assert "blind" not in cli("evaluate", "--no-meteor", "--out", "out").out


def test_each_blind_test_spoils_only_what_it_names():
    run = Run("models/small")
    questions = questions_of(split_of(run.model_spec(), "test"), run.settings).questions
    changed = {}
    for (name, _), spoiled in blind_tests(questions, run.settings):
        pairs = list(zip(questions, spoiled, strict=True))
        differs = [[not np.array_equal(a.media.streams()[n], b.media.streams()[n]) for a, b in pairs] for n in range(4)]
        assert all(all(each) or not any(each) for each in differs)
        text = [
            any(getattr(a.dialog, part) != getattr(b.dialog, part) for a, b in pairs) for part in ("caption", "turns")
        ]
        changed[name] = "".join(
            letter for letter, yes in zip("rfsvch", [*map(any, differs), *text], strict=True) if yes
        )
        assert all(a.dialog.turns[-1] == b.dialog.turns[-1] for a, b in pairs)
    names = {"i3d_rgb": "r", "i3d_flow": "f", "sam": "s", "vggish": "v", "streams": "rfsv"}
    expected = {f"{how} {name}": letters for name, letters in names.items() for how in ("no", "another video's")}
    assert changed == expected | {"no caption": "c", "no history": "h"}


def test_spans_follow_attention():
    streams = [StreamSettings(width=1, row_seconds=0.5), StreamSettings(width=1, timed=False)]
    times = make_timeline(streams, [10, 2], [10, 2], duration=None)
    peak = np.array([0, 0, 0, 5, 1, 5, 0, 0, 0, 0.1])
    assert attended_span([peak, np.array([99, 0])], times, 0.8) == (1.5, 3.0)
    assert attended_span([np.ones(10), np.ones(2)], make_timeline(streams, [10, 2], [50, 2], 12.0), 0.8) == (0, 12)
    assert make_timeline(streams[1:], [2], [2], None) is None
    assert attended_span([np.array([0, 0, 1])], Timeline(20, [[0.5, 1.5, 2.5]]), 0.8) == (2, 3)  # the sound ends early


def test_a_test_file_of_ones_own_is_scored_against_its_own_answers(cli):
    own = shutil.copy("data/raw/valid_set4DSTC7-AVSD.json", "data/raw/own.json")
    result = cli("evaluate", f"dataset.test={own}", "--no-meteor", "--checkpoint", "last")
    assert "one-reference" in result.out and "|n:24|" in result.out


def test_mistakes_in_python_are_named():
    with pytest.raises(UserError, match="no split named 'dev'"):
        evaluate("models/small", split="dev")
    with pytest.raises(UserError, match=r"does not exist\. Beside it are models/small"):
        evaluate("models/smal")
    with pytest.raises(UserError, match="Overrides are a list"):
        load_run("models/small", "decode.beams=1")
