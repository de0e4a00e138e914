"""Checks of what only a GPU can get wrong, on tiny models. Each gives its finding, or raises it."""

import itertools
import json
import operator
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import chdir, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

import avdialog
from avdialog.config.settings import ExtractorSettings, Settings
from avdialog.data.packing import Ladder, Packing, pack
from avdialog.data.sampler import StepSampler
from avdialog.data.store import Source
from avdialog.demo import clips
from avdialog.demo.setup import make_demo_workspace
from avdialog.errors import Interrupted
from avdialog.extract.decode import VideoFile
from avdialog.extract.extraction import Extraction, extract_to_files
from avdialog.files.videos import find_videos
from avdialog.inference.generator import Generator
from avdialog.inference.stream_loader import questions_of
from avdialog.models import attention
from avdialog.models.build import ModelSpec
from avdialog.models.mst_mixer import Model, total_loss
from avdialog.runs.run import read_metrics
from avdialog.runs.weights import read_tensors
from avdialog.runtime.devices import start_accelerator
from avdialog.runtime.execution import computing
from avdialog.training.step import Trainer, deterministic
from benchmarks.gpu.rows import NotRun, Row, Setup
from benchmarks.operations import count_step
from benchmarks.splits import open_split
from benchmarks.workload import random_backbone, random_llama, random_t5, write_workload
from tests.video_models import tiny_video_model


def expect(holds: object, finding: str) -> str:
    if not holds:
        raise AssertionError(finding)
    return finding


def tiny(device: str, *overrides: str) -> Settings:
    """Four steps of a tiny BART with the mixer, on the workload in the current folder."""
    short = [
        "dataset.val=null",
        "train.effective_batch=8",
        "train.max_steps=4",
        "train.precision=float32",
        "input.rows=8",
    ]
    files = json.loads(Path("overrides.json").read_text())
    return avdialog.load_settings(
        "mixer_base", [*files, *short, f"cpu={device == 'cpu'}", "wandb.mode=disabled", *overrides]
    )


def losses(settings: Settings, tag: str) -> np.ndarray:
    return np.array([record["loss"] for record in read_metrics(avdialog.train(settings, tag).folder)])


def same_losses(device: str, tolerance: float, *overrides: str) -> str:
    plain = ["mixer.dropout=0", *(f"backbone.config.{kind}dropout=0.0" for kind in ("", "attention_", "activation_"))]
    difference = np.abs(
        losses(tiny(device, *plain, *overrides), "changed") - losses(tiny(device, *plain), "plain")
    ).max()
    return expect(
        difference <= tolerance, f"losses differ by {difference:.1g} from plain float32 (at most {tolerance:g})"
    )


def against_the_cpu(device: str) -> str:
    settings = tiny(device)
    spec = ModelSpec(settings)
    dataset = open_split(Source(settings, "train"), spec.layout)
    model, questions = spec.build(), questions_of(dataset, settings).questions[::5]
    batch, results = spec.layout.collate([dataset.example(index) for index in range(0, 20, 5)]), []
    for where in (torch.device("cpu"), torch.device(device)):
        loss = total_loss({name: each.sum() for name, each in model.to(where)(batch.to(where)).losses.items()}, {})
        gradient = torch.cat([part.flatten().cpu() for part in torch.autograd.grad(loss, list(model.parameters()))])
        results.append((gradient, Generator(model, settings).answer(questions)))
    (gradient, answers), (other_gradient, other_answers) = results
    error = (gradient - other_gradient).norm() / gradient.norm()
    differing = sum(map(operator.ne, answers, other_answers))
    # Rounding can flip a near tie in the choice of nodes, so this is looser than float32 alone would need.
    return expect(
        error < 1e-2 and differing <= 1, f"gradient off by {error:.1g} of its norm; {differing} answers differ"
    )


