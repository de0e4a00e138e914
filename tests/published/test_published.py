"""The published program's values, checkpoints, pickles and dataset class."""

import io
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pyhocon import ConfigFactory
from safetensors.torch import load_file
from torch.testing import assert_close

from avdialog import Run, UserError, change_settings
from avdialog.published.checkpoint import import_checkpoint
from avdialog.published.turn_pickles import read_turn
from data import dataset as their_names
from tests.helpers import RunsCode, logged, read, split_of, write


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def checks(testdata):
    return testdata / "checks/mixer"


@pytest.fixture(scope="module")
def imported(checks, tmp_path_factory):
    return import_checkpoint(checks / "epoch_best.ckpt", checks / "model_config.json", tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def files(checks):
    return [
        f"avsd_val={checks}/val.json",
        f"avsd_test_dstc7={checks}/test.json",
        f"avsd_feature_path={checks}/features",
    ]


@torch.no_grad()
def test_layout_losses_and_trace_equal_the_authors(checks, imported, files):
    model, expected = imported.load(), read(checks / "expected.json")["val"]
    dataset = split_of(imported.model_spec(change_settings(imported.settings, files)))
    examples = [dataset.example(index) for index in range(len(dataset))]
    for example, turn in zip(examples, expected, strict=True):
        assert (example.ids, example.labels) == (turn["layout_ids"], turn["labels"])
        assert [state for state, _, _ in example.modalities] == turn["state_positions"]
    for size in (1, 4, 16):
        for start in range(0, 30, size):
            batch = model.layout.collate(examples[start : start + size])
            for name, losses in model(batch).losses.items():
                divisor = (batch.labels >= 0).sum(1) if name == "gen_loss" else 1
                theirs = [turn[name] for turn in expected[start : start + size]]
                assert (losses / divisor).tolist() == pytest.approx(theirs, abs=1e-4 if name == "gen_loss" else 1e-6)

    theirs, ours = load_file(checks / "trace.safetensors"), {}
    for index, layer in enumerate(model.layers):
        layer.register_forward_hook(
            lambda _, args, out, n=index: ours.update({f"layer{n}.input": args[0][0], f"layer{n}.output": out[0]})
        )
    graphs = model(model.layout.collate([examples[3]]), trace=True).encoded.calls[0][1].graphs
    for role, letter in (("posterior", "q"), ("prior", "p")):
        ours[f"mixer0.{letter}net_global.graph"] = graphs[f"global_{role}"][0, 0]
        ours |= {f"mixer0.{letter}net_local.graph{m}": graph for m, graph in enumerate(graphs[f"local_{role}"][0])}
    assert_close(ours, {name: theirs[name] for name in ours}, atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [1, 4, 16])
def test_evaluate_gives_the_authors_answers(checks, imported, files, cli, size):
    cli("evaluate", "--run", imported.folder, "--dstc", 7, "--out", "out", *files, f"gen_batch_size={size}")
    answers = [(dialog["image_id"], dialog["dialog"][-1]["answer"]) for dialog in read("out/answers.json")["dialogs"]]
    assert answers == [(entry["video"], entry["answer"]) for entry in read(checks / "expected.json")["test"]]


def test_turn_pickles_evaluate_to_the_authors_losses(testdata, checks, imported, cli):
    shutil.copytree(testdata / "checks/published/processed", "theirs", copy_function=shutil.copyfile)
    Path("theirs").chmod(0o755)
    cli("evaluate", "--run", imported.folder, "--split", "val", "--out", "out", "--no-meteor", "avsd_processed=theirs")
    scores, turns = read("out/scores.json"), read(checks / "expected.json")["val"]
    per_token = np.average([turn["gen_loss"] for turn in turns], weights=[len(turn["labels"]) for turn in turns])
    assert scores["gen_loss"] == pytest.approx(per_token, abs=1e-4)
    for name in ("elbo_local", "elbo_global"):
        mean = np.mean([turn[name] for turn in turns])
        assert scores["auxiliary_losses"][name] == pytest.approx(mean, abs=1e-6)


@pytest.mark.slow
def test_turn_pickles_train_like_the_dialogs_they_came_from(testdata, checks, imported, files, cli):
    widths = [f"streams.{name}.width={stream.width}" for name, stream in imported.settings.streams.items()]
    common = [
        f"backbone.name={imported.folder}/backbone",
        "backbone.pretrained=false",
        f"train.init_from={imported.folder}",
    ]
    common += [*widths, *files, "avsd_val=null", "effective_batch=4", "train.max_steps=2", "wandb.mode=disabled"]
    cli("train", "--tag", "a", *common, f"avsd_train={checks}/val.json")
    cli(
        "train",
        "--tag",
        "b",
        *common,
        f"avsd_train={testdata}/checks/published/processed/hist_with_3_rounds/val",
        "avsd_feature_path=none",
    )
    assert logged("a") == logged("b")


def test_two_layer_mlps_with_batch_norm_and_a_module_prefix_are_imported(checks):
    weights = torch.load(checks / "epoch_best.ckpt", weights_only=True)["model_state_dict"]
    norm, second = torch.nn.BatchNorm1d(16).eval(), torch.nn.Linear(16, 16)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.001, 2)
    for mlp in ["pnet_global.mlp", *(f"pnet_local.mm_mlp_modules.{n}" for n in range(6))]:
        weights |= norm.state_dict(prefix=f"{mlp}.batch_norms.0.") | second.state_dict(prefix=f"{mlp}.fcs.1.")
    torch.save({"model_state_dict": {f"module.{k}": v for k, v in weights.items()}, "loss": np.float64(1)}, "two.ckpt")
    config = write(
        "two.json", read(checks / "model_config.json") | {"num_local_fc_layers": 2, "num_global_fc_layers": 2}
    )
    mixer = import_checkpoint(Path("two.ckpt"), config, Path("run")).load().tracker.mixer
    x = torch.randn(1, 6, 5, 16)
    for ours, name in [
        (mixer.local_prior.mlp(x)[0, 4], "pnet_local.mm_mlp_modules.4"),
        (mixer.global_prior.mlp(x[:, 4:5])[0, 0], "pnet_global.mlp"),
    ]:
        theirs = second(norm(F.gelu(F.linear(x[0, 4], weights[f"{name}.fcs.0.weight"], weights[f"{name}.fcs.0.bias"]))))
        assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"d_sam": 13}, "other shapes"),
        ({"encoder_layers": 5}, "no place for"),
        ({"encoder_layers": 7}, "lacks the weight"),
    ],
)
def test_a_checkpoint_with_the_wrong_configuration_is_refused(checks, cli, change, message):
    write("config.json", read(checks / "model_config.json") | change)
    assert message in cli.refuses(
        "import-checkpoint", checks / "epoch_best.ckpt", "--model-config", "config.json", "--out", "run"
    )
    assert not Path("run").exists()


