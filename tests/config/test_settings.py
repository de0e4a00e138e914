import gzip
import re
from pathlib import Path

import pytest

from avdialog import UserError, change_settings, load_settings
from avdialog.config.aliases import ALIASES
from avdialog.config.hocon import parse_override, read_hocon
from avdialog.config.load import refuse_stored_only, setting_names, with_benchmark
from tests.helpers import ROOT

PRESETS = [name for path in sorted((ROOT / "config").glob("*.conf")) for name in read_hocon(path)]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def own(text, *overrides, encoding="utf-8"):
    Path("own.conf").write_bytes(text.encode(encoding))
    return load_settings("mine", overrides, "own.conf")


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_loads_and_differs_from_mixer(name):
    assert (load_settings(name) == load_settings("mixer")) == (name == "mixer")


def test_the_presets_are_what_they_say():
    mixer, base, official = map(load_settings, ["mixer", "mixer_base", "mixer_official"])
    assert (mixer.backbone.name, mixer.input.alignment, mixer.mixer.every) == ("facebook/bart-large", "shortest", 4)
    assert mixer.state_tokens == ["<s1>", "<s0>", "<s2>", "<s3>", "<s4>", "<s5>"]
    assert (base.backbone.name, base.mixer.every, base.mixer.mlp_layers) == ("facebook/bart-base", 2, 2)
    assert list(official.streams) == ["i3d_rgb", "i3d_flow", "vggish"] and official.streams["vggish"].optional
    assert load_settings("mixer_dstc10").input.caption == "none"
    assert load_settings("bart_text").streams == {} and load_settings("bart_text").mixer.kind == "none"


def test_the_published_file_loads_as_it_is(testdata, caplog):
    with caplog.at_level("INFO", "avdialog"):
        theirs = load_settings("mixer", [], testdata / "checks/published/mst_mixer.conf")
    ours = load_settings("mixer")
    for block in ("input", "mixer", "optim", "backbone", "loss_weights", "seed"):
        assert getattr(theirs, block) == getattr(ours, block)
    assert theirs.streams["vggish"].path == "features/vggish_all"
    assert caplog.text.count("master_port") == 1


def test_every_alias_names_a_setting():
    names = {*setting_names(), *(f"loss_weights.{loss}" for loss in load_settings("mixer").loss_weights)}
    for target in ALIASES.values():
        assert re.sub(r"^streams\.\w+", "streams.NAME", target) in names


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("a=1e-5", 1e-5),
        ("a = 3", 3),
        ("a=null", None),
        ("a=my data/x+y#1,z.json", "my data/x+y#1,z.json"),
        ("a=00607", "00607"),
        ('a="3"', "3"),
        ("a=[x, 2]", ["x", 2]),
        ("a={b: null, c.d=1}", {"b": None, "c": {"d": 1}}),
        ("a={video}_rgb.npy", "{video}_rgb.npy"),
    ],
)
def test_overrides(override, value):
    assert parse_override(override) == {"a": value}


def test_streams_are_removed_one_by_one_or_all_at_once():
    assert list(own("mine { bart_size = base, streams.sam = null }").streams) == ["i3d_rgb", "i3d_flow", "vggish"]
    assert list(load_settings("mixer", ["streams=null", "streams.clip.width=4"]).streams) == ["clip"]
    assert change_settings(load_settings("mixer_no_sam"), []) == load_settings("mixer_no_sam")


def test_paths_may_start_with_a_tilde():
    assert load_settings("mixer", ["avsd_feature_path=~/my features"]).dataset.features == Path.home() / "my features"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("n_histroy=2", "unknown setting n_histroy. Did you mean n_history"),
        ("mixer.topk=2", "Did you mean mixer.top_k"),
        ("beams=2", "Did you mean decode.beams"),
        ("optim.rate=0.5", "unknown setting optim.rate. Did you mean optim.lr"),
        ("optim.backbone_rate=0.5", "Did you mean optim.backbone_lr"),
        ("optim.min_rate=0.5", "Did you mean optim.min_lr"),
        ("optim.learning_rate=0.5", "Did you mean optim.lr"),
        ("train.epochs=0", "train.epochs = 0"),
        ("optim.lr=nan", "finite"),
        ("bart_size=huge", "base or large"),
        ("add_state_tokens=false", "the mixer needs"),
        ("streams.sam.token=<s3>", "share a state token"),
        ("streams.depth.token=<s6>", "streams.depth.width"),
        ("streams.vgish=null", "no stream vgish to remove. Did you mean vggish"),
        ("mixture.other.reader=table", "needs a `train`"),
        ("nonsense", "key=value"),
    ],
)
def test_bad_overrides_are_explained(override, message):
    with pytest.raises(UserError, match=message):
        load_settings("mixer", [override])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_hocon_however_it_was_saved(encoding):
    settings = own(
        "# it’s mine\r\nmine {\r\n  avsd_train = “café/a b.json”\r\n  min_lr = 1e-7\r\n}\r\n", encoding=encoding
    )
    assert (settings.dataset.train, settings.optim.min_lr) == (Path("café/a b.json"), 1e-7)


def test_includes_and_substitutions(monkeypatch):
    monkeypatch.setenv("MY_SCRATCH", "/scratch")
    Path("sub").mkdir()
    Path("sub/base.conf").write_bytes(gzip.compress("{ base { n_history = 1, seed = 5 } }".encode("utf-16")))
    settings = own('include required(file("sub/base.conf"))\nmine = ${base} { seed = 6, runs = ${MY_SCRATCH}"/runs" }')
    assert (settings.input.history, settings.seed, settings.runs) == (1, 6, Path("/scratch/runs"))


