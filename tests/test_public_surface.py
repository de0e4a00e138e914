"""What a release offered keeps working, and the check of that notices each kind of break."""

import argparse
import copy
import inspect
import shutil
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import pytest
from pydantic import BaseModel, create_model

import avdialog
from tests.helpers import QUICK, logged, read
from tests.public_surface import (
    LISTED,
    breaks,
    command_surface,
    format_surface,
    parse_surface,
    preset_surface,
    public_objects,
    python_surface,
    setting_surface,
    signature_of,
    whole_surface,
)

RELEASED = parse_surface(LISTED.read_text())


@pytest.fixture(scope="module")
def objects(corpus, tmp_path_factory):
    folder = shutil.copytree(corpus, tmp_path_factory.mktemp("public") / "work space")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield public_objects()


def test_every_released_name_argument_flag_and_setting_is_kept(objects):
    assert breaks(RELEASED, whole_surface(objects, RELEASED)) == []


def test_an_answer_unpacks_into_its_text_and_span(objects):
    text, span = objects.answer
    assert (text, span) == (objects.answer.text, objects.answer.span)


def test_a_loss_is_given_the_documented_shapes(objects):
    batch, outputs = objects.batch, objects.outputs
    examples, modalities, nodes, width = 8, 6, 3, 48  # of the demo
    rows, length = batch.ids.shape
    tokens = (batch.labels != -100).sum()
    assert len(batch) == rows == examples and batch.mask.shape == batch.ids.shape
    assert batch.states.shape == batch.starts.shape == batch.counts.shape == (examples, modalities)
    assert [len(stream) for stream in batch.streams] == batch.counts.sum(0)[:4].tolist()
    assert [stream.shape[1] for stream in batch.streams] == [32, 32, 16, 16]
    assert list(outputs.modalities) == ["i3d_rgb", "i3d_flow", "sam", "vggish", "history", "question"]
    assert (outputs.step, outputs.training) == (0, True)
    assert len(outputs.logits) == len(outputs.labels) == tokens
    assert outputs.answer_hidden.shape == (tokens, width)
    assert outputs.hidden.shape == (rows, length, width)
    assert outputs.states["sam"].shape == (examples, width)
    assert outputs.present["sam"].shape == (examples,)
    assert outputs.nodes["sam"].shape == (examples, nodes, width)
    assert outputs.node_masks["sam"].shape == (examples, nodes)
    for kind in ("local_posterior", "local_prior", "global_posterior", "global_prior"):
        assert outputs.graphs["sam"][kind].shape == (examples, nodes, nodes)


# A signature cannot show that a hook is still called, and with only the arguments that it was written for.


class EveryHook(avdialog.Callback):
    def on_start(self, state):
        self.calls = [f"start at {state.step}"]

    def on_step(self, state, metrics):
        self.calls.append(f"step {state.step}")

    def on_validation(self, state, metrics):
        self.calls.append(f"validation at {state.step}")

    def on_end(self, state):
        self.calls.append(f"end at {state.step}")
        (state.run.folder / "calls.txt").write_text(", ".join(self.calls))


class Lengths(avdialog.QuestionTask):
    """Its score is the length of the right answer, and its file of answers is a list of pairs."""

    benchmark = "lengths"
    metrics = ("Length", "Exact")

    @classmethod
    def read_references(cls, path):
        for number, answer in enumerate(path.read_text().split()):
            yield avdialog.Reference(number, "TR0001", "what is it ?", answer, kind="what")

    @classmethod
    def value(cls, reference, answer):
        return len(reference.answer)

    def format_answers(self, dialogs, answers):
        return [[dialog.turns[-1].id, answer.text] for dialog, answer in zip(dialogs, answers, strict=True)]

    @classmethod
    def read_answers(cls, content, path, references):
        return dict(content)


def all_offered(answer, references, question, video, kind):
    assert isinstance(answer, str) and (question, video, kind) == ("what is it ?", "TR0001", "what")
    return float(list(references) == ["red"])


