"""Whatever shaped a run is saved, or is checked when the run is opened, resumed, continued or exported."""

import importlib
import random
import shutil
from pathlib import Path

import pytest

from avdialog import Run
from avdialog.cli.main import run
from tests.helpers import DROPOUT, QUICK, chat_backbone, last, logged, pretrained_bart, read, same_weights
from tests.training import stateful

pytestmark = pytest.mark.usefixtures("workspace")

PLUGINS = stateful.__name__
SHORT = [*QUICK, "train.max_steps=4", "train.samples=0", "dataset.max_val_examples=4", f"callbacks.stop={PLUGINS}.Stop"]
VAL = ["--split", "val", "--no-meteor", "--no-report"]


def stop_at(step, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(stateful.STOP, "at", step)
        assert run(["train", *arguments]) == 143


def backbone(kind):
    if kind == "bart":
        return []
    if kind == "llama":
        return chat_backbone("llama")
    if kind == "random lora":
        return ["backbone.lora.rank=2"]
    return [*pretrained_bart(), "backbone.lora.rank=2"]


def draw_settings(seed):
    """One choice for each option of the loop."""
    rng = random.Random(seed)
    options = [
        [[], DROPOUT[:1], ["input.stream_drop_rate=0.3", "input.caption_drop_rate=0.5"]],
        [[], ["train.batch_size=3"], ["train.batch_size=auto"]],
        [[], ["train.precision=bfloat16"], ["train.precision=float16"], ["train.precision=float64"]],
        [[], ["train.checkpoint_activations=true"], ["train.deterministic=true"]],
        [[], ["train.label_smoothing=0.1"], ["loss_weights.elbo_local=1"]],
        [[], ["optim.schedule=cosine", "optim.min_lr=1e-4"], ["optim.warmup=0.5"]],
        [[], ["optim.clip_norm=0.5"], ["optim.clip_value=0"]],
        [
            [],
            ["optim.optimizer=torch.optim.SGD", "optim.optimizer.momentum=0.9"],
            ["optim.optimizer=torch.optim.NAdam"],
        ],
        [[], ["train.freeze=[projections]"], ["train.freeze=[tracker]", "train.freeze_steps=2"]],
        [[], ["train.validate_every=1", "train.patience=9"], ["train.validate_every=2", "train.select_by=CIDEr"]],
        [[], ["train.save_every=1", "train.log_every=3"], ["train.keep_epochs=1", "train.samples=1"]],
        [[], ["dataset.holdout=2"], ["mixture.more.train=data/raw/train_set4DSTC7-AVSD.json"]],
        [[], ["decode.method=consensus", "decode.samples=3"], ["decode.method=choose"]],
        [[], [f"losses.teacher={PLUGINS}.Teacher"], ["mixer.gnn=gat"]],
        [[f"callbacks.own={PLUGINS}.{name}"] for name in ("FreezeLater", "UnfreezeLater", "Prune", "Keeper")],
    ]
    kind = ["lora", "bart", "random lora", "llama"][seed % 4]
    drawn = [override for choices in options for override in rng.choice(choices)]
    return [*SHORT, *backbone(kind), *drawn], rng.randint(1, 3)


def assert_continues_and_exports_exactly(cli):
    """Of the finished run `whole`."""
    still = "optim.lr=0", "optim.backbone_lr=0", "train.max_steps=1", "callbacks.own=null"
    cli("train", "--tag", "continued", "--continue-from", "models/whole", *still)
    assert logged("continued")[-1]["val/gen_loss"] == logged("whole")[-1]["val/gen_loss"]

    cli("export", "--run", "models/whole", "--out", "exported")
    cli("evaluate", "--run", "models/whole", *VAL, "--out", "own")
    cli("evaluate", "--run", "exported", *VAL, "--out", "theirs")
    assert read("theirs/answers.json") == read("own/answers.json")
    assert read("theirs/scores.json")["gen_loss"] == read("own/scores.json")["gen_loss"]


@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 28))])
def test_any_run_resumes_continues_and_exports_exactly(cli, seed):
    settings, step = draw_settings(seed)
    cli("train", "--tag", "whole", *settings)
    stop_at(step, "--tag", "resumed", *settings)
    cli("train", "--tag", "resumed", *settings)
    assert same_weights(last("resumed"), last("whole"))
    assert logged("resumed") == logged("whole")

    assert_continues_and_exports_exactly(cli)


