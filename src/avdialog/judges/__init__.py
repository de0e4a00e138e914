"""Judges: metrics that ask a model whether an answer is right."""

from pathlib import Path

from avdialog.config.load import Overrides
from avdialog.errors import UserError
from avdialog.scoring.scored import Metric

CACHE = "processed/verdicts"


def judge(name: str = "", url: str = "", overrides: Overrides = (), cache: str | Path = CACHE) -> Metric:
    """The local judge, or the model of that name served at `url`. For that, `overrides` set `pretrained.*`."""
    if bool(name) != bool(url):
        raise UserError("A served judge needs a name and a URL: --judge NAME --judge-url URL.")
    if url:
        from avdialog.judges.served_judge import served_judge

        return served_judge(name, url, overrides, Path(cache))
    from avdialog.judges.local_judge import local_judge

    return local_judge()
