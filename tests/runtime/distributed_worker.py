"""Run under torchrun by test_distributed.py: `python distributed_worker.py JOBS.json`."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor

from avdialog import load_settings
from avdialog.cli.main import run
from avdialog.data.dataset import DialogDataset
from avdialog.data.sampler import StepSampler
from avdialog.data.store import Source
from avdialog.inference.generator import Generator
from avdialog.models.build import ModelSpec
from avdialog.runtime.devices import full_tensor, start_accelerator
from avdialog.training.step import Trainer

RANK = int(os.environ.get("RANK", 0))


def gradients(overrides):
    """Of the first step in which one process, and only one, lacks the last stream."""
    settings = load_settings("mixer", overrides)
    spec = ModelSpec(settings)
    source = Source(settings, "train")
    datasets = [DialogDataset(source.store(), spec.layout, source.task)]
    halves = [StepSampler(datasets, settings, rank, 2) for rank in (0, 1)]
    step = next(n for n in range(999) if sum(any(len(b.streams[-1]) for b in half[n]) for half in halves) == 1)
    accelerator = start_accelerator(cpu=True)
    sampler = StepSampler(datasets, settings, accelerator.process_index, accelerator.num_processes)
    trainer, batches = Trainer(spec.build(), settings, sampler, accelerator), sampler[step]
    types = set()
    for layer in trainer.model.layers[-1].modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda layer, _: types.add(layer.weight.dtype))
    trainer.compute_gradients(batches, step)
    trained = {name: weight for name, weight in trainer.model.named_parameters() if weight.requires_grad}
    return {
        "gradients": {name: full_tensor(weight.grad) for name, weight in trained.items()},
        "sharded": all(isinstance(weight, DTensor) for weight in trained.values()),
        "last layer": types,
        "processes": accelerator.num_processes,
        "tokens": sum(int((batch.labels >= 0).sum()) for batch in batches),
    }


def command(arguments, signal_at=None):
    """The exit code, and the videos that this process answered about."""
    step, answer, answered = Trainer.step, Generator.answer, []

    def signalling(trainer, batches, index):
        if index + 1 == signal_at and RANK == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(trainer, batches, index)

    def recording(answerer, questions, listener=None):
        answered.extend(question.dialog.video for question in questions)
        return answer(answerer, questions, listener)

    Trainer.step, Generator.answer = signalling, recording
    code = run(arguments)
    Trainer.step, Generator.answer = step, answer
    torch.distributed.barrier()
    return {"code": code, "answered": answered}


if __name__ == "__main__":
    jobs = json.loads(Path(sys.argv[1]).read_text())
    torch.save({name: globals()[kind](*arguments) for name, (kind, *arguments) in jobs.items()}, f"results{RANK}.pt")
    torch.distributed.destroy_process_group()