def varlen_kernel(device: str) -> str:
    """Torch's attention for unequal lengths against the padded path: outputs, and the gradients of all three inputs.

    Rounding adds sequences of filler, of which some have no queries, some no keys and some neither. With deterministic
    kernels, torch fills new memory with NaN, so a row that the kernel leaves unwritten shows.
    """
    if not attention.has_varlen_kernel(torch.zeros(1, 1, 64, dtype=torch.bfloat16, device=device)):
        raise NotRun("this device has no such kernel, and always pads")
    inputs = Packing(*(part.to(device) for part in pack([300, 131, 64, 7, 1], Ladder(300, 540))))
    answers = Packing(*(part.to(device) for part in pack([16, 16, 1, 9, 3], Ladder(16, 62))))
    errors = []
    for dtype, width, is_deterministic in itertools.product((torch.bfloat16, torch.float16), (64, 128), (False, True)):
        cases = [  # each with its number of key heads
            (attention.FlatMask.whole(inputs, inputs, dtype), 4),
            (attention.FlatMask.whole(answers, inputs, dtype), 4),
            (attention.FlatMask.causal(inputs, None, dtype), 2),
        ]
        for mask, key_heads in cases:
            with deterministic(is_deterministic):
                found = _attend(mask, key_heads, width, dtype)
            with patch.object(attention, "has_varlen_kernel", lambda query: False):
                expected = _attend(mask, key_heads, width, dtype)
            errors += [(ours - padded).norm() / padded.norm() for ours, padded in zip(found, expected, strict=True)]
    worst = torch.stack(errors).max()  # NaN if any is
    return expect(worst < 0.02, f"outputs and gradients differ by at most {worst:.1g} of their norm (at most 0.02)")


def _attend(mask: attention.FlatMask, key_heads: int, width: int, dtype: torch.dtype) -> list[Tensor]:
    """The output of four heads of attention on random numbers, without its filler, and its inputs' gradients."""
    device = mask.queries.places.device
    generator = torch.Generator().manual_seed(0)

    def random_heads(packing: Packing, heads: int) -> Tensor:
        return torch.randn(1, len(packing.places), heads, width, generator=generator).to(device, dtype)

    sources = (mask.queries, 4), (mask.keys, key_heads), (mask.keys, key_heads)
    query, key, value = (random_heads(*source).transpose(1, 2).requires_grad_() for source in sources)
    layer: Any = SimpleNamespace(num_key_value_groups=4 // key_heads, is_causal=mask.mask is None)
    with computing(device, str(dtype).removeprefix("torch."), cpu_speedups=False):
        output, _ = attention.attention(layer, query, key, value, mask, scaling=width**-0.5)
    output = output * mask.queries.unpad(mask.queries.mask)[:, None, None]  # a NaN in the filler stays
    gradients = torch.autograd.grad(output, [query, key, value], random_heads(mask.queries, 4))
    return [tensor.detach().float() for tensor in (output, *gradients)]


def no_waiting(device: str) -> str:
    settings = tiny(device, "train.precision=auto")
    if device == "cpu":
        waits = count_step(settings).waits
        return expect(not waits, f"{waits.total()} operations would wait")
    spec = ModelSpec(settings)
    sampler = StepSampler([open_split(Source(settings, "train"), spec.layout)], settings)
    trainer = Trainer(spec.build(), settings, sampler, start_accelerator(settings.cpu))
    for step, batches in enumerate(sampler.load_from(0, trainer.device)):
        torch.cuda.set_sync_debug_mode("error" if step else "default")  # the first makes the optimiser's state
        trainer.step(batches, step)
        torch.cuda.set_sync_debug_mode("default")
    return "no step synchronises"


def resuming(device: str) -> str:
    settings = tiny(device, "train.deterministic=true", "train.precision=auto")

    def stopping_step(trainer: Trainer, batches: Any, step: int, take: Any = Trainer.step) -> Any:
        if step == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return take(trainer, batches, step)

    with patch.object(Trainer, "step", stopping_step), suppress(Interrupted):
        avdialog.train(settings, "stopped")
    resumed, unbroken = (read_tensors(avdialog.train(settings, tag).path("last")) for tag in ("stopped", "unbroken"))
    differing = sum(not torch.equal(resumed[name], unbroken[name]) for name in unbroken)
    return expect(not differing, f"{differing} tensors differ from an unbroken run's")


def learns_and_answers(device: str, *overrides: str) -> str:
    faster = "optim.lr=1e-2", "optim.backbone_lr=1e-2", "train.max_steps=12", "train.precision=auto"
    settings = tiny(device, *faster, "train.effective_batch=2", "dataset.holdout=1", *overrides)
    first, *_, last = losses(settings, "run")
    _, summary = avdialog.evaluate("models/run", split="val", meteor=False)
    return expect(last < first and summary, f"the loss falls from {first:.2f} to {last:.2f}, and it answers")


def nf4(device: str) -> str:
    overrides = random_llama(Path())
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("llama")).save_pretrained("llama")
    small = "backbone.pretrained=true", "backbone.lora.rank=4", "backbone.quantize=nf4"
    return learns_and_answers(device, *overrides, *small, "train.checkpoint_activations=true")


