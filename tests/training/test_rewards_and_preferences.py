"""GRPO and DPO: their losses are TRL's, and they work with all that supervised training does."""

import copy

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from avdialog import load_settings
from avdialog.data.batch import Rounding
from avdialog.data.sampler import StepSampler
from avdialog.inference.decoding import NO_TOKEN, log_likelihoods
from avdialog.runtime.devices import start_accelerator
from avdialog.scoring.scored import Item
from avdialog.tasks import get_task
from avdialog.training.examples import TrainingSources
from avdialog.training.objectives.grpo import Rewards
from avdialog.training.objectives.policy import branch_of_labels
from avdialog.training.step import Trainer
from tests.helpers import (
    DROPOUT,
    QUICK,
    at_step,
    chat_backbone,
    last,
    logged,
    random_example,
    same_weights,
    spec_of,
    split_of,
    t5_backbone,
    write,
    write_csv,
)
from tests.training.test_state import SHORT, stop_at

pytestmark = pytest.mark.usefixtures("workspace")

GRPO = ["train.objective=grpo", f"rewards.short={__name__}.shortness", "grpo.group_size=4"]
DPO = ["train.objective=dpo"]
PLAIN = ["mixer.kind=none", "streams=null", "input.state_tokens=false", "train.precision=float32"]
PAIRS = ["dataset={train = pairs.csv, val = null, columns.rejected = worse}"]
ROWS = [
    {"video": f"TR000{n}", "question": f"is it {word} ?", "answer": f"it is {word} .", "worse": "no , never ."}
    for n, word in enumerate(["red", "very loud", "blue", "a dog"])
]


def shortness(answer, references):
    return -len(answer) / 10


def backbone(family):
    return {"bart": lambda: DROPOUT, "t5": t5_backbone, "llama": lambda: chat_backbone("llama")}[family]()


def trainer_of(*overrides):
    spec = spec_of(*QUICK, *overrides)
    sampler = StepSampler(TrainingSources(spec.settings).open(spec.layout).training, spec.settings)
    return Trainer(spec.build(), spec.settings, sampler, start_accelerator(cpu=True))


@pytest.mark.parametrize("family", ["bart", "t5", "llama"])
def test_answers_after_one_prompt_have_the_probabilities_of_decoding_even_in_training(family):
    trainer = trainer_of(*backbone(family), *GRPO, "train.precision=float64", "train.checkpoint_activations=true")
    model = trainer.model
    spec = spec_of(*backbone(family))
    prompts = [random_example(spec, seed, answer=False) for seed in range(3)]
    answers = [[7, 8, 9, 2], [2], [7, 30, 2]]
    batch = model.layout.collate([model.layout.with_answers(prompt, answers) for prompt in prompts], Rounding())
    model.train()
    passes = []
    linear = next(part for part in model.layers[0].modules() if isinstance(part, torch.nn.Linear))
    linear.register_forward_pre_hook(lambda *_: passes.append(1))
    log_probs = trainer.objective.log_probs(trainer.objective.policy_outputs(batch))
    passes.clear()
    log_probs.sum().backward()
    assert passes  # activation checkpointing is still on
    sums = log_probs.new_zeros(9).index_add(0, 3 * batch.label_examples + branch_of_labels(batch), log_probs)

    padded = torch.tensor([answer + [NO_TOKEN] * (4 - len(answer)) for answer in answers]).expand(3, -1, -1)
    with torch.no_grad():
        expected = log_likelihoods(model.eval().start(model.layout.collate(prompts)), padded)
    assert_close(sums, expected.flatten(), atol=1e-5, rtol=0)


RESTLESS = "streams.i3d_rgb.projection=tests.ideas.Restless"
DRIFTING = "streams.sam.projection=tests.ideas.Drifting"
MOVED = [(GRPO, "grpo/divergence"), (DPO, "dpo/margin")]
FAST = ["train.precision=float64", "optim={lr = 3e-3, backbone_lr = 3e-3, warmup = 0}"]


@pytest.mark.parametrize("layers", [RESTLESS, DRIFTING, "mixer.random_graphs=true"])
@pytest.mark.parametrize(("objective", "moved"), MOVED)
def test_the_reference_is_the_policy_at_first_and_then_stays_as_it_was(layers, objective, moved):
    trainer = trainer_of(*DROPOUT, *objective, *FAST, layers, "train.effective_batch=4", "train.batch_size=2")
    batches = next(trainer.objective.steps(0, trainer.device))
    at_first = trainer.objective.completed(batches)
    assert abs(trainer.step(batches, 0)[moved]) < 1e-12
    assert abs(trainer.step(batches, 1)[moved]) > 1e-8
    for first, later in zip(at_first, trainer.objective.completed(batches), strict=True):
        assert first.targets["reference"].equal(later.targets["reference"])