@pytest.mark.parametrize(
    "plugin", ["callbacks.own=%s.Prune", "callbacks.own=%s.UnfreezeLater", "mixer.gnn=%s.UnseededGnn"]
)
def test_a_lora_run_opens_with_the_weights_that_it_validated(cli, plugin):
    cli("train", "--tag", "a", *SHORT, *backbone("lora"), plugin % PLUGINS)
    cli("evaluate", *VAL, "--checkpoint", "last", "--out", "out")
    assert read("out/scores.json")["gen_loss"] == pytest.approx(logged("a")[-1]["val/gen_loss"], rel=1e-6)
    saved_base = {name.split(".")[4] for name in last("a") if "encoder.layers" in name and "lora_" not in name}
    assert saved_base == (set() if "gnn" in plugin else {"0"})


def test_a_callbacks_state_comes_back_as_it_was(cli):
    settings = [*SHORT, f"callbacks.own={PLUGINS}.Keeper", f"callbacks.dice={PLUGINS}.Dice"]
    cli("train", "--tag", "whole", *settings)
    stop_at(2, "--tag", "resumed", *settings)
    cli("train", "--tag", "resumed", *settings)
    kept = logged("resumed")[-1]["kept"]
    assert logged("resumed") == logged("whole")
    assert len({record["drawn"] for record in logged("resumed")}) == 4
    assert "{1: {1: 11, 3: 11}, 0: {2: 11, 4: 11}}, [('_odd', 2), ('even', 2)], deque([3, 4], maxlen=2)" in kept


@pytest.mark.parametrize(
    ("name", "cause"), [("OnlySaves", "both state_dict and load_state_dict"), ("ModuleFirst", "Callback before")]
)
def test_a_callback_that_would_lose_its_state_is_refused(cli, name, cause):
    assert cause in cli.refuses("train", *SHORT, f"callbacks.own={PLUGINS}.{name}")


def test_what_a_resume_could_not_make_again_is_refused_at_the_first_step(cli):
    message = cli.refuses("train", "--tag", "a", *SHORT, f"callbacks.own={PLUGINS}.Unrestorable")
    assert "callbacks.own.late is a defaultdict, which a resumed run could not make again" in message
    assert not Run("models/a").checkpoints


def test_another_batch_size_is_refused_only_if_a_loss_depends_on_it(cli):
    together = ["--tag", "together", *SHORT, f"losses.mine={PLUGINS}.contrast"]
    stop_at(2, *together)
    message = cli.refuses("train", *together, "train.batch_size=2")
    assert "train.batch_size was 32" in message and "its loss mine depends on" in message
    cli("train", *together)

    alone = ["--tag", "alone", *SHORT, f"losses.mine={PLUGINS}.size"]
    stop_at(2, *alone)
    assert "warning: models/alone goes on with other batches" in cli("train", *alone, "train.batch_size=2").err
    assert Run("models/alone").settings.train.batch_size == 2


