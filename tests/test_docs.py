"""What the docs and the help show is true."""

import math
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from torch.testing import assert_close

import avdialog
from avdialog import load_settings
from avdialog.cli.main import COMMANDS, parse
from avdialog.files.atomic import read_lines
from avdialog.models import backbones, build
from docs.settings import page
from tests.helpers import ROOT, blocks, chat_backbone, help_example, spec_of, split_of, write_csv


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


@pytest.mark.slow
def test_the_examples_of_extending_run(workspace, cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_ideas.py").write_text("\n".join(blocks("docs/extending.md", "python")))
    for line in "".join(blocks("docs/extending.md", "sh")).splitlines():
        if line.startswith("avdialog "):
            result = cli(*shlex.split(line)[1:], "wandb.mode=disabled")
            assert (
                "mean" not in line
                or "New weights: tracker.mixer.linear.weight, tracker.mixer.linear.bias." in result.err
            )
        else:
            subprocess.run(line, shell=True, check=True)
    contrast, good = (read_lines(Path(f"models/{tag}/metrics.jsonl")) for tag in ("contrast", "good"))
    assert contrast[0]["contrast"] > 0 and "val/contrast" in contrast[-1]
    assert [record["best_so_far"] for record in good] == [good[0]["val/gen_loss"]]  # it stopped after one step
    hop, mean = (read_lines(Path(f"models/{tag}/metrics.jsonl"))[0] for tag in ("hop", "mean"))
    elbos = 100 * (hop["elbo_local"] + hop["elbo_global"])
    assert (
        math.isclose(hop["loss"], hop["gen_loss"] + elbos + 0.5 * hop["density"], rel_tol=1e-5) and hop["density"] > 0
    )
    assert math.isclose(mean["loss"], mean["gen_loss"] + mean["shift"], rel_tol=1e-5) and mean["shift"] > 0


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


def test_the_new_family_in_the_docs_gives_the_librarys_logits(workspace, monkeypatch):
    header = "from avdialog.models.backbones.causal import CausalModel\n"
    Path("granite_family.py").write_text(header + blocks("docs/extending.md", "py")[0])
    monkeypatch.setattr(backbones, "__path__", [*backbones.__path__, str(workspace)])
    monkeypatch.setattr(build, "families", build.families.__wrapped__)  # without its cache
    overrides = chat_backbone("granite", embedding_multiplier=3.0, logits_scaling=2.0)
    spec = spec_of(*overrides, "mixer.kind=none", "streams=null")
    model, batch = spec.build(), spec.layout.collate([split_of(spec).example(0)])
    assert_close(model(batch).logits, model.backbone(batch.ids).logits[batch.labels >= 0])