def test_a_users_loss_goes_on_in_training_mode_while_the_connectors_statistics_stand_still():
    trainer = trainer_of(*DPO, RESTLESS, "losses.normed=tests.ideas.Normed")
    trainer.step(next(trainer.objective.steps(0, trainer.device)), 0)
    assert trainer.model.losses["normed"].norm.running_mean.any()
    assert not trainer.model.projections[0].module.norm.running_mean.any()


@pytest.mark.slow
@pytest.mark.parametrize(("objective", "moved"), MOVED)
def test_a_reference_with_buffers_and_adapters_resumes_exactly(cli, objective, moved):
    settings = [*SHORT, *chat_backbone("llama"), "backbone.lora.rank=2", *objective, *FAST, RESTLESS, DRIFTING]
    cli("train", "--tag", "whole", *settings)
    stop_at(2, "--tag", "resumed", *settings)
    cli("train", "--tag", "resumed", *settings)
    assert same_weights(last("resumed"), last("whole")) and logged("resumed") == logged("whole")
    assert abs(logged("whole")[0][moved]) < 1e-12 < abs(logged("whole")[-1][moved])


def first_step_against_a_moved_reference(*overrides):
    """The trainer with its gradients, the step's metrics, and the library's models of the policy and the reference."""
    trainer = trainer_of(*chat_backbone("llama"), *PLAIN, "train.effective_batch=4", "train.batch_size=3", *overrides)
    reference = copy.deepcopy(trainer.model.backbone)
    trainer.objective.kept = {name: weight.detach().clone() for name, weight in trainer.model.named_parameters()}
    for weight in trainer.model.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    policy = copy.deepcopy(trainer.model.backbone)
    for model in (policy, reference):
        model.set_attn_implementation("sdpa")
    metrics = trainer.compute_gradients(next(trainer.objective.steps(0, trainer.device)), 0)
    return trainer, metrics, policy, reference


def prompts_and_answers(trainer):
    for (example,) in trainer.objective._groups:
        labels = np.array(example.labels)
        prompt = example.ids[: int((example.branches == 0).sum()) + 1]
        yield prompt, [labels[example.branches == n].tolist() for n in range(1, example.branches.max() + 1)]


def assert_same_step(trainer, metrics, policy, loss):
    assert_close(metrics["loss"], loss.detach(), atol=1e-6, rtol=1e-4)
    loss.backward()
    theirs = {name: weight.grad for name, weight in policy.named_parameters()}
    ours = {name: weight.grad for name, weight in trainer.model.backbone.named_parameters()}
    assert_close(ours, theirs, atol=1e-6, rtol=1e-3)
    assert all(gradient.abs().max() > 1e-5 for gradient in ours.values())


TRL_OPTIONS = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}


def test_grpo_has_the_loss_and_gradients_of_trl():
    import trl
    from datasets import Dataset

    trainer, metrics, policy, reference = first_step_against_a_moved_reference(*GRPO, "grpo.temperature=0.7")
    tokenizer = trainer.model.layout.vocabulary.tokenizer
    rows = [(prompt, answer) for prompt, answers in prompts_and_answers(trainer) for answer in answers]
    config = trl.GRPOConfig("trl", num_generations=4, per_device_train_batch_size=16, temperature=0.7, **TRL_OPTIONS)

    def reward(completion_ids, **_):
        answers = [[token for token in ids if token != tokenizer.eos_token_id] for ids in completion_ids]
        return [shortness(trainer.model.layout.vocabulary.decode(ids).strip(), []) for ids in answers]

    theirs = trl.GRPOTrainer(policy, reward, config, Dataset.from_dict({"prompt": ["a"] * 4}), None, tokenizer)
    theirs.beta = 0.04
    theirs.ref_model = reference
    trl.trainer.utils.add_fused_lm_head(reference, temperature=0.7)  # as it does to a reference that it has loaded
    theirs.current_gradient_accumulation_steps = 1
    # Its prompts and samples are ours. Its rewards, advantages, reference and loss are its own.
    theirs._tokenize_prompts = lambda prompts: ([prompt for prompt, _ in rows], None, {})
    theirs._generate_single_turn = lambda *_, **__: ([answer for _, answer in rows], None, None)
    inputs = theirs._generate_and_score_completions([{"prompt": "a"} for _ in rows])
    assert_same_step(trainer, metrics, policy, theirs._compute_loss(policy.train(), inputs))
    assert metrics["grpo/divergence"] > 1e-3
    assert metrics["grpo/length"] == pytest.approx(np.mean([len(answer) for _, answer in rows]))