def test_plugins_that_were_written_for_0_2_0_are_called_as_they_were(cli, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(corpus, tmp_path / "work space"))
    Path("lengths.txt").write_text("red green")
    files = [f"dataset.{split}=lengths.txt" for split in ("train", "val", "test")]
    plugins = [
        f"dataset.reader={__name__}.Lengths",
        f"callbacks.hooks={__name__}.EveryHook",
        f"metrics.red={__name__}.all_offered",
    ]
    two_steps = ["train.effective_batch=1", "train.max_steps=2", "train.select_by=Length"]
    cli("train", "--tag", "a", *QUICK, *files, *plugins, *two_steps, "dataset.allow_overlap=true")
    assert Path("models/a/calls.txt").read_text() == "start at 0, step 1, step 2, validation at 2, end at 2"
    assert logged("a")[-1]["val/Length"] == 4

    cli("evaluate", "--out", "out")
    summary = read("out/scores.json")
    assert [key for key, _ in read("out/answers.json")] == ["0", "1"]
    assert (summary["scores"]["Length"], summary["scores"]["red"]) == (4, 0.5)
    assert summary["signature"].startswith("lengths|")


# The check itself.


def test_the_file_reads_back_as_it_was_written():
    assert format_surface(RELEASED) == LISTED.read_text()


class Without:
    """An object less one of its attributes."""

    def __init__(self, whole, hidden):
        self.whole, self.hidden = whole, hidden

    def __getattr__(self, name):
        if name == self.hidden:
            raise AttributeError(name)
        return getattr(self.whole, name)


@pytest.mark.parametrize(
    "name",
    ["outputs.node_masks", "batch.counts", "state.stop", "Callback.on_end", "QuestionTask.value", "item.kind"],
)
def test_losing_what_a_plugin_uses_is_a_break(objects, name):
    owner, attribute = name.split(".")
    changed = copy.copy(objects)
    setattr(changed, owner, Without(getattr(objects, owner), attribute))
    assert f"python {name}: it is gone" in breaks(RELEASED, whole_surface(changed, RELEASED))


def test_a_renamed_function_is_a_break_and_a_new_or_moved_one_is_not():
    def moved(settings: "Anything", tag: int) -> None: ...  # noqa: F821

    released = parse_surface("python train(settings, tag)")
    assert breaks(released, python_surface(SimpleNamespace(train=moved, score=moved), released)) == []
    assert breaks(released, python_surface(SimpleNamespace(fit=moved), released)) == ["python train: it is gone"]
    assert "became a value" in breaks(released, python_surface(SimpleNamespace(train=3), released))[0]


@pytest.mark.parametrize(
    ("now", "problem"),
    [
        (lambda a, b=1, *, c=2: None, None),
        (lambda a, b=1, new=0, *, newer=0, c=2: None, None),
        (lambda a=0, b=1, c=2, *more, **options: None, None),
        (lambda a, *, c=2: None, "the argument b is gone"),
        (lambda a, b=1, *, renamed=2: None, "the argument c is gone"),
        (lambda a, new=0, b=1, *, c=2: None, "the argument b has moved"),
        (lambda a, b=9, *, c=2: None, "the default of b was 1, and is 9"),
        (lambda a, b, *, c=2: None, "the argument b is now required"),
        (lambda a, *, b=1, c=2: None, "the argument b is now keyword-only"),
        (lambda a, /, b=1, *, c=2: None, "the argument a is now positional-only"),
        (lambda a, b=1, *, new, c=2: None, "the new argument new is required"),
    ],
)
def test_changes_to_a_signature(now, problem):
    found = breaks(parse_surface("python f(a, b=1, *, c=2)"), {"python f": signature_of(now)})
    assert found == ([f"python f: {problem}"] if problem else [])


def test_a_class_method_that_comes_to_need_an_instance_is_a_break():
    class Task:
        def value(self, reference, answer): ...

    name = "python QuestionTask.value"
    found = breaks({name: RELEASED[name]}, {name: inspect.signature(Task.value)})
    assert f"{name}: the new argument self is required" in found


ARGUMENTS = {"answers": {}, "references": {}, "--split": {"default": "test", "choices": ["test", "val"]}}
ARGUMENTS |= {"--picture": {"action": "append"}, "--json": {"action": "store_true"}}


