"""Answering and training fit themselves to the memory, and give what they give with room to spare."""

import os
import re
import signal
from dataclasses import replace
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
from accelerate import Accelerator
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.exc import BackendCompilerFailed

from avdialog import Run
from avdialog.cli.main import run
from avdialog.config.settings import DecodeSettings
from avdialog.data.sampler import _copied_ahead
from avdialog.evaluation.answering import agenda_of, answer_agenda
from avdialog.inference.generator import Generator, measure_losses
from avdialog.inference.stream_loader import questions_of
from avdialog.models.mst_mixer import Model
from avdialog.runtime.memory import Batching, is_out_of_memory
from avdialog.training.dry_run import USABLE_SHARE
from tests.helpers import DROPOUT, QUICK, ROOT, at_step, chat_backbone, last, logged, same_weights, spec_of, split_of


@pytest.fixture(autouse=True)
def without_collecting_garbage(monkeypatch):
    """It takes a third of a second each time."""
    monkeypatch.setattr("gc.collect", lambda: 0)


def limited(work, room):
    """`work`, on a device that has room for so many items."""

    def call(items, *others, **options):
        if len(items) > room:
            raise torch.OutOfMemoryError
        return work(items, *others, **options)

    return call


@given(st.integers(0, 40), st.integers(1, 50), st.integers(1, 50), st.integers(1, 50))
def test_every_item_is_run_once_and_in_order(count, first, room, most):
    batches = list(Batching(first, fits=True).run(limited(list, room), range(count), most))
    assert [item for batch in batches for item in batch] == list(range(count))
    assert all(min(first, most, room / 2) <= len(batch) <= min(first, most) for batch in batches[:-1])


def test_a_number_is_kept_to_and_other_errors_are_not_hidden():
    def broken(batch):
        raise RuntimeError("shapes")

    with pytest.raises(torch.OutOfMemoryError):
        list(Batching(4).run(limited(list, 3), range(8)))
    with pytest.raises(torch.OutOfMemoryError):
        list(Batching(4, fits=True).run(limited(list, 0), range(8)))
    batching = Batching(4, fits=True)
    with pytest.raises(RuntimeError, match="shapes"):
        list(batching.run(broken, range(8)))
    assert batching.size == 4


def test_running_out_of_memory_in_the_compiler_is_recognised():
    error = BackendCompilerFailed(print, torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), None)
    assert not isinstance(error, torch.OutOfMemoryError) and is_out_of_memory(error)


def test_batches_that_cannot_be_copied_ahead_stay_on_the_host(monkeypatch):
    monkeypatch.setattr("avdialog.data.sampler.torch.cuda", MagicMock())
    fits, too_large = MagicMock(), MagicMock()
    too_large.map.side_effect = torch.OutOfMemoryError
    steps = _copied_ahead(iter([[fits], [too_large], [fits]]), torch.device("cuda"))
    assert list(steps) == [[fits.map.return_value], [too_large], [fits.map.return_value]]


def test_answering_starts_large_only_on_a_gpu():
    gpu, cpu = torch.device("cuda"), torch.device("cpu")
    assert Batching.for_decoding(DecodeSettings(), gpu) == Batching(256, fits=True)
    assert Batching.for_decoding(DecodeSettings(), cpu) == Batching(32, fits=True)
    assert Batching.for_decoding(DecodeSettings(batch_size=8), gpu) == Batching(8, fits=False)


@pytest.mark.parametrize(
    ("family", "method"),
    [("bart", "beam"), ("bart", "consensus"), ("bart", "choose"), ("qwen3", "sample"), ("qwen3", "beam")],
)
def test_halving_keeps_the_answers_and_their_spans(workspace, monkeypatch, family, method):
    backbone = [] if family == "bart" else chat_backbone(family)
    spec = spec_of(*backbone, "decode={max_length = 4, samples = 3, batch_size = auto}", f"decode.method={method}")
    dataset = split_of(spec)
    questions = []
    for each in questions_of(dataset, spec.settings).questions[:9]:
        media = dataset.store.media(each.dialog.video, dataset.timeline(each.dialog.video))
        questions.append(replace(each, media=media, wants_span=True))
    model = spec.build().double()
    expected = Generator(model, spec.settings, ["yes", "no it is not"]).answer(questions)

    generator = Generator(model, spec.settings, ["yes", "no it is not"])
    generator._attended_spans = limited(generator._attended_spans, 3)  # at the very end, when prompts have been kept
    heard = []
    assert generator.answer(questions, lambda batch: heard.extend(batch)) == expected
    assert generator.batching.size == 3 and sorted(heard) == list(range(9))
    generator.batching.size = 8
    assert generator.with_spans(questions, [replace(answer, span=None) for answer in expected]) == expected
    assert all(answer.span for answer in expected)
    monkeypatch.setattr("avdialog.inference.generator.MOST_TRACED", 1)  # one example at a time
    assert generator.with_spans(questions, [replace(answer, span=None) for answer in expected]) == expected


