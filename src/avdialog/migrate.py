"""What earlier releases stored, brought up to date in memory."""

import ast
import inspect
import json
import logging
import pickle
import re
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from avdialog.config.experiment import experiment_id, saved_setup
from avdialog.config.load import change_settings
from avdialog.config.plugins import code_fingerprint, plugin
from avdialog.config.scopes import Change, Scope, diff
from avdialog.config.settings import ANSWER_ROOM, GENERATION_LOSS, DatasetSettings, Settings, TrainSettings
from avdialog.errors import UserError
from avdialog.files.formats import VERSIONS, fingerprint, read_pickle
from avdialog.files.text import read_json, read_own_json
from avdialog.scoring.scored import Item, Scored
from avdialog.scoring.statistics import mean_of
from avdialog.tasks import TASKS, get_task, reader_of
from avdialog.tasks.avsd import AvsdTask
from avdialog.tasks.table_columns import TIMES
from avdialog.tasks.task import asked_dialogs

log = logging.getLogger(__name__)


def up_to_date(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """A record of any release, as this one would have written it. `path` is the file that holds it."""
    kind = content["format"]
    if content["version"] == VERSIONS[kind]:
        return content
    migrations = {
        "run": _run,
        "checkpoint": _checkpoint,
        "scores": _scores,
        "details": _details,
        "features": _features,
        "store": _store,
    }
    return migrations[kind](content, path)


# Older runs and checkpoints. Run formats 1, 2 and 3 are those of 0.1.0, 0.2.0 and 0.3.0.

# What 0.1.0 called these settings. Up to 0.3.0, a default tag had a hash of those names.
FIRST_NAMES = {"optim.lr": "optim.rate", "optim.backbone_lr": "optim.backbone_rate", "optim.min_lr": "optim.min_rate"}

# The settings whose defaults, or values in a preset, were others before format 4, each with today's.
NEW_DEFAULTS: dict[str, Any] = {
    "input.alignment": "per_stream",
    "input.history": None,
    "input.max_length": None,
    "decode.beams": 1,
    "decode.max_length": None,
    "decode.length_reward": 0,
    "train.select_by": None,
    "dataset.test_turns": None,
}
NEW_IN_MIXER_CLIPS = {"input.history_drop_rate": Change(0, 0.5)}  # what that preset had then, and has today
PRESETS_7B = ("Qwen/Qwen2.5-VL-7B-Instruct", "Qwen/Qwen2.5-Omni-7B")  # their backbones
NO_REWARD = 1e-30  # asks for the published search, and changes no score in it
COLUMNS_OF_FORMAT_3 = ("options", "id", "type")  # of a table; they were not read before
READING_TIMES = {"columns": dict.fromkeys(TIMES)}  # a dataset's settings today; before format 4, no times were read


def _run(old: dict[str, Any], path: Path) -> dict[str, Any]:
    settings = _stored_settings(old, path)
    progress = _stored_progress(path.parent)
    data = old.get("data", progress)  # before format 3, only checkpoints had it
    backbone = old.get("backbone", {})
    code = old.get("code", {})  # each plugin's fingerprints, as a run could resume with changed code
    run = {
        "settings": settings,
        "versions": old.get("versions"),
        "git_commit": old.get("git_commit"),
        "began_in_format": old["version"],
        "imported_from": old.get("imported_from"),
        "exported": old.get("exported", False),
        "unfinished": old.get("unfinished"),
        "plan": data.get("plan"),
        "validation": data.get("validation"),
        "total_steps": old.get("total_steps"),
        "origins": old.get("origins", {}),
        "saw_captions": old.get("saw_captions", True),
        "answer_room": ANSWER_ROOM,
        "backbone_checksum": backbone.get("checksum"),
        "backbone_revision": backbone.get("revision"),
        "backbone_dtype": old.get("backbone_dtype", "float32"),
        "parent": old.get("parent"),
        "code": {setting: fingerprints[-1] for setting, fingerprints in code.items()},
        "processes": progress.get("processes") if settings.code_that_sees_batches() else None,
    }
    run["experiment"] = experiment_id(settings, run, path.parent)
    earlier_code = {setting: fingerprints[:-1] for setting, fingerprints in code.items() if fingerprints[:-1]}
    left_out = old.get("training_plugins")  # an export's fingerprint of the settings that it lacks
    if earlier_code or left_out:
        run["experiment"] = fingerprint([run["experiment"], earlier_code, left_out])
    return run


def _stored_settings(old: dict[str, Any], path: Path) -> Settings:
    values = old.get("settings")
    if not isinstance(values, dict):
        raise UserError(f"{path} has no settings.")
    todays_names = {first.removeprefix("optim."): name.removeprefix("optim.") for name, first in FIRST_NAMES.items()}
    optim = {todays_names.get(name, name): value for name, value in values.get("optim", {}).items()}
    settings = Settings.model_validate(values | {"optim": optim})
    return as_in_format(_fitting_the_memory(settings), old["version"])


def _fitting_the_memory(settings: Settings) -> Settings:
    """The settings with `auto` where a default or a preset had guessed at the memory, which shapes no result."""
    is_7b = settings.backbone.name in PRESETS_7B
    values = settings.model_dump()
    if settings.decode.batch_size == (8 if is_7b else 32):
        values["decode"]["batch_size"] = "auto"
    if settings.train.checkpoint_activations == is_7b:
        values["train"]["checkpoint_activations"] = "auto"
    return Settings.model_validate(values)


def _stored_progress(folder: Path) -> dict[str, Any]:
    """What `last` says of its training, or else any other checkpoint."""
    for path in [folder / "last.safetensors", *sorted(folder.glob("*.safetensors"))]:
        with suppress(SafetensorError, OSError, KeyError, ValueError), safe_open(path, "numpy") as file:
            return json.loads((file.metadata() or {})["record"])["progress"]
    return {}


def _checkpoint(old: dict[str, Any], path: Path) -> dict[str, Any]:
    """Before 0.3.0 it had no checksum, and left out the weights that never train."""
    progress = old.get("progress")
    if progress:
        callbacks = {}
        for name, attributes in progress.get("callbacks", {}).items():
            callbacks[name] = {key: _marked_as_containers(value) for key, value in attributes.items()}
        progress = progress | {"callbacks": callbacks}
    averaged = old.get("mean_of", [])
    return {
        "checksum": old.get("checksum") or fingerprint(old, 16),  # which evaluations have recorded
        "complete": "checksum" in old and old.get("complete", True),
        "progress": progress,
        "mean_of": dict(zip(averaged, old.get("steps", [None] * len(averaged)), strict=True)),
    }


def _marked_as_containers(saved: Any) -> Any:
    """0.2.0 saved a callback's dicts and lists bare, with no type."""
    if isinstance(saved, list):
        return {"__type__": None, "values": list(map(_marked_as_containers, saved))}
    if isinstance(saved, dict) and "__type__" not in saved and "__tensor__" not in saved:
        return {"__type__": None, "keys": list(saved), "values": list(map(_marked_as_containers, saved.values()))}
    return saved


# An older run's behaviour, as values of its settings.


def as_in_format(settings: Settings, version: int) -> Settings:
    """The settings with the behaviour of runs in that format, wherever today's defaults differ from it."""
    if version >= 4:
        return settings
    values = settings.model_dump()
    values["dataset"] = _dataset_in_format(settings.dataset, version)
    values["mixture"] = {name: _dataset_in_format(dataset, version) for name, dataset in settings.mixture.items()}
    if settings.decode.length_reward == 0:  # the search was always the published one
        values["decode"]["length_reward"] = NO_REWARD
    if settings.video_stream:
        values["pretrained"]["ask_for_form"] = False
    if settings.train.spans:
        values["train"]["span_shift"] = 0
    if settings.train.objective == "supervised" and settings.train.select_by == GENERATION_LOSS:
        values["train"]["select_by"] = None  # which means the same today
    if version < 3 and settings.video_stream and settings.input.one_pass:
        values["input"]["one_pass"] = "loose"  # even if the template spaces an answered turn otherwise
    if version < 2:
        values["input"]["exact_template"] = False
        for stream in values["streams"].values():
            stream.update(standardize=False, time_embedding=False)
    return Settings.model_validate(values)


def _dataset_in_format(dataset: DatasetSettings, version: int) -> dict[str, Any]:
    values = dataset.model_dump()
    has_table = "table" in (reader_of(dataset, "train"), reader_of(dataset, "val"), reader_of(dataset, "test"))
    values["guess"] = has_table
    has_own_dialogs = dataset.test is not None and dataset.reader in ("avsd", "table")
    if dataset.test_turns == "last" and not has_own_dialogs:  # the default, which made no difference there
        values["test_turns"] = None

    not_looked_for: list[str] = list(TIMES) if _may_have_times(dataset) else []
    if version < 3 and has_table:
        not_looked_for += COLUMNS_OF_FORMAT_3
    if version < 2 and dataset.reader == "table":
        not_looked_for.append("video")
    for name in not_looked_for:
        if values["columns"][name] is None:
            values["columns"][name] = ""
    return values


def _may_have_times(dataset: DatasetSettings) -> bool:
    """Whether it has a table, or dialogs other than AVSD's own, which have none."""
    files = [file for file in (dataset.train, dataset.val, dataset.source("test")) if file]
    are_avsds = all(re.search(r"_set4DSTC\d+-AVSD", file.name) for file in files)
    return dataset.reader == "table" or (dataset.reader == "avsd" and not are_avsds)


# Commands that name an older run. Each function is given the format that the run began in.


def as_it_began(settings: Settings, began_with: Settings, version: int, given: Collection[str]) -> Settings:
    """A command's settings for the run that it began: with that run's values where only a default has changed.

    `given` names those that the command sets itself.
    """
    if version >= 4:
        return settings
    overrides = []
    for name, change in diff(began_with, settings, Scope.ALL).items():
        has_new_default = name in NEW_DEFAULTS and change.after == NEW_DEFAULTS[name]
        is_our_change = has_new_default or change == NEW_IN_MIXER_CLIPS.get(name)
        if is_our_change and name not in given:
            overrides.append(f"{name}={json.dumps(change.before)}")
    if overrides:
        log.warning("The run began with other defaults, which it keeps: %s.", ", ".join(overrides))
        settings = change_settings(settings, overrides)
    return as_in_format(settings, version)


def for_a_new_run(settings: Settings, version: int, folder: Path) -> Settings:
    """The settings of the run in `folder`, without the old defaults that would spoil a run that goes on from it."""
    if version >= 4:
        return settings
    overrides = ["dataset.guess=false", "pretrained.ask_for_form=true"]
    overrides.append(f"train.span_shift={TrainSettings().span_shift}")
    overrides.append(f"dataset={json.dumps(READING_TIMES)}")
    overrides.append(f"mixture={json.dumps(dict.fromkeys(settings.mixture, READING_TIMES))}")
    if settings.train.select_by == GENERATION_LOSS:
        overrides.append("train.select_by=null")
    is_bart = saved_setup(folder / "backbone").get("model_type") == "bart"
    is_published_recipe = is_bart and settings.input.alignment == "shortest"
    if settings.decode.length_reward in (0.3, NO_REWARD) and not is_published_recipe:
        overrides.append("decode.length_reward=0")
    if settings.decode.max_length in (20, 24, 48) and not is_published_recipe:  # the presets' limits
        overrides.append("decode.max_length=null")
    return change_settings(settings, overrides)


def for_another_test_file(settings: Settings, version: int, given: Mapping[str, Any]) -> list[str]:
    """The overrides that keep a run's old defaults from another file than its own, if a command names one."""
    if version >= 4:
        return []
    dataset = settings.dataset
    has_other_test = given.get("dataset.test") not in (None, str(dataset.test))
    has_other_val = given.get("dataset.val") not in (None, str(dataset.val))
    overrides = []
    if has_other_test and dataset.test_turns == "last":
        overrides.append("dataset.test_turns=null")
    if has_other_test or has_other_val:
        overrides += ["dataset.guess=false", f"dataset={json.dumps(READING_TIMES)}"]
    if version < 3 and (has_other_test or has_other_val or given.get("decode.choices")):
        unread = [name for name in COLUMNS_OF_FORMAT_3 if getattr(dataset.columns, name) == ""]
        overrides += [f"dataset.columns.{name}=null" for name in unread]
    return overrides


def code_fingerprint_in_format(path: str, version: int) -> str | None:
    """A plugin's fingerprint as a run records it. In format 3, it is of the plugin and what that uses from its file."""
    if version >= 4:
        return code_fingerprint(path)
    found = plugin(path, path)
    name = getattr(found, "__qualname__", path.replace(":", ".").rpartition(".")[2]).partition(".")[0]
    try:
        statements = ast.parse(inspect.getsource(inspect.getmodule(found))).body  # type: ignore[arg-type]
    except (OSError, TypeError, SyntaxError):
        return None

    used: set[str] = set()
    waiting = {name}
    code = []
    while waiting:
        name = min(waiting)
        used.add(name)
        for statement in statements:
            if name in _defined_by(statement):
                code.append(ast.unparse(statement))
                waiting |= {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
        waiting -= used
    return fingerprint(code, 8)


def _defined_by(statement: ast.stmt) -> set[str]:
    """The names that a statement at the top of a file defines."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return {node.id for node in names if isinstance(node.ctx, ast.Store)}


# Older evaluations.

EARLIER = "earlier"  # the folder inside an evaluation's, to which a later one moves it
OWN_SCORES = "own_scores.json"  # 0.2.0 kept there what the user's own task and metrics had found


def _scores(old: dict[str, Any], path: Path) -> dict[str, Any]:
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
    home = path.parents[2] if path.parent.parent.name == EARLIER else path.parent  # where it was written
    run = _run_of_evaluation(path.parent, home)
    unrecorded: dict[str, Any] = {
        "main_metric": "CIDEr" if "CIDEr" in old["scores"] else next(iter(old["scores"])),
        "weights": None,
        "seed": None if old.get("pretrained") else run.get("seed"),
        "split": re.sub(r"-[0-9a-f]{6}$", "", home.name),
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
        "marks": [caveat for caveat in caveats if not caveat.startswith(("choices:", "judge:"))],
        "leaked": any(caveat.startswith("trained-on-") for caveat in caveats),
        "auxiliary_losses": {name: value for name, value in losses.items() if name != "gen_loss"},
    }
    for results in old.get("blind", {}).get("by_kind", {}).values():
        results.setdefault("Exact", {})
    if "references" not in old:
        new["references"] = _references_of_first_release(path.parent, run, new["split"], protocol["references"])
    return new


def _run_of_evaluation(folder: Path, home: Path) -> dict[str, Any]:
    """The settings of the run that was evaluated, if it is at hand."""
    run = home.parent
    if not (run / "run.json").is_file() and (folder / "details.json").is_file():
        run = folder / (read_own_json(folder / "details.json").get("run") or "")
    return read_own_json(run / "run.json")["settings"] if (run / "run.json").is_file() else {}


def _references_of_first_release(folder: Path, run: dict[str, Any], split: str, wanted: str) -> dict[str, Any] | None:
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


def _details(old: dict[str, Any], path: Path) -> dict[str, Any]:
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


# Older features and stores, and the ids that older runs made of their data.


def _features(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """Before 0.3.0, a record did not say where its video was. An origin's weights stay unknown."""
    return {"file": None} | content


def _store(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """Such a store also holds tokens, which nothing reads. Its files' checksums stand for its features."""
    return content | {"features": fingerprint(content.get("checksums"))}


def data_ids_up_to_date(plan: str, validation: str | None, data: Any, sampler: Any) -> tuple[str, str | None]:
    """A checkpoint's ids of its plan and its validation data: today's, if it recorded those of the same data.

    Up to 0.3.0 they were made from the checksums of a store in format 1. `data` is a `TrainingData`, and `sampler` its
    `StepSampler`.
    """
    datasets = [*data.training, *data.validation.values()]
    of_rows = {dataset: _checksums_of_rows(dataset.store) for dataset in datasets}
    for with_ids in (True, False):  # before 0.3.0, a table's turns had none
        checksums = {dataset: of_rows[dataset] | _other_checksums(dataset, with_ids) for dataset in datasets}
        training = [checksums[dataset] for dataset in data.training]
        if plan == fingerprint([training, len(sampler), sampler.effective_batch]):
            plan = data.plan(sampler)
        validating = {name: checksums[dataset] for name, dataset in data.validation.items()}
        if validation == fingerprint(validating):
            validation = data.validation_id()
    return plan, validation


def _checksums_of_rows(store: Any) -> dict[str, Any]:
    """Those of the streams' files in format 1, which held every clip's rows."""
    checksums = {f"{name}.f32": 0 for name in store.widths}
    for clip in store.extents:
        for file, rows in zip(checksums, store.rows(clip), strict=True):
            checksums[file] = zlib.crc32(rows.tobytes(), checksums[file])
    return checksums


def _other_checksums(dataset: Any, with_ids: bool) -> dict[str, Any]:
    """That of the store's dialogs, and from 0.3.0 on, those of what training read beside the store."""
    checksums: dict[str, Any] = {"dialogs.pkl": _old_pickle_checksum(dataset, with_ids)}
    settings = dataset.layout.settings
    turns = [dialog.last for dialog in dataset.dialogs()]
    options = [turn.options for turn in turns if turn.options]
    if options and (settings.decode.choices or dataset.task.usual_choices) != "likelihood":
        checksums["options"] = fingerprint(options)
    if dataset.learns_spans or settings.train.objective != "supervised":
        targets: list[Any] = [(turn.references, turn.rejected) for turn in turns]
        if dataset.learns_spans or any(reward.path == "IoU" for reward in settings.rewards.values()):
            targets += _spans_in_format_1(dataset)
        checksums["targets"] = fingerprint(targets)
    return checksums


def _spans_in_format_1(dataset: Any) -> list[Any]:
    """Each turn's spans and timeline. In a file of dialogs, a video's equal rounds all had the last one's spans."""
    by_text: dict[tuple[str, str, str | None], Any] = {}
    if isinstance(dataset.task, AvsdTask):
        for dialog in dataset.store.dialogs:
            by_text |= {(dialog.video, turn.question, turn.answer): turn.spans for turn in dialog.turns if turn.spans}
    targets = []
    for dialog in dataset.dialogs():
        turn = dialog.last
        spans = by_text.get((dialog.video, turn.question, turn.answer), turn.spans)
        targets.append((spans, dataset.timeline(dialog.video)))
    return targets


def _old_pickle_checksum(dataset: Any, with_ids: bool) -> int:
    """The checksum of the dialogs.pkl that a store in format 1 had for this data.

    A pickle's bytes also tell which equal strings were one object, so the old file itself is taken if it is there.
    """
    content = _old_pickle_content(dataset, with_ids)
    for path in sorted(dataset.store.folder.parent.glob("store-*/dialogs.pkl")):
        with suppress(UserError):
            if read_pickle(path) == content:
                return zlib.crc32(path.read_bytes())
    return zlib.crc32(pickle.dumps(content, protocol=5))


def _old_pickle_content(dataset: Any, with_ids: bool) -> dict[str, Any]:
    store = dataset.store
    has_ids = with_ids or dataset.settings.reader != "table"
    dialogs = []
    tokens = []
    for dialog in store.dialogs:
        turns = [(turn.question, turn.answer, turn.id if has_ids else "") for turn in dialog.turns]
        dialogs.append((dialog.video, turns, dialog.caption, dialog.summary, dialog.first_asked))
        ids = dataset.layout.vocabulary.encode_dialog(dialog)
        tokens.append((ids.questions, ids.answers, ids.caption, ids.summary))
    return {
        "dialogs": dialogs,
        "tokens": tokens,
        "extents": _extents_in_format_1(store),
        "timelines": {video: tuple(timeline) for video, timeline in store.timelines.items()},
    }


def _extents_in_format_1(store: Any) -> dict[str, list[tuple[int, int, int]]]:
    first_rows = [0] * len(store.widths)
    extents: dict[str, list[tuple[int, int, int]]] = {}
    for video, streams in store.extents.items():
        extents[video] = []
        for index, extent in enumerate(streams):
            extents[video].append((first_rows[index], extent.kept_rows, extent.original_rows))
            first_rows[index] += extent.kept_rows
    return extents