def test_dpo_has_the_loss_and_gradients_of_trl():
    import trl
    from datasets import Dataset

    write_csv("pairs.csv", ROWS)
    trainer, metrics, policy, reference = first_step_against_a_moved_reference(*DPO, *PAIRS)
    tokenizer = trainer.model.layout.vocabulary.tokenizer
    dataset = Dataset.from_dict({"prompt": ["a"], "chosen": [" b"], "rejected": [" c"]})
    theirs = trl.DPOTrainer(policy, reference, trl.DPOConfig("trl", **TRL_OPTIONS), None, dataset, None, tokenizer)
    rows = [
        {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}
        for prompt, (chosen, rejected) in prompts_and_answers(trainer)
    ]
    assert {tokenizer.decode(row["rejected_ids"][:-1]) for row in rows} == {"no , never ."}
    assert_same_step(trainer, metrics, policy, theirs.compute_loss(policy, theirs.data_collator(rows)))


def test_a_swapped_pair_differs_in_one_stream_alone_and_a_silent_video_has_none(workspace):
    (workspace / "data/features/vggish/TR0000.npy").unlink()
    trainer = trainer_of(*DPO, "dpo.swap=[vggish]", "streams.vggish.optional=true", "train.effective_batch=48")
    draws = trainer.sampler.draws(0)
    groups = trainer.objective.make_examples(draws)
    for draw, (own, *swapped) in zip(draws, groups, strict=True):
        assert bool(swapped) == (draw.dataset.video_of(draw.number) != "TR0000")
        for other in swapped:
            same = [np.array_equal(*rows) for rows in zip(own.streams, other.streams, strict=True)]
            assert (own.ids, own.labels, same) == (other.ids, other.labels, [True, True, True, False])
    assert {len(group) for group in groups} == {1, 2}
    metrics = trainer.compute_gradients(trainer.sampler.in_batches(groups), 0)
    assert metrics["dpo_loss"] == pytest.approx(np.log(2), abs=1e-3)  # the model is still its reference


