"""Reading when a question is asked, and which stretch it is about."""

import datetime
from dataclasses import replace
from pathlib import Path

import odfdo
import openpyxl
import pytest

import avdialog
from avdialog import Dialog, Turn, UserError
from avdialog.config.load import change_settings
from avdialog.config.scopes import Scope, diff
from avdialog.config.settings import DatasetSettings
from avdialog.dialog.question import Answer
from avdialog.migrate import as_in_format, as_it_began, for_a_new_run, for_another_test_file
from avdialog.tasks import get_task
from avdialog.tasks.score import pair_answers, questions_fingerprint, scorer_of
from avdialog.tasks.task import asked_dialogs
from tests.helpers import write
from tests.tasks.test_data_frames import chat, own_cache, save  # noqa: F401

UNTIMED = (None, None, None)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def row(**cells):
    return {"video": "v", "question": "what ?", "answer": "this"} | cells


def turn(number=1, **keys):
    return {"question": f"what {number} ?", "answer": f"this {number}"} | keys


def dialog_file(*turns, name="d.json"):
    return Path(write(name, {"dialogs": [{"image_id": "v", "dialog": list(turns)}]}))


def task_of(path, split="test", transform=None, **columns):
    reader = "avsd" if path.name == "d.json" else "table"
    return get_task(DatasetSettings(reader=reader, columns=columns, transform=transform, **{split: path}), split)


def times_of(task):
    return [(each.time, each.start, each.end) for dialog in task.dialogs() for each in dialog.turns]


def caveats_of(task):
    task.dialogs()
    return task.caveats(avdialog.load_settings("pretrained"))


def scored(task):
    dialogs = asked_dialogs(task.dialogs(), task)
    scorer = scorer_of(task, dialogs)
    answers = [Answer("this 1")] * len(dialogs)
    return scorer.measure(pair_answers(task, scorer, dialogs, answers), meteor=False)


# Files of dialogs.


def test_a_turn_has_its_times_and_one_without_is_about_the_whole_video():
    file = dialog_file(turn(), turn(time="1:02.5"), turn(start=3, end="0:00:09"), turn(time=""))
    assert times_of(task_of(file)) == [UNTIMED, (62.5, None, None), (None, 3, 9), UNTIMED]


@pytest.mark.parametrize("keys", [{"time": "soon"}, {"time": -1}, {"end": [1, 2]}, {"start": 9, "time": 3}])
def test_an_unreadable_time_is_refused_by_file_dialog_and_turn(keys):
    with pytest.raises(UserError, match=r"d\.json, dialog 1 \(v\), turn 2: (time|start|end)"):
        task_of(dialog_file(turn(), turn(**keys))).dialogs()


def test_a_turns_key_may_be_named_but_not_misspelled():
    file = dialog_file(turn(at=4, time="Monday"))
    assert times_of(task_of(file, time="at")) == [(4, None, None)]
    with pytest.raises(UserError, match='no turn has "att"'):
        task_of(file, time="att").dialogs()


def test_a_turns_type_reaches_the_scores_by_type():
    file = dialog_file(turn(1, type="Sight"), turn(2, type="sound"), turn(3, type="sight"))
    assert scored(task_of(file)).summary()["by_type"].keys() == {"Sight", "sound"}
    assert avdialog.score(file, file, meteor=False).summary()["by_type"].keys() == {"sight"}
    assert "by_type" not in scored(task_of(file, type="")).summary()


# Tables.


@pytest.mark.parametrize("way", ["jsonl", "parquet", "csv with NaN", "xlsx"])
def test_columns_of_times_are_found_by_their_usual_names(way, caplog):
    full = row(
        **{"Question Time (mm:ss)": "0:20", "Start Time (s)": 3.5, "endSec": 9, "start_frame": 105, "frame_time": 1}
    )
    assert times_of(task_of(save([full, row()], way))) == [(20, 3.5, 9), UNTIMED]
    assert "no time in row 2" in caplog.text


@pytest.mark.parametrize(("cell", "seconds"), [("11,75", 11.75), ("0 days 00:00:36", 36), ("nan", None), (0, 0)])
def test_a_time_as_other_programs_write_it(cell, seconds):
    assert times_of(task_of(save([row(timestamp=cell)]))) == [(seconds, None, None)]


@pytest.mark.parametrize(
    ("cells", "kind", "problem"),
    [
        ({"start_frame": 30}, "start", "start_frame counts frames"),
        ({"End (ms)": 3000}, "end", r"End \(ms\) counts milliseconds"),
        ({"timestamp": "2024-03-01 10:00"}, "time", "is no time"),
        ({"timestamp": 1709287200}, "time", "is no time"),
        ({"time": "evening"}, "time", "is no time"),
        ({"time": "1,234"}, "time", "is no time"),
        ({"time": 3, "time_stamp": 4}, "time", "may be in time or in time_stamp"),
    ],
)
def test_what_is_no_time_in_seconds_is_refused_with_how_to_switch_it_off(cells, kind, problem):
    table = save([row(**cells)])
    with pytest.raises(UserError, match=rf'row 1.*{problem}.*dataset\.columns\.{kind}=""'):
        task_of(table).dialogs()
    assert times_of(task_of(table, **{kind: ""})) == [UNTIMED]
    assert avdialog.score(write("a.json", {0: "this"}), table, meteor=False).scores["Exact"] == 1  # it needs no times


