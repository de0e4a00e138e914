"""The names that releases have offered, and the ways in which today's code could break a program that uses them.

`tests/stored/public.txt` has a line for each name, with its signature or its facts:

    python score(answers, references, *, meteor=True)
    python outputs.logits
    command score --seed {"takes": 1, "default": 0}
    setting input.rows {"default": 36}
    preset mixer

A Python name is looked up on `avdialog`, or on an object that a user is given: see `public_objects`.
Before a release, add by hand the attributes that its docs promise, and run `python -m tests.public_surface`.
"""

import argparse
import inspect
import json
import re
import sys
import tempfile
from contextlib import chdir
from inspect import Parameter, Signature
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

import avdialog
import data.dataset
from avdialog.cli.main import make_parser
from avdialog.config.aliases import ALIASES
from avdialog.config.hocon import read_hocon
from avdialog.demo.setup import make_demo_workspace
from tests import ideas
from tests.helpers import QUICK, ROOT

LISTED = ROOT / "tests/stored/public.txt"


# Today's surface: a dict from each name to its Signature, or to a dict of facts.


def public_objects():
    """The package's names, and one of each object that it gives to a user. Call it in a demo workspace."""
    plugins = ["losses.kept=tests.ideas.keep_loss_arguments", "callbacks.kept=tests.ideas.KeepState"]
    short = ["train.max_steps=1", "dataset.max_val_examples=2"]
    run = avdialog.train(avdialog.load_settings("mixer", [*QUICK, *short, *plugins]), "public")
    given_to_plugins = dict(ideas.KEPT)
    folder, _ = avdialog.evaluate(run, meteor=False)
    references = "data/raw/test_set4DSTC7-AVSD_multiref.json"
    scored = avdialog.score(folder / "answers.json", references, meteor=False)
    assistant = avdialog.load_run("models/public", features="data/features")
    conversation = assistant.open("TE0000", caption="a day in the hall .")
    return SimpleNamespace(
        **{name: getattr(avdialog, name) for name in avdialog.__all__},
        **given_to_plugins,
        data=data,
        run=run,
        scored=scored,
        item=scored.items[0],
        comparison=avdialog.compare([folder / "answers.json"], references, meteor=False),
        paper_table=avdialog.table(["models/public"]),
        objective=avdialog.Objective(None, run.settings, None),
        assistant=assistant,
        conversation=conversation,
        answer=conversation.ask("what colour is the shirt ?"),
    )


def python_surface(objects, listed):
    """The package's names, and those of the listed ones that can still be found."""
    paths = [name.removeprefix("python ") for name in listed if name.startswith("python ")]
    surface = {}
    for path in [*paths, *avdialog.__all__]:
        try:
            found = attrgetter(path)(objects)
        except AttributeError:
            continue
        surface[f"python {path}"] = signature_of(found)
    return surface


def signature_of(found):
    """The signature of a function or a class, without annotations. Anything else has no facts."""
    is_error = inspect.isclass(found) and issubclass(found, Exception)
    if is_error or not (inspect.isroutine(found) or inspect.isclass(found)):
        return {}
    parameters = inspect.signature(found).parameters.values()
    return Signature([parameter.replace(annotation=Parameter.empty) for parameter in parameters])


def command_surface(parser, command="avdialog"):
    surface = {}
    position = 0
    for action in parser._actions:  # argparse has no public list of a parser's arguments
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                surface |= command_surface(subparser, name)
        elif action.option_strings:
            for flag in action.option_strings:
                surface[f"command {command} {flag}"] = argument_facts(action)
        else:
            surface[f"command {command} {action.dest}"] = argument_facts(action) | {"position": position}
            position += 1
    return surface


def argument_facts(action):
    facts = {"takes": 1 if action.nargs is None else action.nargs}
    if action.required and action.nargs != "*":
        facts["required"] = True
    elif action.nargs != 0:
        facts["default"] = to_jsonable_python(action.default)
    if action.choices:
        facts["choices"] = list(action.choices)
    if isinstance(action, argparse._AppendAction):
        facts["repeats"] = True
    return facts


def setting_surface(settings_class, aliases):
    surface = block_surface(settings_class, settings_class().model_dump(mode="json"), "setting ")
    for alias, target in aliases.items():
        surface[f"setting {alias}"] = surface.get(f"setting {target}", {})
    return surface


