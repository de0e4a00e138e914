"""Older evaluations."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from avdialog.config.settings import DatasetSettings
from avdialog.errors import UserError
from avdialog.files.text import read_json, read_own_json
from avdialog.scoring.scored import Item, Scored
from avdialog.scoring.statistics import mean_of
from avdialog.tasks import TASKS, get_task
from avdialog.tasks.splits import asked_dialogs

Json = dict[str, Any]

OWN_SCORES = "own_scores.json"  # 0.2.0 kept there what the user's own task and metrics had found


def _scores(old: Json, path: Path) -> Json:
    """`scores.json` of 0.1.0 to 0.3.0. Each had more keys than the last, and only the signature told the protocol."""
    benchmark, count, references, *caveats, release = old["signature"].split("|")
    choices = [caveat.removeprefix("choices:") for caveat in caveats if caveat.startswith("choices:")]
    protocol = {
        "benchmark": benchmark,
        "count": int(count.removeprefix("n:")),
        "references": references.removeprefix("refs:"),
        "questions": None,
        "choices": choices[0] if choices else None,
    }
    losses = old.get("losses") or {name: value for name, value in old.items() if isinstance(value, float)}
    run = _run_of_evaluation(path.parent)
    unrecorded: Json = {
        "main_metric": "CIDEr" if "CIDEr" in old["scores"] else next(iter(old["scores"])),
        "weights": None,
        "seed": None if old.get("pretrained") else run.get("seed"),
        "split": re.sub(r"-[0-9a-f]{6}$", "", path.parent.name),
        "changed_settings": {},
        "streams": {},
        "truncated": None,
    }
    new = unrecorded | old
    new |= {
        "id": None,
        "data": None,  # it was made from other things
        "release": release.removeprefix("avdialog:"),
        "protocol": protocol,
        "caveats": [caveat for caveat in caveats if not caveat.startswith(("choices:", "judge:"))],
        "leaked": any(caveat.startswith("trained-on-") for caveat in caveats),
        "auxiliary_losses": {name: value for name, value in losses.items() if name != "gen_loss"},
    }
    for results in old.get("blind", {}).get("by_kind", {}).values():
        results.setdefault("Exact", {})
    if "references" not in old:
        new["references"] = _references_of_first_release(path.parent, run, new["split"], protocol["references"])
    return new


def _run_of_evaluation(folder: Path) -> Json:
    """The settings of the run that was evaluated, if it is at hand."""
    run = folder.parent
    if not (run / "run.json").is_file() and (folder / "details.json").is_file():
        run = folder / (read_own_json(folder / "details.json").get("run") or "")
    return read_own_json(run / "run.json")["settings"] if (run / "run.json").is_file() else {}


def _references_of_first_release(folder: Path, run: Json, split: str, wanted: str) -> Json | None:
    """0.1.0 recorded only their fingerprint. They are the split's own answers, or those that its run finds."""
    if (folder / "own_references.json").exists():
        return {"file": None}
    if not run or run["dataset"]["reader"] not in TASKS or run["dataset"].get("transform"):  # import no user's code
        return None
    dataset = DatasetSettings(**run["dataset"])
    answers = folder / "answers.json"
    for task in [*get_task(dataset, "test").editions(), get_task(dataset, "val")]:
        if task.name == split and task.exists():
            with suppress(UserError):  # its files have changed since
                scorer = task.scorer(asked_dialogs(task.dialogs(), task))
                if scorer.pair(scorer.parse(read_json(answers), answers), answers).references == wanted:
                    return scorer.references.model_dump()
    return None


def _details(old: Json, path: Path) -> Json:
    """`details.json` of 0.3.0, whose caveats held the way of choosing an option."""
    scores = old["scores"]
    if scores:
        scores = scores | {"caveats": [caveat for caveat in scores["caveats"] if not caveat.startswith("choices:")]}
    return {"videos": {}, "streams": {}} | old | {"id": None, "scores": scores}


def scores_of_own_code(folder: Path, scored: Scored | None) -> Scored | None:
    """Add what 0.2.0 kept of the user's metrics. `scored` is None where the task itself is the user's."""
    if not (folder / OWN_SCORES).exists():
        return scored
    own = read_own_json(folder / OWN_SCORES)
    if scored is None:
        scored = Scored(own["benchmark"], [Item(*item) for item in own["items"]], {}, own["references"])
        scored.main_metric = own["main_metric"]
        scored.majority = mean_of(own["floor"])
        scored.majority_from = own["floor_from"]
    if own["references"] == scored.references:
        for name, values in own["values"].items():
            scored.statistics.setdefault(name, mean_of(values))
    return scored


MIGRATIONS: dict[str, Callable[[dict[str, Any], Path], dict[str, Any]]] = {"scores": _scores, "details": _details}