def test_a_named_column_of_frames_is_refused_too():
    with pytest.raises(UserError, match="first_frame counts frames"):
        task_of(save([row(first_frame=30)]), start="first_frame").dialogs()


def test_no_usual_column_stands_in_for_a_named_one():
    table = Path(write("t.json", [row(asked=5, time=99), row(time=99)]))
    assert times_of(task_of(table, time="asked")) == [(5, None, None), UNTIMED]


@pytest.mark.parametrize(
    ("cells", "columns"),
    [
        ({"start": 1, "end": 2}, {"span_start": "start", "span_end": "end"}),
        ({"timestamp": [1, 2]}, {"span": "timestamp"}),
        ({"time": "0:12"}, {"answer": "time"}),
    ],
)
def test_the_answer_and_its_evidence_are_no_stretch(cells, columns):
    task = task_of(save([row(**cells)]), **columns)
    assert (times_of(task), caveats_of(task)) == ([UNTIMED], [])


def test_rounds_of_history_have_their_own_times_or_else_the_rows():
    rounds = [turn(1), turn(2, timestamp="0:05"), turn(3)]
    task = task_of(save([row(before=rounds, time=20, start=10)]), history="before")
    assert times_of(task) == [(5, None, None), (5, None, None), (20, 10, None), (20, 10, None)]


def video_part(**stretch):
    return [{"type": "video", "video": "v.mp4", **stretch}, {"type": "text", "text": "what ?"}]


def test_a_chats_questions_are_about_the_latest_stretch():
    messages = chat(video_part(video_start=1, video_end=4), "a", "why ?", "b", video_part(video_end=9), "c")
    task = task_of(save([{"messages": messages}]), "train")
    assert times_of(task) == [(None, 1, 4), (None, 1, 4), (None, None, 9)]
    assert len(asked_dialogs(task.dialogs(), task)) == 3
    with pytest.raises(UserError, match="differ in their end"):
        task_of(save([{"messages": messages, "end": 5}])).dialogs()
    with pytest.raises(UserError, match="several stretches"):
        task_of(save([{"messages": chat(video_part(video_end=1) + video_part(video_end=2), "a")}])).dialogs()


@pytest.mark.parametrize("split", ["train", "test"])
def test_a_chats_earlier_turns_are_not_asked_at_the_time_of_its_last(split):
    def asked(messages, **columns):
        task = task_of(save([{"video": "v", "messages": messages, "time": 20}]), split, **columns)
        return [(each.last.time, each.last.end) for each in asked_dialogs(task.dialogs(), task)], caveats_of(task)

    messages = chat("q1", "a1", "q2", "a2", "q3", "a3")
    assert asked(messages) == ([(20, None)], ["last-turns-only"])
    assert asked(messages, end="time") == ([(None, 20)] * 3, [])
    messages[0]["time"], messages[2]["time"] = 5, 8
    assert asked(messages) == ([(5, None), (8, None), (20, None)], [])


def test_joined_chats_keep_each_rows_time():
    texts = ["q1", "a1", "q2", "a2", "q3", "a3"]
    rows = [{"video": "v", "messages": chat(*texts[: 2 * count]), "time": 10 * count} for count in (1, 2, 3)]
    task = task_of(save(rows), "train", dialog="video")
    assert ([time for time, *_ in times_of(task)], caveats_of(task)) == ([10, 20, 30], [])
    with pytest.raises(UserError, match="row 2 adds 2 turns"):
        task_of(save(rows[::2]), "train", dialog="video").dialogs()


# Spreadsheets.


def workbook(*cells):
    book = openpyxl.Workbook()
    book.active.append([*row(), "time"])
    for value, number_format in cells:
        book.active.append([*row().values(), value])
        book.active.cell(book.active.max_row, 4).number_format = number_format
    book.save("t.xlsx")
    return Path("t.xlsx")


def test_a_spreadsheets_times_are_read_as_they_were_typed():
    cells = {
        36: (datetime.time(0, 36), "h:mm"),  # what a typed 0:36 becomes
        3723: (datetime.time(1, 2, 3), "mm:ss"),
        120: (datetime.time(0, 2), "h:mm:ss"),
        36.5: (datetime.time(0, 0, 36, 500_000), "mm:ss.0"),
        65: (datetime.timedelta(seconds=65), "[h]:mm:ss"),
        1011.75: (1011.75, "#,##0"),
    }
    assert [time for time, *_ in times_of(task_of(workbook(*cells.values())))] == list(cells)