def test_a_run_resumes_only_with_the_code_that_it_began_with(cli, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("changing.py").write_text(
        "from offsets import BY\n"
        "def first(hidden, batch, attention, k):\n"
        "    return batch.starts[..., None].expand(-1, -1, k) + BY\n"
    )
    Path("offsets.py").write_text("BY = 0")
    settings = ["--tag", "a", *SHORT, "mixer.selector=changing.first", f"callbacks.own={PLUGINS}.FreezeLater"]
    stop_at(1, *settings)
    before = {path: path.read_bytes() for path in Path("models/a").glob("*.*")}

    Path("offsets.py").write_text("BY = 0 + 0")
    message = cli.refuses("train", *settings)
    assert "The code of mixer.selector has changed" in message and "--continue-from models/a" in message
    assert before == {path: path.read_bytes() for path in Path("models/a").glob("*.*")}
    importlib.reload(importlib.import_module("offsets"))  # as each command of a user imports it anew
    cli("train", "--continue-from", "models/a", "--tag", "b", "train.max_steps=1")

    Path("offsets.py").write_text("BY = 0  # a comment")
    importlib.reload(importlib.import_module("offsets"))
    assert "callbacks in the order stop, own" in cli.refuses("train", *settings[:2], settings[-1], *settings[2:-1])
    cli("train", *settings)
    assert "code-changed" not in cli("evaluate", "--run", "models/a", *VAL).out
    Path("offsets.py").write_text("BY = 0 * 0")
    assert "code-changed-since-training" in cli("evaluate", "--run", "models/a", *VAL).out


def test_adapters_go_only_on_the_weights_that_they_were_trained_on(cli):
    settings = [*SHORT, *backbone("lora")]
    cli("train", "--tag", "a", *settings)
    cli("export", "--run", "models/a", "--out", "exported")
    stop_at(2, "--tag", "stopped", *settings)
    shutil.copytree("base", "copy")
    pretrained_bart(seed=1)

    for command in (
        ["evaluate", "--run", "models/a", *VAL],
        ["evaluate", "--run", "exported", *VAL],
        ["train", "--tag", "stopped", *settings],
        ["train", "--continue-from", "models/a"],
    ):
        assert "weights of base are not those that the adapters" in cli.refuses(*command)
    cli("evaluate", "--run", "models/a", *VAL, "--checkpoint", "last", "--out", "out", "backbone.name=copy")
    assert read("out/scores.json")["gen_loss"] == pytest.approx(logged("a")[-1]["val/gen_loss"], rel=1e-6)


@pytest.mark.parametrize("lora", [0, 2])
def test_a_folder_with_an_adapter_behaves_as_the_merged_model(cli, lora):
    import peft
    from transformers import AutoModelForSeq2SeqLM

    settings = [*SHORT, *pretrained_bart(), f"backbone.lora.rank={lora}", "train.max_steps=1"]
    config = peft.LoraConfig(r=2, target_modules=["fc1"], init_lora_weights=False)
    tuned = peft.get_peft_model(AutoModelForSeq2SeqLM.from_pretrained("base"), config)
    tuned.save_pretrained("alone")
    tuned.save_pretrained(shutil.copytree("base", "both"))
    tuned.merge_and_unload().save_pretrained(shutil.copytree("base", "merged"))
    for folder in ("base", "merged", "both", "alone"):
        cli("train", "--tag", folder, *settings, f"backbone.name={folder}")
    assert logged("alone") == logged("both") == logged("merged") != logged("base")
    assert same_weights(Run("models/alone").load().state_dict(), Run("models/merged").load().state_dict())


def test_a_seed_that_resumed_in_smaller_batches_joins_the_others_only_by_name(cli):
    cli("train", "--tag", "m-1", *SHORT, "seed=1")
    stop_at(2, "--tag", "m-2", *SHORT, "seed=2")
    cli("train", "--tag", "m-2", *SHORT, "seed=2", "train.batch_size=2")
    for tag in ("m-1", "m-2"):
        cli("evaluate", "--run", f"models/{tag}", *VAL)
    assert [line.split()[0] for line in cli("table").out.splitlines()[1:3]] == ["m-1", "m-2"]
    named = cli("table", "--system", "m", "models/m-1", "models/m-2")
    assert "m (2 runs)" in named.out and "train.batch_size" in named.err


def test_a_run_resumes_after_the_run_that_it_began_from_is_gone(cli, trained):
    settings = ["--tag", "a", *SHORT, f"train.init_from={trained}"]
    stop_at(2, *settings)
    shutil.rmtree(trained)
    cli("train", *settings)
    assert Run("models/a").state == "finished" and "TR0000" in Run("models/a").training_videos()
