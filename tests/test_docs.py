"""What the docs and the help show is true."""

import re
import shlex
import subprocess
import sys

import pytest

import avdialog
from avdialog import load_settings
from avdialog.cli.main import COMMANDS, parse
from docs.settings import page
from tests.helpers import ROOT, blocks, help_example, write_csv


def test_the_settings_page_is_current():
    assert (ROOT / "docs/settings.md").read_text() == page(), "run: python docs/settings.py"


def test_links_lead_somewhere():
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
            linked = path.parent / target if target else path
            assert linked.exists(), f"{path.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (
                    f"{path.name}: {anchor}"
                )


def test_every_command_in_the_docs_has_valid_flags_and_settings():
    scripts = {"train.py": "train", "evaluate.py": "evaluate", "data/preprocess.py": "preprocess"}
    checked = 0
    for page_path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        text = "".join(blocks(page_path, "sh")).replace("\\\n", "").replace("$model", "mixer")
        text = re.sub(r"\$(seed|k)\b", "1", text)
        for name, value in re.findall(r'^(\w+)="(.*)"$', text, re.MULTILINE):
            text = text.replace(f"${name}", value)
        for program, rest in re.findall(
            r"(?:^| )(avdialog|train.py|evaluate.py|data/preprocess.py) ([^&\n]*)", text, re.M
        ):
            args = parse([*filter(None, [scripts.get(program)]), *shlex.split(rest, comments=True)])
            load_settings(getattr(args, "model", "mixer"), getattr(args, "overrides", []))
            checked += 1
    assert checked > 35


def test_the_api_page_runs_and_names_all_that_is_public(workspace):
    names = {}
    exec("".join(blocks("docs/api.md", "python")), names)
    assert names["scored"].scores == names["summary"]["scores"]
    documented = re.findall(r"^\| `(\w+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(documented) == sorted(avdialog.__all__) and all(getattr(avdialog, name) for name in documented)


@pytest.mark.slow
def test_the_example_in_each_help_runs(trained, cli):
    trained.rename("models/mixer")
    cli("evaluate", "--no-meteor")
    answers = {"a dog": 5, "a cat": 2, "a big dog": 4}
    write_csv(
        "rated.csv", [{"question": a, "answer": a, "reference": "a dog", "rating": r} for a, r in answers.items()]
    )
    for command in COMMANDS:
        example = help_example(command)
        assert parse(example).command == command
        if command not in ("demo", "import-checkpoint", "extract", "chat", "serve"):  # other tests run those
            cli(*example)


def test_help_imports_nothing_heavy():
    code = "import sys; from avdialog.cli.main import make_parser; make_parser(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "numpy", "pydantic", "pyhocon"} & set(modules)
