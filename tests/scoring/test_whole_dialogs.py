"""Which questions make up a dialog, and the share of dialogs that are right throughout."""

import pytest

import avdialog
from avdialog.report.render import score_notes
from avdialog.runs.evaluations import Evaluation
from avdialog.scoring.comparison import compare_scores
from avdialog.scoring.dialogs import find_dialogs, with_gaps
from avdialog.scoring.scored import Item, Metric
from avdialog.scoring.statistics import mean_of
from tests.helpers import read, write
from tests.report.made_up import evaluation, paired, rows_of, scored_rows


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def judge(credit, signature="judge:a"):
    return Metric(lambda items: {"Correct": mean_of([credit(item) for item in items])}, signature)


def dialogs_of(*questions):
    """Each question is its video and the texts of its dialog up to it, one letter each."""
    items = []
    for video, texts in questions:
        history = tuple((text, "yes") for text in texts[:-1])
        items.append(Item(video, "", texts[-1], "", [], turn=len(texts), history=history))
    return find_dialogs(items, [item.video for item in items])


def test_dialogs_are_told_by_video_history_and_place():
    assert dialogs_of(("v", "a"), ("v", "ab"), ("v", "a"), ("v", "ab"), ("v", "abc")) == [[0, 1], [2, 3, 4]]
    assert dialogs_of(("v", "xyz"), ("v", "a"), ("v", "x"), ("v", "ab")) == [[1, 3], [2, 0]]
    assert dialogs_of(("v", "a"), ("w", "ab"), ("v", "xy")) == []  # last turns alone


def test_turns_with_numbers_and_no_history_make_dialogs_too():
    items = [Item("v", "", "and?", "", [], turn=turn) for turn in (1, 2, 1, 2, 3)]
    assert find_dialogs(items, ["v"] * 5) == [[0, 1], [2, 3, 4]]


@pytest.mark.parametrize(("more", "metric"), [({}, "Exact"), ({"options": ["rain", "wind"]}, "Accuracy")])
def test_a_dialog_is_right_only_if_all_its_turns_are(more, metric):
    scored = scored_rows(rows_of(videos=4, dialogs=2, **more), lambda video, turn: turn != video)
    assert [item.turn for item in scored.items] == [1, 2, 3] * 8 and len(scored.dialogs) == 8
    assert (scored.scores[metric], scored.scores[f"Dialog_{metric}"]) == (0.75, 0.25)
    low, high = scored.summarise().intervals[f"Dialog_{metric}"]
    assert 0 <= low < 0.25 < high < 1


def test_single_questions_and_official_editions_have_no_score_of_dialogs():
    assert "Dialog_Exact" not in scored_rows(rows_of(turns=1, dialogs=2), lambda *_: True).scores
    folder = evaluation("a/val", lambda *_: True)
    files = folder / "answers.json", folder / "own_references.json"
    assert avdialog.score(*files, meteor=False).scores["Dialog_Exact"] == 1
    assert "Dialog_Exact" not in avdialog.score(*files, meteor=False, dstc=10).scores


def test_a_judge_that_is_added_later_scores_dialogs_and_leaves_the_signature_clean():
    scored = scored_rows(rows_of(videos=4), lambda *_: False)
    scored.add(judge(lambda item: 0.7 if (item.video, item.turn) == ("v0", 2) else 0.8))
    assert (scored.scores["Dialog_Exact"], scored.scores["Dialog_Correct"]) == (0, 0.75)
    assert "unparsed" not in scored.signature and not scored.without_value()

    again = scored_rows(rows_of(videos=4), lambda *_: False)
    again.keep_metrics_of(scored)
    assert again.scores == scored.scores


def test_dialogs_by_different_judges_are_not_compared():
    systems = {name: [scored_rows(rows_of(), lambda *_: True, [judge(lambda _: 1, f"judge:{name}")])] for name in "ab"}
    shared = compare_scores(systems)["systems"]["a"]["scores"]
    assert "Dialog_Exact" in shared and "Dialog_Correct" not in shared


def test_a_dialog_with_an_unanswered_turn_is_neither_right_nor_wrong():
    _, scorer, dialogs, answers, whole = paired(rows_of(videos=3, turns=2), lambda video, _: video != 2)
    scorer.references.partial = True
    given = scorer.items_of(dialogs, answers)
    scored = scorer.measure(scorer.pair([given[0], *given[2:]], scorer.path), meteor=False)
    assert scored.dialogs == [[0, None], [1, 2], [3, 4]] == with_gaps(whole.dialogs, [n != 1 for n in range(6)])
    assert scored.scores["Dialog_Exact"] == 0.5
    assert any("1 of 3 dialogs have an unanswered turn" in note for note in score_notes(scored.summarise()))


def test_scoring_an_evaluation_again_keeps_its_gaps():
    folder = evaluation("a/val", lambda video, _: video == 0, rows_of(videos=2))
    details = read(folder / "details.json")
    details["scores"]["dialogs"][0].append(None)
    write(folder / "details.json", details | {"answers": "edited since"})
    assert Evaluation(folder).scored().scores["Dialog_Exact"] == 0
    (folder / "details.json").unlink()
    assert "Dialog_Exact" not in Evaluation(folder).scored().scores


def test_multiple_choice_keeps_its_turns_when_it_is_scored_again():
    folder = evaluation("a/val", lambda _, turn: turn < 3, rows_of(videos=2, options=["rain", "wind"]))
    recorded = Evaluation(folder).scored()
    write(folder / "details.json", read(folder / "details.json") | {"answers": "edited since"})
    again = Evaluation(folder).scored()
    assert (again.items, again.scores) == (recorded.items, recorded.scores) and again.items[-1].turn == 3
