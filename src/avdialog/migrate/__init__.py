"""What earlier releases stored, brought up to date in memory. No other file knows of them."""

from pathlib import Path
from typing import Any

from avdialog.files.formats import VERSIONS
from avdialog.migrate import evaluations, features, runs


def up_to_date(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """A record of any release, as this one would have written it. `path` is the file that holds it."""
    kind = content["format"]
    if content["version"] == VERSIONS[kind]:
        return content
    migrations = runs.MIGRATIONS | features.MIGRATIONS | evaluations.MIGRATIONS
    return migrations[kind](content, path)
