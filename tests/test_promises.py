"""What earlier releases stored still opens."""

import html
import json
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from safetensors import safe_open
from torch.testing import assert_close

import avdialog
from avdialog import Run, UserError
from avdialog.cli import main
from avdialog.data.dataset import DialogDataset
from avdialog.data.extracted import read_record
from avdialog.data.store import Store, check_store
from avdialog.files.formats import VERSIONS
from avdialog.inference.generator import Generator
from avdialog.inference.stream_loader import questions_of
from avdialog.ratings import read_sheets
from avdialog.runs.evaluations import Evaluation
from avdialog.runs.run_records import weights_fingerprint
from avdialog.tasks import get_task
from tests.helpers import ROOT, logged, read, write


def stored_with(name):
    """The folders that hold such a file, of all releases."""
    return sorted(path.parent for path in ROOT.glob(f"tests/stored/*/{name}"))


STORED = stored_with("settings.json")


@pytest.fixture(params=STORED, ids=lambda folder: folder.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    monkeypatch.syspath_prepend(tmp_path / "stored")  # for its plugins
    yield
    sys.modules.pop("kept_ideas", None)  # each release has its own


def test_a_stored_run_answers_a_stored_store_as_it_did(stored):
    run = Run("models/finished")
    (folder,) = [p.parent for p in Path("processed").rglob("manifest.json") if read(p)["shaped_by"]["split"] == "val"]
    check_store(folder)
    store, spec = Store(folder), run.model_spec()
    dataset = DialogDataset(store, spec.layout, get_task(run.settings.dataset, "val"))
    questions, dialogs, *_ = questions_of(dataset, run.settings)
    answers = Generator(run.load(), run.settings).answer(questions)
    assert dataset.task.format_answers(dialogs, answers) == read("models/finished/val/answers.json")
    assert len(set(answers)) > 2
    assert store.origins == run.origins and run.origins["vggish"].model == "made-up"
    assert store.timelines["VA0000"] == (4, [None, [0.5, 2.5, 3.5]])


def test_stored_features_give_the_stored_scores(stored):
    before = read("models/finished/val/scores.json")
    _, now = avdialog.evaluate(Run("models/finished"), split="val", out=Path("out"), meteor=False)
    assert {name: now["scores"][name] for name in before["scores"]} == pytest.approx(before["scores"])
    assert now["gen_loss"] == pytest.approx(before["gen_loss"])


def test_a_stored_evaluation_enters_a_table_as_it_is(stored):
    scores = read("models/finished/val/scores.json")["scores"]
    (column,) = avdialog.table(["models/finished"]).results.values()
    assert {name: column["systems"]["finished"]["scores"][name] for name in scores} == pytest.approx(scores)


def test_a_stored_evaluation_has_a_report_and_keeps_its_signature(stored, cli):
    before = read("models/finished/val/scores.json")
    page = Path(cli("report", "models/finished/val").out.strip()).read_text()
    answers = [dialog["dialog"][-1]["answer"] for dialog in read("models/finished/val/answers.json")["dialogs"]]
    assert before["signature"] in page and all(html.escape(answer) in page for answer in answers)
    assert before["signature"] in cli("table", "models/finished").out


@pytest.mark.parametrize("stored", STORED[:3], indirect=True)
def test_an_earlier_releases_evaluation_is_kept_when_its_run_is_evaluated_again(stored):
    before = {path.name: path.read_bytes() for path in Path("models/finished/val").iterdir()}
    avdialog.evaluate("models/finished", split="val", meteor=False, report=False)
    kept = Path("models/finished/val/earlier/1")
    assert all((kept / name).read_bytes() == content for name, content in before.items() if name != "details.json")
    recorded, scores = read(kept / "scores.json")["scores"], Evaluation(kept).scored().scores
    assert {name: scores[name] for name in recorded} == pytest.approx(recorded)


def test_a_test_evaluation_that_names_no_references_finds_its_runs(trained):
    folder, summary = avdialog.evaluate(trained, meteor=False, report=False)
    (folder / "details.json").unlink()
    keys_of_first_release = "format", "scores", "intervals", "bootstrap", "signature", "checkpoint"
    write(folder / "scores.json", {key: summary[key] for key in keys_of_first_release} | {"version": 1})
    assert avdialog.table().results["dstc7"]["systems"]["small"]["scores"] == summary["scores"]
    shutil.copytree(folder, "as it was")
    avdialog.evaluate(trained, meteor=False, report=False)
    assert Evaluation(folder / "earlier/1").scored().scores == summary["scores"]
    shutil.rmtree(folder)
    shutil.move("as it was", folder)

    references = Path("data/raw/test_set4DSTC7-AVSD_multiref.json")
    references.write_text(references.read_text().replace("red", "crimson"))
    with pytest.raises(UserError, match="records no references"):
        avdialog.table()


@pytest.mark.parametrize("stored", [ROOT / "tests/stored/0.2.0"], indirect=True)
def test_an_evaluation_by_a_task_of_ones_own_from_the_second_release_needs_no_code(stored):
    folder = Path("models/finished/val")
    references = {"file": "quiz.txt", "own_task": True}  # as 0.2.0 recorded them, with no reader
    write(folder / "scores.json", read(folder / "scores.json") | {"references": references})
    kept = read(folder / "own_scores.json") | {"main_metric": "brevity", "floor": [0] * 8, "floor_from": "references"}
    write(folder / "own_scores.json", kept)
    (column,) = avdialog.table(["models/finished"]).results.values()
    assert column["systems"]["finished"]["scores"]["brevity"] == read(folder / "scores.json")["scores"]["brevity"]


@pytest.mark.parametrize("stored", STORED[:2], indirect=True)
def test_an_evaluation_with_no_details_keeps_its_report_and_its_references(stored, cli):
    folder = Path("models/finished/val")
    (folder / "report.html").write_text("with its traces")
    assert "report-redrawn.html" in cli("report", folder).out
    assert (folder / "report.html").read_text() == "with its traces"
    references = folder / "own_references.json"
    references.write_text(references.read_text().replace('"answer": "', '"answer": "not '))
    assert "own_references.json has changed since" in cli.refuses("table", "models/finished")


def test_stored_weights_keep_their_ids():
    checkpoints = sorted(ROOT.glob("tests/stored/0.[123].0/models/finished/last.safetensors"))
    assert list(map(weights_fingerprint, checkpoints)) == ["cc8e1abdc0c3897c", "bd5ad930d0605b3a", "60680effa4eaa666"]


def assert_resumes(cli, stopped_tag, finished_tag, overrides):
    assert "after step 2" in cli("train", "--tag", stopped_tag, *overrides).err
    assert Run(f"models/{stopped_tag}").record.experiment == Run(f"models/{finished_tag}").record.experiment
    resumed, finished = (Run(f"models/{tag}").load("last").state_dict() for tag in (stopped_tag, finished_tag))
    moved = [name for name in finished if "k_proj.bias" not in name]  # whose gradient is rounding noise alone
    assert_close({name: resumed[name] for name in moved}, {name: finished[name] for name in moved}, atol=2e-4, rtol=0)


def test_a_stopped_run_resumes_to_the_finished_ones_weights(stored, cli):
    assert_resumes(cli, "stopped", "finished", read("settings.json"))


@pytest.mark.parametrize("stored", stored_with("preferences.json"), indirect=True)
def test_a_stopped_run_on_preferences_and_spans_resumes_with_its_reference(stored, cli):
    assert_resumes(cli, "preferred-stopped", "preferred", read("preferences.json"))
    for name in ("dpo/margin", "span_loss"):
        assert logged("preferred-stopped")[-1][name] == pytest.approx(logged("preferred")[-1][name], rel=1e-3)


@pytest.mark.parametrize("stored", stored_with("video/judging.json"), indirect=True)
def test_a_stored_baseline_enters_a_table_and_its_verdicts_need_no_server(stored, cli):
    (column,) = avdialog.table(["models/pretrained-made-up-served"]).results.values()
    assert column["systems"]["made-up (served)"]["scores"]["Judge_score"] == 4
    for named in (["finished", "pretrained-made-up-served"], ["pretrained-made-up-served", "finished"]):
        rows = avdialog.table([f"models/{name}" for name in named]).rows
        assert list(rows).index("finished") == named.index("finished")
    (folder,) = Path("models/pretrained-made-up-served").glob("val*")
    files = folder / "answers.json", "--references", folder / "own_references.json"
    printed = cli("score", *files, *read("judging.json"), "--judge-setting", "retries=0", "--no-meteor", "--json").out
    assert json.loads(printed)["scores"]["Judge_score"] == 4


@pytest.mark.parametrize("stored", stored_with("kept_ideas.py"), indirect=True)
def test_stored_plugins_go_on_with_their_state_and_their_scores_need_no_code(stored, cli):
    cli("train", "--tag", "stopped", *read("settings.json"))
    assert logged("stopped")[-1]["mean_loss"] == pytest.approx(logged("finished")[-1]["mean_loss"], rel=1e-3)
    table = json.loads(cli("compare", "models/finished", "--no-meteor", "--json").out)
    assert table["systems"]["finished"]["scores"] == pytest.approx(read("models/finished/val/scores.json")["scores"])


@pytest.mark.parametrize("stored", [ROOT / "tests/stored/0.3.0"], indirect=True)
def test_a_stored_run_refuses_to_resume_with_changed_code(stored, cli):
    plugins = Path("kept_ideas.py")
    plugins.write_text(plugins.read_text().replace("self.count + 1", "self.count + 20"))
    assert "The code of callbacks.mean has changed" in cli.refuses("train", "--tag", "stopped", *read("settings.json"))


@pytest.mark.parametrize("stored", sorted(ROOT.glob("tests/stored/*/video")), indirect=True)
@pytest.mark.parametrize("folder", ["models/finished", "exported"])
def test_a_stored_video_model_and_its_export_answer_as_they_did(stored, folder):
    _, now = avdialog.evaluate(folder, split="val", out="out", meteor=False)
    assert read("out/answers.json") == read("models/finished/val/answers.json")
    assert now["gen_loss"] == pytest.approx(read("models/finished/val/scores.json")["gen_loss"], rel=1e-5)


@pytest.mark.parametrize("stored", stored_with("with-code"), indirect=True)
def test_a_stored_export_answers_with_its_code_and_a_stored_run_gives_its_copy(stored):
    with pytest.raises(UserError, match="trust"):
        avdialog.evaluate("with-code", split="val", out="out", meteor=False)
    avdialog.export("models/module", "again", trust_code=True)
    for folder in ("with-code", "again"):
        out, _ = avdialog.evaluate(folder, split="val", meteor=False, trust_code=True)
        assert read(out / "answers.json") == read("models/module/val/answers.json")


def header_of(checkpoint):
    with safe_open(checkpoint, "numpy") as file:
        return json.loads(file.metadata()["record"])


def test_each_of_todays_formats_is_stored():
    stamps = [
        read(path)
        for folder in STORED
        for name in ("manifest", "run", "scores", "details", "key")
        for path in folder.rglob(f"{name}.json")
    ]
    stamps += [header_of(path) for folder in STORED for path in folder.glob("models/*/*.safetensors")]
    stamps += [
        json.loads(zipfile.Path(path, "record.json").read_text()) for folder in STORED for path in folder.rglob("*.npz")
    ]
    found = {(stamp["format"], stamp["version"]) for stamp in stamps}
    assert set(VERSIONS.items()) <= found, "run: python -m tests.stored.write NAME"


@pytest.mark.parametrize("kind", VERSIONS)
def test_a_newer_format_is_refused_by_name(stored, kind, monkeypatch):
    openers = {
        "store": lambda: Store(next(Path("processed").rglob("store-*"))),
        "run": lambda: Run("models/finished"),
        "checkpoint": lambda: Run("models/finished").load(),
        "scores": lambda: Evaluation(Path("models/finished/val")),
        "details": lambda: Evaluation(Path("models/finished/val")).details(),
        "sheets": lambda: read_sheets(Path("to-rate")),
        "features": lambda: read_record(Path("data/features/vggish/VA0000.npz")),
    }
    if kind == "details" and not Path("models/finished/val/details.json").exists():
        avdialog.evaluate("models/finished", split="val", meteor=False, report=False)
    if kind == "sheets" and not Path("to-rate").exists():
        assert main.run(["sheets", "models/finished", "--out", "to-rate"]) == 0
    monkeypatch.setitem(VERSIONS, kind, 0)
    with pytest.raises(UserError, match=rf"is in {kind} format \d+, from a newer avdialog"):
        openers[kind]()