def surface_of_command(arguments, name="score"):
    parser = argparse.ArgumentParser()
    command = parser.add_subparsers().add_parser(name)
    for argument, options in arguments.items():
        if options is not None:
            command.add_argument(argument, **options)
    return command_surface(parser)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"--new": {"default": 3}}, None),
        ({"--split": {"default": "test", "choices": ["test", "val", "train"]}}, None),
        ({"--json": None, "--as-json": {"action": "store_true"}}, "--json: it is gone"),
        ({"--json": {}}, "--json: its 'takes' was 0, and is 1"),
        ({"--picture": {}}, "--picture: its 'repeats' was True, and is None"),
        ({"--picture": {"action": "append", "required": True}}, "--picture: it is now required"),
        ({"--split": {"default": "val"}}, "--split: its 'default' was 'test', and is 'val'"),
        ({"--split": {"default": "test", "choices": ["test"]}}, "--split: the choice 'val' is gone"),
        ({"--new": {"required": True}}, "--new: it is new and required"),
        ({"third": {}}, "third: it is new and required"),
    ],
)
def test_changes_to_a_command(change, problem):
    found = breaks(surface_of_command(ARGUMENTS), surface_of_command(ARGUMENTS | change))
    assert found == ([f"command score {problem}"] if problem else [])


def test_a_renamed_command_or_swapped_arguments_are_breaks_and_a_new_command_is_not():
    released = surface_of_command(ARGUMENTS)
    other = surface_of_command(ARGUMENTS, "grade")
    assert breaks(released, released | other) == []
    assert "command score --json: it is gone" in breaks(released, other)
    swapped = surface_of_command({"references": {}} | ARGUMENTS)
    assert "command score answers: its 'position' was 0, and is 1" in breaks(released, swapped)


FIELDS = {"width": (int, ...), "rows": (int, 36), "kind": (Literal["a", "b"], "a")}
ALIASES = {"n_rows": "streams.NAME.rows"}


def surface_of_settings(fields, aliases=ALIASES):
    stream = create_model("Stream", **{name: field for name, field in fields.items() if field})
    return setting_surface(create_model("Settings", streams=(dict[str, stream], {})), aliases)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"new": (int, 0)}, None),
        ({"width": (int, 8), "rows": (int | None, 36), "kind": (str, "a")}, None),
        ({"kind": None, "sort": FIELDS["kind"]}, "kind: it is gone"),
        ({"kind": (Literal["a", "b"], "b")}, "kind: its 'default' was 'a', and is 'b'"),
        ({"kind": (Literal["a"], "a")}, "kind: the choice 'b' is gone"),
        ({"kind": (Literal["a", "b"], ...)}, "kind: it is now required"),
        ({"new": (int, ...)}, "new: it is new and required"),
    ],
)
def test_changes_to_a_setting(change, problem):
    found = breaks(surface_of_settings(FIELDS), surface_of_settings(FIELDS | change))
    assert found == ([f"setting streams.NAME.{problem}"] if problem else [])


def test_a_setting_may_be_renamed_only_if_its_old_names_stay_as_aliases():
    released = surface_of_settings(FIELDS)
    renamed = FIELDS | {"rows": None, "length": FIELDS["rows"]}
    aliases = {"n_rows": "streams.NAME.length", "streams.NAME.rows": "streams.NAME.length"}
    assert breaks(released, surface_of_settings(renamed, aliases)) == []
    assert breaks(released, surface_of_settings(FIELDS, {})) == ["setting n_rows: it is gone"]


def test_a_default_that_the_block_around_it_changes_is_a_break():
    class Decode(BaseModel):
        beams: int = 5

    released = setting_surface(create_model("Settings", decode=(Decode, Decode())), {})
    today = setting_surface(create_model("Settings", decode=(Decode, Decode(beams=1))), {})
    assert breaks(released, today) == ["setting decode.beams: its 'default' was 5, and is 1"]


def test_a_renamed_preset_is_a_break(tmp_path):
    (tmp_path / "a.conf").write_text("mixer { seed = 1 }\nplain_bart { seed = 1 }")
    released = parse_surface("preset mixer\npreset bart")
    assert breaks(released, preset_surface(tmp_path)) == ["preset bart: it is gone"]