def test_an_included_file_is_read_like_any_and_anew_each_time():
    Path("sub").mkdir()
    Path("sub/outer.conf").write_text('streams = null\ninclude "inner.conf"')
    for folder in ("a b", "3d"):
        Path("sub/inner.conf").write_text(f"runs = “{folder}” // mine\nseed = ${{seed}}", "utf-8-sig")
        settings = own('seed = 3\nmine {\n include "sub/outer.conf"\n}')
        assert (settings.streams, settings.runs, settings.seed) == ({}, Path(folder), 3)
    Path("sub/inner.conf").write_text('include "http://127.0.0.1:9/a.conf"')
    with pytest.raises(UserError, match="only local files"):
        own('mine { include "sub/outer.conf" }')
    Path("sub/inner.conf").write_text("seed = 1\nruns = [a")
    with pytest.raises(UserError, match=r"inner\.conf, line 2: not valid HOCON"):
        own('mine { include "sub/outer.conf" }')


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('include url("http://127.0.0.1:9/a.conf")', "only local files"),
        ('include "http://127.0.0.1:9/a.conf"', "only local files"),
        ('INCLUDE required(url("http://127.0.0.1:9/a.conf"))', "only local files"),
        ('include "absent.conf"', "absent.conf"),
        ('include "own.conf"', "include itself"),
        ("mine {" + "a {" * 5000, "nested"),
        ("mine { seed = ${nowhere} }", "nowhere"),
        ("mine {\n seed = [1 \n", "not valid HOCON"),
        ("mine { extends = mine }", "extends itself"),
        ("mine { extends = mixr }", "Did you mean mixer"),
        ("other {}", "no block named mine"),
        ("mine { n_history = 1, input.history = 2 }", "two different values"),
    ],
)
def test_bad_hocon_is_refused_without_fetching(text, message, monkeypatch):
    monkeypatch.setattr("pyhocon.config_parser.urlopen", lambda *_, **__: pytest.fail("a URL was fetched"))
    with pytest.raises(UserError, match=message):
        own(text)


def test_the_current_folders_presets_come_first():
    Path("config").mkdir()
    Path("config/a.conf").write_text("mixer { extends = mixer, seed = 1 }")
    assert load_settings("mixer_knn").seed == 1


def test_the_preset_that_a_stored_run_began_with_still_loads(caplog):
    optim = load_settings("mixer", config=ROOT / "tests/stored/0.1.0/config/demo.conf").optim
    assert (optim.lr, optim.backbone_lr) == (3e-3, 3e-3)
    assert "rename optim.backbone_rate to optim.backbone_lr" in caplog.text
    with pytest.raises(UserError, match=r"unknown setting optim\.rate"):
        own("mine { optim { rate = 1, lr = 2 } }")


@pytest.mark.parametrize("override", ["input.exact_template=false", "input.one_pass=loose", "dataset.guess=true"])
def test_what_only_stored_runs_have_is_kept_and_cannot_be_chosen(override):
    message = f"{override.replace('=', ' = ')} cannot be chosen"
    stored = load_settings("mixer", [override])  # as the command that began such a run does
    assert change_settings(stored, ["seed=1"]) == stored.model_copy(update={"seed": 1})
    with pytest.raises(UserError, match=message):
        change_settings(load_settings("mixer"), [override])
    with pytest.raises(UserError, match=message):
        refuse_stored_only(stored)


@pytest.mark.parametrize(
    ("dataset", "train", "val"),
    [
        ("test = t.csv", None, None),
        ("train = a.csv", "a.csv", None),
        ("train = a.csv, val = b.csv", "a.csv", "b.csv"),
        ("dstc = 10", "train_set4DSTC7-AVSD.json", "valid_set4DSTC7-AVSD.json"),
    ],
)
def test_a_benchmark_with_files_of_its_own_gets_none_of_avsds(dataset, train, val):
    settings = own(f"mine {{ extends = mixer, dataset {{ {dataset} }} }}")
    dataset = with_benchmark(settings, "mine", config=Path("own.conf")).dataset
    assert [path and path.name for path in (dataset.train, dataset.val)] == [train, val]


@pytest.mark.parametrize(
    "outside", ["seed = 7", "train.epochs = 1", "n_history = 1", "mixer.gnn = gat", "streams.sam = null"]
)
def test_a_setting_outside_the_braces_is_refused(outside):
    with pytest.raises(UserError, match=f"the setting {outside.split()[0]} is outside every preset"):
        own(f"mine {{ extends = mixer }}\n{outside}")


def test_what_only_looks_like_hocons_syntax():
    settings = own(
        """seed = 7
        mine {
          seed = ${seed}
          pretrained.instruction = "Answers include 'yes'."
          streams { vggish.row_seconds = 2 minutes, sam.row_seconds = 500ms }
          wandb.project = 3 d  // no period of time
          dataset.features = 3d_features/1h
        }"""
    )
    assert (settings.seed, settings.pretrained.instruction, settings.wandb.project) == (
        7,
        "Answers include 'yes'.",
        "3 d",
    )
    assert [settings.streams[name].row_seconds for name in ("vggish", "sam")] == [120, 0.5]
    assert settings.dataset.features == Path("3d_features/1h")
