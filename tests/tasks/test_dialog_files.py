import gzip
import json
import tracemalloc

import pytest

from avdialog import Dialog, Turn, UserError
from avdialog.config.settings import DatasetSettings
from avdialog.files.text import read_text
from avdialog.tasks import get_task

DIALOGS = [
    {"image_id": "607", "caption": "a café", "dialog": [{"question": "“who” ?", "answer": "it’s him"}]},
    {"image_id": "50E06", "summary": "s", "dialog": [{"question": "how many ?", "answer": "2"}]},
]
TEXT = json.dumps({"dialogs": DIALOGS}, ensure_ascii=False, indent=1)
EXPECTED = [
    Dialog("607", (Turn("“who” ?", "it’s him"),), "a café"),
    Dialog("50E06", (Turn("how many ?", "2"),), "", "s"),
]


def dialogs_in(tmp_path, content, split="train"):
    path = tmp_path / "my dialogs.json"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return get_task(DatasetSettings(**{split: path}), split).dialogs()


@pytest.mark.parametrize(
    "content",
    [
        *(TEXT.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252")),
        TEXT.replace("\n", "\r\n"),
        gzip.compress(TEXT.encode("utf-16")),
        json.dumps(DIALOGS),
        TEXT.replace("a café", "a\N{NO-BREAK SPACE}café"),
        "\n\n".join(map(json.dumps, DIALOGS)) + "\n",
        TEXT.replace('"607"', "607").replace('"50E06"', "50E06").replace('"2"', "2"),
        TEXT.replace('"summary": "s"', '"summary": "s", "caption": null'),
        TEXT.replace('"summary": "s"', '"summary": " s ", "caption": ""'),
        TEXT.replace('"dialog": [', '"dialog": [{"question": " ", "answer": null}, {},'),
    ],
    ids=lambda _: "",
)
def test_ordinary_files_read_like_clean_ones(tmp_path, content):
    assert dialogs_in(tmp_path, content) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (TEXT[:-20], r"line \d+, column \d+: not valid JSON"),
        ("[" * 200_000, "nested too deeply"),
        ('{"dialogs": []}', "no dialogs"),
        ('{"data": 1}', "expected"),
        ('{"dialogs": [3]}', "dialog 1 must be an object"),
        (TEXT.replace('"image_id": "607",', ""), "dialog 1 has no image_id"),
        (TEXT.replace('"answer": "2"', '"answer": "2", "answer": "3"'), "'answer' is repeated"),
        (TEXT.replace('"2"', '["a", "b"]'), r"dialog 2 \(50E06\), turn 1 has a list of answers"),
        (TEXT.replace('"2"', '{"a": 1}'), "answer must be text"),
        (TEXT.replace('"2"', json.dumps("x" * 10_001)), "the limit is 10,000"),
        (TEXT.replace('"2"', r'"\ud83d"'), "surrogate"),
        (TEXT.replace('"question": "how', '"q": "how'), 'no "question"'),
        (bytes(range(256)) * 4, "not a text file"),
        ("version https://git-lfs.github.com/spec/v1\nsize 5\n", "Git LFS pointer"),
        ('{"question": "a", "answer": "b"}', "dataset.reader=table"),
        (gzip.compress(TEXT.encode())[:-30], "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_broken_files_are_refused_by_name_and_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=f"my dialogs.json.*{message}"):
        dialogs_in(tmp_path, content)


def test_only_a_test_files_last_turn_is_asked(tmp_path):
    turns = [{"question": "a", "answer": "b"}, {"question": "c", "answer": "__UNDISCLOSED__"}]
    (dialog,) = dialogs_in(tmp_path, json.dumps([{"image_id": "x", "dialog": turns}]), "test")
    assert (dialog.first_asked, dialog.turns[-1]) == (1, Turn("c", None))


def test_a_file_that_unpacks_past_the_limit_is_refused_in_little_memory(tmp_path):
    path = tmp_path / "large.json.gz"
    path.write_bytes(gzip.compress(b" " * (40 << 20), 1))
    tracemalloc.start()
    with pytest.raises(UserError, match="limit of 32 MiB"):
        read_text(path, 32 << 20)
    assert tracemalloc.get_traced_memory()[1] < 4 << 20
    tracemalloc.stop()
