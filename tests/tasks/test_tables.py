"""People's own tables, however they were saved."""

import csv
import json
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from avdialog import Dialog, Turn, UserError
from tests.helpers import QUICK, read, write, write_csv
from tests.tasks.dialogs import dialogs_of

pytestmark = pytest.mark.usefixtures("workspace")

TABLE = "dataset.reader=table"


def save(way, rows):
    if way == "jsonl":
        Path("t.jsonl").write_text("\n".join(json.dumps(dict(zip(rows[0], row, strict=True))) for row in rows[1:]))
        return "t.jsonl"
    if way == "xlsx":
        book = openpyxl.Workbook()
        for row in [["My questions"], [], *rows]:
            book.active.append(row)
        book.create_sheet("notes").append(["nothing here"])
        book.save("t.xlsx")
        return "t.xlsx"
    separator, encoding, quoting, title = way
    with Path("t.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator, quoting=quoting).writerows([["My questions"], []] * title + rows)
    return "t.csv"


texts = st.lists(st.sampled_from([*"abc,;|'\"\n 7", "café", "it’s", "None"]), min_size=1, max_size=8).map(
    lambda parts: f"the {''.join(parts)}".strip()
)
csv_ways = st.tuples(
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.booleans(),
)


@examples(max_examples=150)
@given(
    st.lists(st.tuples(st.sampled_from(["00607", "50E06", "a b"]), texts, texts), min_size=1, max_size=5),
    st.sampled_from(["jsonl", "xlsx"]) | csv_ways,
    st.sampled_from([["video", "question", "answer"], ["Video ID", "Question", "ANSWER"]]),
    st.sampled_from(["", ".mp4", ".M4V"]),
)
def test_a_table_gives_the_same_dialogs_however_it_was_saved(rows, way, header, suffix):
    path = save(way, [header, *([video + suffix, question, answer] for video, question, answer in rows)])
    assert dialogs_of(path, TABLE) == [Dialog(video, (Turn(question, answer),)) for video, question, answer in rows]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "что он делает в комнате"),
        ("cp1250", "siedzi przy łóżku i żuje"),
        ("cp932", "男性は椅子に座って本を読んでいます"),
        ("gbk", "他坐在沙发上看书"),
    ],
)
def test_other_code_pages(encoding, text):
    Path("t.csv").write_text(f"video,question,answer\na,{text},{text}\n", encoding)
    assert dialogs_of("t.csv")[0].turns == (Turn(text, text),)


def test_an_accent_late_in_a_long_file():
    Path("t.csv").write_text("question,answer\n" + "is it red,yes\n" * 20_000 + "where is he,in the café\n", "cp1252")
    assert dialogs_of("t.csv")[-1].turns[0].answer == "in the café"


def test_a_stray_quotation_mark_swallows_no_rows():
    text = 'video,question,answer\nV1,what is said,"good morning\nV2,where,the hall\nV3,how wide,24"\n'
    Path("t.tsv").write_text(text.replace(",", "\t"))
    assert [dialog.turns[0].answer for dialog in dialogs_of("t.tsv")] == ['"good morning', "the hall", '24"']
    Path("t.csv").write_text(text)
    with pytest.raises(UserError, match="line 4: a quotation mark that is left open"):
        dialogs_of("t.csv")


def test_two_files_of_one_name_are_refused():
    write_csv("t.csv", [{"video": f"{folder}/1.mp4", "question": "q", "answer": "a"} for folder in "ab"])
    with pytest.raises(UserError, match=r"row 2: b/1\.mp4 and a/1\.mp4 have one name"):
        dialogs_of("t.csv")


def test_rows_that_share_an_id_become_one_dialog():
    write_csv("t.csv", [{"video": video, "question": f"q{n}", "answer": f"a{n}"} for n, video in enumerate("xyx")])
    assert dialogs_of("t.csv", "dataset.columns.dialog=video") == [
        Dialog("x", (Turn("q0", "a0"), Turn("q2", "a2"))),
        Dialog("y", (Turn("q1", "a1"),)),
    ]


def typed(kind, key, value):
    return {"type": kind, key: value}


