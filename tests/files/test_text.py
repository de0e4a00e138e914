"""Our own JSON is UTF-8, and a damaged file is refused by name."""

import pytest

from avdialog.errors import UserError
from avdialog.files.text import read_own_json


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_our_own_json_is_read_as_utf_8(tmp_path, encoding):
    path = tmp_path / "run.json"
    path.write_text('{"café": [1e-05]}', encoding)
    assert read_own_json(path) == {"café": [1e-5]}


@pytest.mark.parametrize("content", [None, b"", b'{"a": ', '"café"'.encode("cp1252")])
def test_an_absent_or_damaged_file_is_refused_by_name(tmp_path, content):
    path = tmp_path / "run.json"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(UserError, match=r"run\.json"):
        read_own_json(path)