def test_a_checkpoint_cannot_run_code(cli):
    torch.save({"model_state_dict": RunsCode()}, "bad.ckpt")
    write("config.json", {"d_model": 16, "top_k": 10, "gnns_every": 4})
    assert "Cannot read the checkpoint" in cli.refuses(
        "import-checkpoint", "bad.ckpt", "--model-config", "config.json", "--out", "run"
    )
    assert not Path("ran").exists()


class NestedLoad:
    def __reduce__(self):
        inner = io.BytesIO()
        torch.save(RunsCode(), inner, _use_new_zipfile_serialization=False)
        return torch.storage._load_from_bytes, (inner.getvalue(),)


@pytest.mark.parametrize("payload", [RunsCode(), NestedLoad(), np.array([None])])
def test_a_turn_pickle_cannot_run_code(payload):
    Path("1.pkl").write_bytes(pickle.dumps({"input_ids": payload}))
    with pytest.raises(UserError, match="Cannot read the pickle"):
        read_turn(Path("1.pkl"))
    assert not Path("ran").exists()


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_turn_pickles_of_any_protocol(protocol):
    turn = {"input_ids": torch.arange(3), "lm_labels": torch.arange(2), "sam": np.eye(2), "vid": "v"}
    Path("1.pkl").write_bytes(pickle.dumps(turn, protocol))
    assert read_turn(Path("1.pkl"))["sam"].tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("source", ["pickles", "dialogs"])
def test_their_dataset_class_gives_their_batch_exactly(testdata, checks, source):
    config = ConfigFactory.parse_file(str(testdata / "checks/published/mst_mixer.conf"))["mixer"]
    if source == "pickles":
        config["avsd_processed"] = str(testdata / "checks/published/processed")
    else:
        config["avsd_val"], config["avsd_feature_path"] = str(checks / "val.json"), str(checks / "features")
    dataset, expected = their_names.AVSDDataset(config, "val"), read(testdata / "checks/published/batch.json")
    batch = dataset.collate_fn([dataset[turn] for turn in expected["turns"]])
    assert {key: value.tolist() if torch.is_tensor(value) else value for key, value in batch.items()} == expected[
        "batch"
    ]
    assert (len(dataset), dataset.vocab_size, dataset[3][-1]) == (30, 50272, "3MSZA")

    turns, paths = their_names.get_dataset(config, "val", dataset.tokenizer)
    text = their_names.build_input_from_segments(
        turns[14]["caption"], turns[14]["history"], turns[14]["answer"], dataset.tokenizer
    )
    assert text == {"input_ids": dataset[14][0].tolist(), "lm_labels": dataset[14][1].tolist()}
    assert turns[0]["history"] == [their_names.tokenize("is the person a man ?", dataset.tokenizer)]
    assert source == "pickles" or paths["sam"]["3MSZA"].endswith("sam/3MSZA.npy")


def test_an_imported_run_cannot_be_overwritten(checks, imported, cli):
    arguments = checks / "epoch_best.ckpt", "--model-config", checks / "model_config.json", "--out", imported.folder
    assert "already exists" in cli.refuses("import-checkpoint", *arguments)
    assert Run(imported.folder).checkpoints == ["best"]