@pytest.mark.parametrize(
    "row",
    [
        {
            "video": "d/v.mp4",
            "conversations": [{"from": "human", "value": "<video>\nq"}, {"from": "gpt", "value": "a"}],
        },
        {
            "videos": ["v.mp4"],
            "messages": [{"role": "user", "content": "<video>q"}, {"role": "assistant", "content": "a"}],
        },
        *(
            {
                "messages": [
                    {"role": "user", "content": [typed("video", video_key, "v.mp4"), typed("text", text_key, "q")]},
                    {"role": "assistant", "content": [typed("text", text_key, "a")]},
                ]
            }
            for video_key, text_key in [("video", "text"), ("path", "text"), ("value", "value")]
        ),
    ],
)
def test_the_chat_layouts_of_other_toolkits(row):
    assert dialogs_of(write("t.jsonl", row), TABLE) == [Dialog("v", (Turn("q", "a"),))]


def test_avsds_original_layout():
    content = {"V1": {"data": [{"question": "q", "answer": "a"}], "script": "c", "summary": "s"}}
    assert dialogs_of(write("t.json", content)) == [Dialog("V1", (Turn("q", "a"),), "c", "s")]


def test_a_multiple_choice_file_teaches_the_options_text():
    options = {f"a{n}": f"option {n}" for n in range(5)}
    write_csv("t.csv", [{"video": 1, "question": "why", "answer": 3, "qid": 0, **options}])
    assert dialogs_of("t.csv", "dataset.reader=nextqa")[0].turns[0].answer == "option 3"


def test_a_blank_answer_is_named_and_the_others_are_scored(trained, cli):
    write_csv(
        "t.csv",
        [{"video": f"TE000{n}", "Question": "what ?", "Answer": answer} for n, answer in enumerate(["a", "", "b"])],
    )
    result = cli("evaluate", "dataset.test=t.csv", "--no-meteor", "--out", "out")
    assert "no answer in row 2 (TE0001)" in result.err and "n:2|" in result.out and "without-reference:1" in result.out
    assert len(read("out/answers.json")["dialogs"]) == 3


@pytest.mark.parametrize("answer", ["yes", ""])
def test_check_calls_a_table_ready_if_and_only_if_it_trains(cli, answer):
    write_csv("t.csv", [{"video": "TR0000", "question": "is it ?", "answer": answer}])
    command = cli if answer else cli.refuses
    results = [command(name, *QUICK, TABLE, "dataset.train=t.csv") for name in ("check", "train")]
    assert "Ready" in results[0].out if answer else all("no turn to use" in message for message in results)


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx", "t.parquet", "data/features/sam/TR0000.npy"])
def test_a_git_lfs_pointer_is_named(cli, name):
    Path(name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    source = [] if name.endswith(".npy") else [TABLE, f"dataset.train={name}"]
    assert f"{name} is a Git LFS pointer" in cli.refuses("preprocess", "--split", "train", *source)


@pytest.mark.parametrize("way", ["jsonl", "xlsx", (";", "cp1252", csv.QUOTE_MINIMAL, False)])
@pytest.mark.parametrize("header", ["File name", "Video", "video"])
@pytest.mark.parametrize("spell", [str, str.upper, lambda _: "video"])
def test_the_videos_column_joins_dialogs_however_it_is_spelled(way, header, spell):
    path = save(way, [[header, "Question", "Answer"], ["a", "1", "2"], ["b", "3", "4"], ["a", "5", "6"]])
    assert dialogs_of(path, TABLE, f"dataset.columns.dialog={spell(header)}") == [
        Dialog("a", (Turn("1", "2"), Turn("5", "6"))),
        Dialog("b", (Turn("3", "4"),)),
    ]


def test_mistakes_with_a_sheet_name_the_setting_that_mends_them(cli):
    train = "train", "--tag", "a", *QUICK, "train.max_steps=1", "dataset.train=t.csv", "dataset.val=t.csv"
    Path("t.csv").write_text("File Name,Asked,answer\nTR0000,what ?,this\n")
    assert "are: File Name, Asked, answer. Name yours with dataset.columns.question." in cli.refuses(*train)
    Path("t.csv").write_text("Stimulus,question,answer\nTR0000,what ?,this\n")
    assert "Say which does, with dataset.columns.video." in cli.refuses(*train)
    cli(*train, "dataset.columns.video=stimulus", "dataset.allow_overlap=true")
    Path("data/raw/test_set4DSTC7-AVSD.json").unlink()
    assert cli.refuses("evaluate").strip().endswith("or evaluate with --split val.")
    cli("export", "--run", "models/a", "--out", "shared")
    card = " ".join(Path("shared/README.md").read_text().split())
    assert "| t.csv | table |" in card and "| dataset.columns.video | stimulus |" in card