def block_surface(block, defaults, prefix):
    """The settings of one block. `defaults` is empty for a block that the user names, such as a stream."""
    surface = {}
    for name, field in block.model_fields.items():
        kind = field.annotation
        if is_block(kind):
            surface |= block_surface(kind, defaults.get(name, {}), f"{prefix}{name}.")
        elif get_origin(kind) is dict and is_block(get_args(kind)[1]):
            surface |= block_surface(get_args(kind)[1], {}, f"{prefix}{name}.NAME.")
        else:
            if field.is_required():
                facts = {"required": True}
            else:
                own_default = to_jsonable_python(field.get_default(call_default_factory=True))
                facts = {"default": defaults.get(name, own_default)}
            if get_origin(kind) is Literal:
                facts["choices"] = list(get_args(kind))
            surface[prefix + name] = facts
    return surface


def is_block(kind):
    return inspect.isclass(kind) and issubclass(kind, BaseModel)


def preset_surface(folder):
    surface = {}
    for path in sorted(folder.glob("*.conf")):
        for name in read_hocon(path):
            surface[f"preset {name}"] = {}
    return surface


def whole_surface(objects, listed):
    return (
        python_surface(objects, listed)
        | command_surface(make_parser())
        | setting_surface(type(objects.run.settings), ALIASES)
        | preset_surface(ROOT / "config")
    )


# What breaks a program.


def breaks(released, today):
    """A line for each way in which today's surface breaks a program that was written for the released one."""
    found = []
    for name, before in released.items():
        if name not in today:
            problems = ["it is gone"]
        elif isinstance(before, Signature) != isinstance(today[name], Signature):
            problems = ["a function became a value, or a value a function"]
        elif isinstance(before, Signature):
            problems = signature_breaks(before, today[name])
        else:
            problems = fact_breaks(before, today[name])
        found += [f"{name}: {problem}" for problem in problems]

    released_groups = {group_of(name) for name in released}
    for name, facts in today.items():
        is_required = isinstance(facts, dict) and facts.get("required")
        if is_required and name not in released and group_of(name) in released_groups:
            found.append(f"{name}: it is new and required")
    return found


def group_of(name):
    """A flag's command, or a setting's block: `command score`, or `setting streams.NAME`."""
    return re.sub(r"[ .][^ .]+$", "", name)


def signature_breaks(before, now):
    order = list(now.parameters)
    for position, (name, old) in enumerate(before.parameters.items()):
        new = now.parameters.get(name)
        if new is None:
            yield f"the argument {name} is gone"
            continue
        if new.kind not in (old.kind, Parameter.POSITIONAL_OR_KEYWORD):
            yield f"the argument {name} is now {new.kind.description}"
        elif old.kind is not Parameter.KEYWORD_ONLY and order.index(name) != position:
            yield f"the argument {name} has moved"
        if old.default is Parameter.empty:
            continue
        if new.default is Parameter.empty:
            yield f"the argument {name} is now required"
        elif new.default != old.default:
            yield f"the default of {name} was {old.default!r}, and is {new.default!r}"

    for name, new in now.parameters.items():
        takes_the_rest = new.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        if name not in before.parameters and new.default is Parameter.empty and not takes_the_rest:
            yield f"the new argument {name} is required"


def fact_breaks(before, now):
    if now.get("required") and not before.get("required"):
        yield "it is now required"
        return
    for fact in ("default", "takes", "position", "repeats"):
        if fact in before and now.get(fact) != before[fact]:
            yield f"its {fact!r} was {before[fact]!r}, and is {now.get(fact)!r}"
    if "choices" in now and "choices" not in before:
        yield f"it now takes only {now['choices']}"
    elif "choices" in now:
        for choice in before["choices"]:
            if choice not in now["choices"]:
                yield f"the choice {choice!r} is gone"


# The file.


def parse_surface(text):
    surface = {}
    for line in text.splitlines():
        name, rest = re.fullmatch(r"([^({]+)(.*)", line).groups()
        if rest.startswith("("):
            surface[name] = inspect.signature(eval(f"lambda {rest[1:-1]}: None"))
        else:
            surface[name.strip()] = json.loads(rest or "{}")
    return surface


def format_surface(surface):
    lines = []
    for name, facts in sorted(surface.items()):
        if isinstance(facts, Signature):
            lines.append(f"{name}{facts}\n")
        elif facts:
            lines.append(f"{name} {json.dumps(facts)}\n")
        else:
            lines.append(f"{name}\n")
    return "".join(lines)


def record_release():
    """Add today's new names and arguments to the file, unless something that it lists is broken."""
    released = parse_surface(LISTED.read_text())
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        make_demo_workspace(Path(), train=2, val=1, test=2)
        today = whole_surface(public_objects(), released)
    broken = breaks(released, today)
    if broken:
        sys.exit("\n".join(broken))
    LISTED.write_text(format_surface(today))


if __name__ == "__main__":
    record_release()
