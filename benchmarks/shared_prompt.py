"""What encoding a video's prompt once gains on SmolVLM2: python -m benchmarks.shared_prompt {answering,grpo} VIDEOS

Neither side runs the vision tower, has our CPU speed-ups, or may end an answer early. Only time counts here, so the
questions are AVSD's, or made up, and are not about these videos.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForImageTextToText, AutoTokenizer, TrainerCallback

from avdialog import load_settings
from avdialog.config.settings import Settings
from avdialog.data.sampler import StepSampler
from avdialog.extract.extraction import Extraction, extract_to_files
from avdialog.files.hub import load_weights
from avdialog.files.videos import find_videos
from avdialog.inference.generator import Generator
from avdialog.inference.stream_loader import questions_of
from avdialog.models.build import ModelSpec
from avdialog.runtime.devices import best_device, start_accelerator, synchronize
from avdialog.runtime.execution import choose_precision
from avdialog.training.examples import TrainingSources
from avdialog.training.step import Trainer
from benchmarks.contestants import ANSWER_TOKENS, Contestant
from benchmarks.speed import ROUNDS
from benchmarks.workload import dialogs, hardware, spread, with_range

Round = Callable[[], object]

COMMON = ["streams.sound=null", "extract.sound=null", "cpu_speedups=false", "dataset.val=null", "input.caption=none"]
COMMON += ["input.history=0", "input.stream_drop_rate=0", f"decode.max_length={ANSWER_TOKENS + 1}"]
COMMON += ["decode.batch_size=32"]  # the same on both sides


def answering(settings: Settings) -> dict[str, Round]:
    """Ten questions about each video, against stock batched `generate` that is given the tower's output."""
    data = Contestant(settings)
    questions = questions_of(data.dataset, settings).questions
    ours = data.spec.build().to(data.device)
    stock = load_weights(AutoModelForImageTextToText, settings.backbone.name, dtype=settings.decode.precision)
    stock.to(data.device)

    @torch.no_grad()
    def stock_round() -> None:
        for start in range(0, len(questions), settings.decode.fixed_batch_size):
            prompts = []
            for question in questions[start : start + settings.decode.fixed_batch_size]:
                example = data.spec.layout.example(question)
                ids = torch.tensor(example.ids, device=data.device).clamp_max(stock.config.image_token_id)
                embeddings = stock.get_input_embeddings()(ids)
                embeddings[example.row_positions(0)] = torch.tensor(np.asarray(example.streams[0])).to(embeddings)
                prompts.append(embeddings)
            padded = pad_sequence(prompts, batch_first=True, padding_side="left")
            mask = pad_sequence([torch.ones(len(each)) for each in prompts], batch_first=True, padding_side="left")
            lengths = {"min_new_tokens": ANSWER_TOKENS, "max_new_tokens": ANSWER_TOKENS + 1}
            stock.generate(inputs_embeds=padded, attention_mask=mask.to(data.device).long(), do_sample=False, **lengths)

    return {"stock": stock_round, "ours": lambda: Generator(ours, settings).answer(questions)}


def brevity(answer: str, references: list[str]) -> float:
    return -len(answer)


def grpo(settings: Settings) -> dict[str, Round]:
    """A whole step with groups of 8, against TRL's. TRL gets the same prompts, with one word for each video token."""
    import peft
    import trl
    from datasets import Dataset

    spec = ModelSpec(settings)
    sampler = StepSampler(TrainingSources(settings).open(spec.layout).training, settings)
    trainer = Trainer(spec.build(), settings, sampler, start_accelerator(settings.cpu))
    objective: Any = trainer.objective
    objective.decode = objective.decode.model_copy(update={"min_length": ANSWER_TOKENS})

    def our_round() -> None:
        trainer.step(next(objective.steps(0, trainer.device)), 0)

    prompts = []
    for dataset, index, _ in sampler.draws(0):
        ids = spec.layout.example(dataset.question(index)[0]).ids
        prompts.append(spec.vocabulary.tokenizer.decode(ids).replace("<place_holder>", " the"))
    precision = choose_precision(settings.train.precision, trainer.device)
    lora = settings.backbone.lora
    config = trl.GRPOConfig(
        str(settings.processed),
        num_generations=settings.grpo.group_size,
        per_device_train_batch_size=settings.grpo.group_size * len(prompts),
        max_completion_length=ANSWER_TOKENS,
        generation_kwargs={"min_new_tokens": ANSWER_TOKENS},
        beta=settings.grpo.beta,
        max_steps=1,
        bf16=precision == "bfloat16",
        use_cpu=trainer.device.type == "cpu",
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    clock = _StepClock()
    theirs = trl.GRPOTrainer(
        load_weights(AutoModelForImageTextToText, settings.backbone.name),
        lambda completions, **_: [brevity(text, []) for text in completions],
        config,
        Dataset.from_dict({"prompt": prompts}),
        processing_class=AutoTokenizer.from_pretrained(settings.backbone.name, padding_side="left"),
        peft_config=peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=r".*text_model.*_proj"),
        callbacks=[clock],
    )

    def their_round() -> float:
        theirs.train()
        return clock.seconds

    return {"stock": their_round, "ours": our_round}


class _StepClock(TrainerCallback):
    """The step's own time, without what `train` does before and after it."""

    def on_step_begin(self, *arguments: Any, **options: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *arguments: Any, **options: Any) -> None:
        self.seconds = time.perf_counter() - self.start


JOBS = {
    "answering": (answering, ["extract.video={frames = 8, size = 512}", f"decode.min_length={ANSWER_TOKENS}"]),
    "grpo": (grpo, ["train={objective = grpo, effective_batch = 2}", "rewards.short=benchmarks.shared_prompt.brevity"]),
}


def seconds(side: Round, device: torch.device) -> float:
    start = time.perf_counter()
    own_time = side()
    synchronize(device)
    return own_time if isinstance(own_time, float) else time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("videos", type=Path)
    parser.add_argument("--count", type=int, default=1, help="of videos (default: 1)")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_intermixed_args()
    make_sides, overrides = JOBS[args.job]
    with tempfile.TemporaryDirectory() as folder:
        files = f"dataset.train={folder}/train.json", f"dataset.features={folder}", f"processed={folder}"
        settings = load_settings("smolvlm", [*files, *COMMON, *overrides, *args.overrides])
        device = best_device(settings.cpu)
        videos = dict(sorted(find_videos([args.videos]).items())[: args.count])
        extract_to_files(Extraction(settings.extractors, device), videos, Path(folder))
        chosen, origin = dialogs(len(videos))
        about_videos = [dialog | {"image_id": name} for dialog, name in zip(chosen, videos, strict=True)]
        Path(folder, "train.json").write_text(json.dumps({"dialogs": about_videos}))

        sides = make_sides(settings)
        sides["ours"]()  # untimed: it also warms the libraries that both use
        rounds = [{name: seconds(side, device) for name, side in sides.items()} for _ in range(ROUNDS)]
    print(f"{hardware(device.type)}; {origin}; seconds, as medians of {ROUNDS} (least to most)")
    for name in sides:
        print(f"{name}: {with_range(spread([each[name] for each in rounds]))}")
    print(f"ratio: {with_range(spread([each['stock'] / each['ours'] for each in rounds]))}")


if __name__ == "__main__":
    main()
