"""Short labels for a table's rows, columns and settings. What a label has no room for goes into a note."""

import json
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from avdialog.config.carried import is_carried, top_level
from avdialog.config.load import setting_names
from avdialog.config.settings import PLUGIN_SECTIONS
from avdialog.config.value_id import MAIN
from avdialog.errors import some_of

ROOM = 40  # characters, for the settings in a label, or a value in a cell
PLAIN_SECTIONS = ("train", "optim", "decode", "pretrained", "dataset", "input")  # which a reader does not need told


class Label(NamedTuple):
    """A name with details in brackets, such as `mixer (lr=0.0003)`."""

    name: str
    details: tuple[str, ...] = ()
    note: str = ""

    def adding(self, *details: str) -> "Label":
        return self._replace(details=(*self.details, *details))

    def __str__(self) -> str:
        return f"{self.name} ({', '.join(self.details)})" if self.details else self.name


class Subject(NamedTuple):
    """A row or column that needs a label."""

    label: Label  # which others may have too
    settings: Mapping[str, Any]  # that set it apart
    folders: Sequence[Path]
    has_more: bool = False  # whether it has other unusual settings, which only its folders tell
    lines: Set[Hashable] = frozenset([()])  # its values in the columns of settings, which may tell it apart already


def labels_of(subjects: Sequence[Subject], taken: Iterable[str] = ()) -> list[Label]:
    """For each subject, a label that is not taken, and that no other has unless their lines differ."""
    namesakes = defaultdict(list)
    for index, subject in enumerate(subjects):
        namesakes[subject.label].append(index)
    labels: dict[int, Label] = {}
    for indices in namesakes.values():
        groups = _sharing_a_label({index: subjects[index] for index in indices})
        joined = [_joined([subjects[index] for index in group]) for group in groups]
        for group, label in zip(groups, _told_apart(joined, set(taken)), strict=True):
            labels |= dict.fromkeys(group, label)
    return [labels[index] for index in range(len(subjects))]


def _sharing_a_label(subjects: Mapping[int, Subject]) -> list[list[int]]:
    """The subjects' indices, with those in one group that differ only in the columns of settings."""
    groups: list[list[int]] = []
    for index, subject in subjects.items():
        for group in groups:
            others = [subjects[other] for other in group]
            if all(other.settings == subject.settings and not other.lines & subject.lines for other in others):
                group.append(index)
                break
        else:
            groups.append([index])
    return groups


def _joined(subjects: Sequence[Subject]) -> Subject:
    folders = [folder for subject in subjects for folder in subject.folders]
    return subjects[0]._replace(folders=folders, has_more=any(subject.has_more for subject in subjects))


def _told_apart(subjects: Sequence[Subject], taken: Set[str]) -> list[Label]:
    """Labels with all of the settings if they fit, or else with those that differ, or else with a number."""
    every = [subject.settings for subject in subjects]
    left_out = []
    if not all(_fits(_details(settings, [])) for settings in every):
        left_out = [name for name, value in every[0].items() if all((name, value) in each.items() for each in every)]
    details = [_details(settings, left_out) for settings in every]

    numbers = count(1)
    labels = []
    for subject, theirs in zip(subjects, details, strict=True):
        label = subject.label.adding(*theirs)
        is_clear = _fits(theirs) and details.count(theirs) == 1 and str(label) not in taken
        if not is_clear:
            label = subject.label.adding(f"variant {next(numbers)}")
        tells_all = is_clear and not left_out and not subject.has_more
        labels.append(label if tells_all else _with_note(label, subject))
    return labels


def _fits(details: Sequence[str]) -> bool:
    return len(", ".join(details)) <= ROOM


def _details(settings: Mapping[str, Any], left_out: Sequence[str]) -> list[str]:
    return [f"{short_name(name)}={_short_value(value)}" for name, value in settings.items() if name not in left_out]


def _with_note(label: Label, subject: Subject) -> Label:
    note = some_of(subject.folders, 2)
    if subject.settings:
        note += ", with " + ", ".join(f"{name}={_whole_value(value)}" for name, value in subject.settings.items())
    return label._replace(note=note)


def label_notes(labels: Iterable[Label]) -> list[str]:
    return list(dict.fromkeys(f"{label}: {label.note}." for label in labels if label.note))


def value_labels(setting: str, values: Sequence[Any]) -> list[Label]:
    """What stands for each value in a setting's column: the value if it is short, and else a number."""
    distinct = {json.dumps(value): value for value in values}
    short = Counter(map(_short_value, distinct.values()))
    labels = {}
    for number, (key, value) in enumerate(distinct.items(), start=1):
        text = _short_value(value)
        if short[text] > 1:
            text = key
        if len(text) > ROOM:
            labels[key] = Label(f"{short_name(setting)} {number}", note=f"{setting}={_whole_value(value)}")
        else:
            labels[key] = Label(text)
    return [labels[json.dumps(value)] for value in values]


def short_name(setting: str) -> str:
    """Such as `lr` for `optim.lr`. A name keeps its section where that tells something, as in `mixer.kind`."""
    section, _, rest = setting.partition(".")
    if section in PLUGIN_SECTIONS:
        return plugin_or_setting(setting).removeprefix("modules.")
    return rest if section in PLAIN_SECTIONS and _sections_with()[rest] == 1 else setting


def plugin_or_setting(setting: str) -> str:
    """`modules.memory` for `modules.memory.path`, as a plugin goes by its path. Any other setting is itself."""
    section, *rest = setting.split(".")
    return setting.removesuffix(".path") if section in PLUGIN_SECTIONS and rest[1:] == ["path"] else setting


@cache
def _sections_with() -> Counter[str]:
    """By a setting's name, how many of the plain sections have it."""
    parts = [name.partition(".") for name in setting_names()]
    return Counter(rest for section, _, rest in parts if section in PLAIN_SECTIONS)


def _short_value(value: Any) -> str:
    """A path or a model's name on the hub goes by its last part."""
    if isinstance(value, str):
        return value if " " in value else _as_written(Path(value).name) or value
    if isinstance(value, list):
        return f"[{', '.join(map(_short_value, value))}]"
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return "none" if value is None else json.dumps(value)


def _as_written(path: str) -> str:
    """A dotted path without the package that stands for a notebook, or for an export's code."""
    package = top_level(path)
    return path.removeprefix(f"{package}.") if package == MAIN or is_carried(path) else path


def _whole_value(value: Any) -> str:
    return _as_written(value) if isinstance(value, str) and " " not in value else json.dumps(value, ensure_ascii=False)
