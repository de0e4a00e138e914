"""NExT-QA's open-ended questions: a CSV file with one on each row."""

from collections.abc import Iterator
from pathlib import Path

from avdialog.config.settings import DatasetSettings, Split
from avdialog.data.dialog import Dialog, Turn
from avdialog.errors import UserError
from avdialog.files.tables import read_csv
from avdialog.files.text import as_text


def read(source: Path, split: Split, settings: DatasetSettings) -> Iterator[Dialog]:
    if not source.exists():
        raise UserError(
            f"The {split} questions {source} do not exist. The GitHub repository doc-doc/NExT-OE has the CSV files "
            "and links to the features (see docs/data.md). To try avdialog with no data, run `avdialog demo`."
        )
    for number, row in enumerate(read_csv(source, ["video", "question", "answer", "qid"]), 1):
        place = f"{source}, question {number}"
        if not row["video"] or not row["qid"]:
            raise UserError(f"{place} has no video or no qid.")
        yield Dialog(row["video"], (Turn(as_text(row["question"], place), as_text(row["answer"], place), row["qid"]),))