@pytest.mark.parametrize("cell", [(datetime.time(0, 36), "hh:mm:ss"), (datetime.timedelta(hours=25.5), "[h]:mm:ss")])
def test_minutes_that_may_have_become_hours_are_refused(cell):
    with pytest.raises(UserError, match=r"cell D3 holds .*:00, and no such cell has seconds"):
        task_of(workbook((datetime.time(0, 5), "h:mm"), cell)).dialogs()


def test_a_spreadsheets_date_is_no_number_of_seconds():
    table = workbook((datetime.date(2024, 3, 1), "mm-dd-yy"))
    with pytest.raises(UserError, match=r'cell D2 .*dataset\.columns\.time=""'):
        task_of(table).dialogs()
    assert times_of(task_of(table, time="")) == [UNTIMED]


def test_times_in_an_ods_file():
    def read(*cells):
        document = odfdo.Document("spreadsheet")
        document.body.clear()
        sheet = odfdo.Table("questions")
        sheet.set_values([[*row(), "time"], *([*row().values()] for _ in cells)])
        for number, (seconds, shown) in enumerate(cells, 1):
            sheet.set_cell((3, number), odfdo.Cell(datetime.timedelta(seconds=seconds), text=shown))
        document.body.append(sheet)
        document.save("t.ods")
        return [time for time, *_ in times_of(task_of(Path("t.ods")))]

    assert read((36 * 60, "00:36"), (120, "02:00"), (3723, "02:03"), (60, "00:01:00")) == [36, 120, 3723, 60]
    with pytest.raises(UserError, match="typed 0:36"):
        read((36 * 60, "00:36:00"))


# What follows from times.


@pytest.mark.parametrize("file", [lambda **keys: dialog_file(turn(**keys)), lambda **keys: save([row(**keys)])])
def test_the_signature_tells_of_times_that_are_switched_off(file):
    task = task_of(file(time=9, start=2), start="")
    assert (times_of(task), caveats_of(task)) == ([(9, None, None)], ["times-ignored"])
    assert caveats_of(task_of(file(time=9), start="")) == []
    assert caveats_of(task_of(file(time="evening"), time="")) == []


def read_with_a_clock(source, split, settings):
    yield Dialog("v", (Turn("what ?", "this", time="0:30", start=5),))


def test_a_readers_own_times_are_read_and_switched_off_alike():
    task = get_task(DatasetSettings(reader=f"{__name__}.read_with_a_clock", columns={"start": ""}), "train")
    assert (times_of(task), caveats_of(task)) == ([(30, None, None)], ["times-ignored"])


def test_questions_at_other_times_are_other_questions():
    def of(columns, **keys):
        task = task_of(dialog_file(turn(1, **keys), turn(2)), **columns)
        return questions_fingerprint(task, scored(task))

    assert len({of({}), of({}, time=3), of({}, time=4), of({}, end=3)}) == 4
    assert of({}, time="0:03") == of({}, time=3)
    assert of({"time": ""}, time=3) == of({})


def shout(dialog):
    return replace(dialog, turns=[Turn(each.question.upper(), each.answer, kind="loud") for each in dialog.turns])


def shout_the_first(dialog):
    return replace(dialog, turns=shout(dialog).turns[:1])


def test_a_transform_keeps_times():
    file = dialog_file(turn(1, time=3), turn(2, start=4, end=5))
    assert times_of(task_of(file, transform=f"{__name__}.shout")) == [(3, None, None), (None, 4, 5)]
    with pytest.raises(UserError, match="its time would be lost"):
        task_of(file, transform=f"{__name__}.shout_the_first").dialogs()


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("kind", ["avsd", "table"])
def test_a_stored_run_ignores_its_own_times_and_no_others(version, kind):
    file = dialog_file(turn(time=3)) if kind == "avsd" else save([row(time=3)])
    dataset = f"{{reader = {kind}, train = {file}, val = null, test = {file}, columns.caption = answer}}"
    today = avdialog.load_settings("mixer", [f"dataset={dataset}", f"mixture.more={dataset}"])
    stored = as_in_format(today, version)
    assert diff(stored, as_it_began(today, stored, version, given=()), Scope.ALL) == {}
    for each in stored.datasets.values():
        task = get_task(each, "test")
        assert (times_of(task), caveats_of(task)) == ([UNTIMED], ["times-ignored"])
    assert for_another_test_file(stored, version, {"dataset.test": str(file)}) == []

    tested = change_settings(stored, for_another_test_file(stored, version, {"dataset.test": "other"}))
    for each in (tested.dataset, *for_a_new_run(stored, version, Path()).datasets.values()):
        assert times_of(get_task(each, "test")) == [(3, None, None)]
        assert each.columns.caption == "answer"