@pytest.mark.parametrize(
    ("family", "objective"), [("bart", GRPO), ("llama", GRPO), ("t5", DPO), ("llama", [*DPO, "backbone.lora.rank=2"])]
)
@pytest.mark.slow
def test_a_run_learns_resumes_exactly_and_does_not_depend_on_its_batches(cli, monkeypatch, family, objective):
    settings = [
        *SHORT,
        *backbone(family),
        *objective,
        "train.precision=float64",
        "optim={lr = 3e-3, backbone_lr = 3e-3}",
    ]
    cli("train", "--tag", "whole", *settings)
    stop_at(2, "--tag", "resumed", *settings)
    cli("train", "--tag", "resumed", *settings)
    assert same_weights(last("resumed"), last("whole")) and logged("resumed") == logged("whole")
    moved = "grpo/divergence" if objective is GRPO else "dpo/margin"
    assert abs(logged("whole")[0][moved]) < 1e-9 < abs(logged("whole")[-1][moved])

    def run_out_of_memory(trainer):
        completed = trainer.objective.completed

        def failing(batches):
            if len(batches) < 4:
                raise torch.OutOfMemoryError
            return completed(batches)

        trainer.objective.completed = failing
        start = trainer.model.start

        def failing_to_sample(batch):
            if len(batch) > 3 and trainer.model.step < 2:
                raise torch.OutOfMemoryError
            return start(batch)

        trainer.model.start = failing_to_sample

    at_step(monkeypatch, 2, run_out_of_memory)
    cli("train", "--tag", "cut", *settings, "train.batch_size=auto", "decode.batch_size=auto")
    assert_close(last("cut"), last("whole"), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_rewards_rise_and_the_run_enters_an_export_a_report_and_a_table(trained, cli):
    more = "train.max_steps=12", "optim.backbone_lr=2e-3", "grpo.beta=0", "train.select_by=CIDEr", "rewards.c=CIDEr"
    cli("train", "--tag", "a", *SHORT, *GRPO, *more, "train.init_from=models/small", "reward_weights.c=0")
    rewards = [record["grpo/reward"] for record in logged("a")]
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.3
    assert rewards == pytest.approx([record["grpo/reward/short"] for record in logged("a")])
    cli("export", "--run", "models/a", "--out", "exported")
    for run in ("models/a", "exported", "models/small"):
        cli("evaluate", "--run", run, "--no-meteor")
    assert len(cli("table", "models/a", "models/small").out.splitlines()) > 2
    assert "Time is not estimated" in cli("check", *GRPO).out


def test_the_built_in_rewards():
    names = ["CIDEr", "ROUGE_L", "Exact", "Accuracy"]
    spec = spec_of("train.objective=grpo", *(f"rewards.{name.lower()}={name}" for name in names))
    rewards = Rewards(spec.settings, [split_of(spec, "train")])
    item = Item("v", "0", "what is it ?", "the shirt is red", ["The shirt is red."])
    choice = item._replace(answer="b", references=["b"], options=("a", "b"), option=1)
    items = [
        item,
        item,
        item._replace(answer=""),
        choice,
        choice._replace(option=0),
        item._replace(answer="Yes, it is", references=["yes"]),
    ]
    ended, broken_off, empty, right, wrong, yes = rewards(items, [True, False, *[True] * 4])
    assert ended == pytest.approx([10, 1, 1, 1]) and all(broken_off[:2] < ended[:2]) and not empty.any()
    assert (right[3], wrong[3], yes[2], yes[3]) == (1, 0, 0, 1)


def test_options_are_rewarded_and_preferred_by_letter():
    rows = [row | {"options": ["no , never .", row["answer"]]} for row in ROWS]
    write_csv("pairs.csv", rows)
    trainer = trainer_of(*DPO, *PAIRS, "train.effective_batch=4")
    vocabulary = trainer.model.layout.vocabulary
    ((example,), *_) = trainer.objective.make_examples(trainer.sampler.draws(0))
    assert [vocabulary.decode([example.labels[index]]) for index in (0, 2)] == ["B", "A"]

    trainer = trainer_of("train.objective=grpo", "rewards.right=Accuracy", "grpo.group_size=2", *PAIRS)
    letters = [trainer.model.layout.answer_ids(letter) for letter in "AB"]
    trainer.objective.sample = lambda prompts, draws: [letters] * len(prompts)
    ((example,), *_) = trainer.objective.make_examples(trainer.sampler.draws(0))
    assert example.targets["advantages"] == pytest.approx([-0.707, 0.707], abs=1e-3)


def said(role, text):
    return {"role": role, "content": text}


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        (
            {"p": [said("user", "hi")], "good": [said("assistant", "a")], "bad": [said("assistant", "b")]},
            "p, answer = good",
        ),
        ({"p": [said("user", "hi")], "good": "a", "bad": {"from": "gpt", "value": "b"}}, "p, answer = good"),
        (
            {"good": [said("user", "hi"), said("assistant", "a")], "bad": [said("user", "hi"), said("assistant", "b")]},
            "good",
        ),
    ],
)
def test_preferences_are_read_from_chat_layouts(row, columns):
    write("pairs.json", [row])
    dataset = f"dataset={{reader = table, train = pairs.json, columns = {{rejected = bad, messages = {columns}}}}}"
    task = get_task(load_settings("mixer", [dataset]).dataset, "train")
    (dialog,) = task.dialogs()
    assert (dialog.last[:2], dialog.last.rejected) == (("hi", "a"), "b")


def test_what_could_not_train_is_refused(cli):
    write_csv("pairs.csv", [{"rejected": "no", **row} for row in ROWS])
    assert "needs a reward" in cli.refuses("train", "train.objective=grpo")
    assert "expected CIDEr" in cli.refuses("train", "train.objective=grpo", "rewards.a=cider")
    assert "no such reward" in cli.refuses("train", *GRPO, "reward_weights.shrot=2")
    assert "reads no rewards" in cli.refuses("train", "rewards.a=CIDEr")
    assert "gives no pairs" in cli.refuses("train", *DPO, "streams=null")
    assert "dataset.columns.rejected=rejected" in cli.refuses("train", *DPO, "dataset={train = pairs.csv, val = null}")

    assert "an answer and its references" in cli.refuses("train", *GRPO, "rewards.short=os.getcwd")
    write_csv("pairs.csv", [row | {"worse": row["answer"]} for row in ROWS])
    assert "is the right one" in cli.refuses("train", *DPO, *PAIRS)
    write_csv("pairs.csv", [row | {"options": ["x", row["answer"]], "worse": "E"} for row in ROWS])
    assert "neither the text nor the letter" in cli.refuses("train", *DPO, *PAIRS)

    write_csv("pairs.csv", ROWS)
    settings = *SHORT, *DPO, *PAIRS
    stop_at(1, "--tag", "a", *settings)
    write_csv("pairs.csv", [row | {"worse": "other"} for row in ROWS])
    assert "other training data" in cli.refuses("train", "--tag", "a", *settings)