def video_backbone(device: str) -> str:
    """From video files to answers, through a tower and a language model that share each video's prompt."""
    make_demo_workspace(Path("clips"), video=True, train=4, val=2, test=2)
    with chdir("clips"):
        short = "streams.sound=null", "extract.sound=null", "train.epochs=12", "optim.lr=1e-2", "wandb.mode=disabled"
        settings = avdialog.load_settings(
            "smolvlm", [*tiny_video_model("qwen2_5_vl"), *short, f"cpu={device == 'cpu'}"]
        )
        videos = find_videos([Path("data/videos")])
        extract_to_files(Extraction(settings.extractors, torch.device(device)), videos, settings.dataset.features)
        first, *_, last = losses(settings, "run")
        _, summary = avdialog.evaluate("models/run", split="val", meteor=False)
    return expect(last < first and summary, f"the loss falls from {first:.2f} to {last:.2f}, and it answers")


def out_of_memory(device: str) -> str:
    """The device is asked for far more memory than it has, unless one example recomputes its layers or two answer."""
    settings = tiny(device, "train.batch_size=auto", "dataset.holdout=1")

    def greedy_forward(model: Model, batch: Any, forward: Any = Model.forward, **options: Any) -> Any:
        if model.training and (len(batch) > 1 or not model.backbone.is_activation_checkpointing):
            torch.empty(1 << 48, dtype=torch.uint8, device=device)
        return forward(model, batch, **options)

    def greedy_start(generator: Generator, questions: Any, examples: Any, start: Any = Generator._start) -> Any:
        if len(questions) > 2:
            torch.empty(1 << 48, dtype=torch.uint8, device=device)
        return start(generator, questions, examples)

    with patch.object(Model, "forward", greedy_forward), patch.object(Generator, "_start", greedy_start):
        run = avdialog.train(settings, "run")
    progress = run.progress()
    return expect(
        run.state == "finished"
        and (progress.batch_size, progress.recomputes, progress.decode_batch_size) == (1, True, 2),
        f"it trained in batches of {progress.batch_size}, {'with' if progress.recomputes else 'without'} recomputing, "
        f"and answered in batches of {progress.decode_batch_size}",
    )


def extraction(device: str) -> str:
    from transformers import Dinov2Config, Dinov2Model

    Dinov2Model(Dinov2Config(hidden_size=32, num_hidden_layers=2, num_attention_heads=2)).save_pretrained("encoder")
    Path("encoder/preprocessor_config.json").write_text("{}")
    clips.write_clip(Path("clip.mp4"), clips.NEW_FACTS, np.random.default_rng(0))
    rows = []
    for where, precision in [("cpu", "float32"), (device, "float32"), (device, "auto")]:
        settings = {"frames": ExtractorSettings(kind="frames", model="encoder", precision=precision)}
        rows.append(Extraction(settings, torch.device(where)).extract("frames", VideoFile(Path("clip.mp4")))[0])
    difference = np.abs(rows[0] - rows[1]).max()
    error = np.linalg.norm(rows[0] - rows[2]) / np.linalg.norm(rows[0])
    return expect(
        difference < 1e-2 and error < 0.05,
        f"rows differ by {difference:.1g} from the CPU's, and in the device's own precision by {error:.1%}",
    )


CHECKS: dict[str, Callable[[str], str]] = {
    "float32 against the CPU": against_the_cpu,
    "the varlen kernel against padding": varlen_kernel,
    "bfloat16": lambda device: same_losses(device, 0.1, "train.precision=bfloat16"),
    "no waiting for the host": no_waiting,
    "resuming, with deterministic kernels": resuming,
    "float16": lambda device: same_losses(device, 0.1, "train.precision=float16"),
    "compile": lambda device: same_losses(device, 1e-2, "train.compile=true"),
    "compile in bfloat16": lambda device: same_losses(device, 0.1, "train.compile=true", "train.precision=bfloat16"),
    "CUDA graphs": lambda device: same_losses(
        device, 1e-2, "train.compile=true", "train.cuda_graphs=true", "train.batch_size=4"
    ),
    "LoRA": lambda device: learns_and_answers(device, "backbone.lora.rank=4"),
    "a causal backbone in one pass": lambda device: learns_and_answers(device, *random_llama(Path())),
    "T5": lambda device: learns_and_answers(device, *random_t5(Path())),
    "a video backbone": video_backbone,
    "NF4": nf4,
    "activation checkpointing": lambda device: same_losses(device, 1e-2, "train.checkpoint_activations=true"),
    "running out of memory": out_of_memory,
    "extraction": extraction,
}


def check(name: str, setup: Setup) -> Iterator[Row]:
    files = write_workload(Path.cwd(), 4, made_up=True)[0] + random_backbone(Path.cwd(), "tiny")
    Path("overrides.json").write_text(json.dumps(files))
    yield Row(name, "ok", "", CHECKS[name](setup.device))