def test_with_own_history_fewer_dialogs_go_side_by_side_and_fewer_prompts_are_kept(workspace):
    spec = spec_of(*chat_backbone("qwen3"), "decode={history = own, max_length = 3, beams = 1, batch_size = auto}")
    model = spec.build().double()
    agenda = agenda_of(questions_of(split_of(spec, "test"), spec.settings), spec.settings)
    rounds = []

    def answers(generator, room):
        def answer(questions, listener):
            rounds.append(len(questions))
            if len(rounds) == 2:  # the prompts have grown
                generator._answer_batch = limited(generator._answer_batch, room)
            return generator.answer(questions, listener)

        rounds.clear()
        return answer_agenda(answer, agenda, lambda: generator.dialogs_at_once, Accelerator(cpu=True))

    expected = answers(Generator(model, spec.settings), 100)
    generator = Generator(model, spec.settings)
    assert answers(generator, 4).answers == expected.answers
    assert rounds[1] > 4 >= generator.batching.size == max(rounds[2:]) == len(generator.prefixes.slots)
    assert sum(rounds) == len(agenda.questions)


def test_halving_keeps_the_validation_losses(workspace):
    spec = spec_of()
    model, dataset = spec.build().double(), split_of(spec)
    expected = measure_losses(model, dataset, Batching(16), Accelerator(cpu=True))
    model.forward = limited(model.forward, 5)
    batching = Batching(16, fits=True)
    assert measure_losses(model, dataset, batching, Accelerator(cpu=True)) == pytest.approx(expected, rel=1e-9)
    assert batching.size == 4


@pytest.fixture
def passes(monkeypatch):
    """Each pass of training, on a device where the backward pass fits only if the layers are computed again."""
    forward, seen = Model.forward, []

    def out_of_memory(_):
        raise torch.OutOfMemoryError

    def short_of_memory(model, batch, trace=False):
        outputs = forward(model, batch, trace)
        if model.training:
            seen.append((len(batch), model.backbone.is_activation_checkpointing))
            if not model.backbone.is_activation_checkpointing and Path("short").exists():
                outputs.encoded.hidden.register_hook(out_of_memory)
        return outputs

    monkeypatch.setattr(Model, "forward", short_of_memory)
    return seen


@pytest.mark.slow
def test_layers_are_recomputed_only_when_one_example_does_not_fit_and_nothing_changes(
    workspace, cli, passes, monkeypatch
):
    settings = [*QUICK, *DROPOUT, "train={effective_batch = 2, max_steps = 3}", "dataset.val=null"]
    cli("train", "--tag", "roomy", *settings, "train.batch_size=1")
    assert passes == [(1, False)] * 6

    Path("short").touch()
    passes.clear()
    at_step(monkeypatch, 2, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    assert run(["train", "--tag", "short", *settings, "train.batch_size=auto"]) == 143
    cli("train", "--tag", "short", *settings, "train.batch_size=auto")
    assert passes == [(2, False), (1, False), *[(1, True)] * 6]
    assert same_weights(last("short"), last("roomy")) and logged("short") == logged("roomy")

    passes.clear()
    assert "computed twice" in cli("train", "--tag", "fixed", *settings, "train.batch_size=2").err
    assert passes == [(2, False), *[(2, True)] * 3]
    assert "out of memory" in cli.refuses("train", "--tag", "never", *settings, "train.checkpoint_activations=false")


@pytest.mark.slow
def test_check_forecasts_recomputing_only_where_no_batch_fits(workspace, cli, monkeypatch):
    def report(free, *overrides):
        monkeypatch.setattr("avdialog.training.dry_run.free_memory", lambda device: free)
        monkeypatch.setattr("avdialog.training.dry_run._seconds_per_step", lambda trainer, size: 1)
        return cli("check", "mixer.kind=none", *overrides).out

    def megabytes(text):
        return float(re.search(r"Memory: about ([\d.]+) MB", text)[1])

    roomy = report(10**10, "train.batch_size=32")
    too_little = 1e6 * megabytes(roomy)
    fixed = report(too_little, "train.batch_size=32")
    halving = report(too_little, "train.batch_size=auto")
    assert ["activations kept" in text for text in (roomy, fixed, halving)] == [False, True, False]
    assert megabytes(fixed) < megabytes(roomy) and "for a batch of 32" in fixed and "for a batch of 32" not in halving


@pytest.mark.slow
def test_check_promises_no_batch_that_would_not_fit(workspace, cli, monkeypatch):
    monkeypatch.setattr("avdialog.training.dry_run._seconds_per_step", lambda trainer, size: 1)

    def report(free, size):
        monkeypatch.setattr("avdialog.training.dry_run.free_memory", lambda device: free)
        # So many weights that a small batch's peak is the optimiser's.
        wide = ["mixer.kind=none", "backbone.config.vocab_size=50000", "train.effective_batch=64"]
        return cli("check", *wide, f"train.batch_size={size}").out

    def bytes_for(size):
        return 1e6 * float(re.search(r"Memory: about ([\d.]+) MB", report(10**12, size))[1])

    assert "fits a batch of at least 64." in report(10**12, 1)
    free = bytes_for(32) / USABLE_SHARE
    promised = int(re.search(r"fits a batch of about (\d+)", report(free, 1))[1])
    assert 24 <= promised <= 36


def test_an_earlier_runs_defaults_fit_themselves_and_its_own_choices_stay(tmp_path):
    stored = (ROOT / "tests/stored/0.3.0/models/finished/run.json").read_text()

    def settings_with(size):
        (tmp_path / "run.json").write_text(stored.replace('"batch_size": 128', f'"batch_size": {size}'))
        return Run(tmp_path).settings

    assert [settings_with(size).decode.batch_size for size in (32, 8, 128)] == ["auto", 8, 128]
    assert settings_with(32).train.checkpoint_activations == "auto"
