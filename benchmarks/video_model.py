"""Fine-tuning SmolVLM2, against a careful stock recipe: python -m benchmarks.video_model VIDEOS DIALOGS [key=value …]

Both sides take the same steps, on whole dialogs in one pass, with the same frames, precision and adapters, and
without our CPU speed-ups. The stock side has its frames decoded beforehand and runs the frozen tower without
gradients, but must run it in every epoch.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import torch.nn.functional as F
from transformers import AutoModelForImageTextToText

from avdialog import load_settings
from avdialog.config.settings import Settings
from avdialog.data.batch import IGNORED
from avdialog.extract.decode import VideoFile
from avdialog.extract.extraction import Extraction, extract_to_files
from avdialog.extract.pictures import Normaliser
from avdialog.files.hub import load_weights
from avdialog.files.text import read_json
from avdialog.files.videos import find_videos
from avdialog.runtime.devices import best_device
from avdialog.runtime.execution import HALF_TYPES
from benchmarks.contestants import Contestant
from benchmarks.speed import ROUNDS, Side
from benchmarks.workload import hardware, spread


class Stock(Contestant):
    """The library's whole model with `peft`'s adapters on its language model."""

    def __init__(self, settings: Settings, videos: dict[str, Path]) -> None:
        super().__init__(settings)
        lora, tower = settings.backbone.lora, settings.extract["video"]
        model = load_weights(AutoModelForImageTextToText, settings.backbone.name)
        adapters = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=r".*text_model.*_proj")
        self.model: Any = peft.get_peft_model(model, adapters).to(self.device).train()
        self.optimizer = torch.optim.AdamW([w for w in self.model.parameters() if w.requires_grad], fused=True)
        self.normalise, self.frames = Normaliser(settings.backbone.name), {}
        for name, path in videos.items():
            pictures = (video := VideoFile(path)).pictures(video.even_times(tower.frames))
            frames = np.stack([np.asarray(picture.resize((tower.size, tower.size))) for picture in pictures])
            self.frames[self.dataset.store.rows(name)[0].tobytes()] = frames  # found by the example's stored tokens

    def train(self, first: int, count: int) -> None:
        layout, half = self.spec.layout, HALF_TYPES.get(self.precision)
        for step in range(first, first + count):
            batch = layout.collate(examples := self.sampler.examples(step)).to(self.device)
            ids = batch.ids.masked_fill(batch.ids == layout.placeholder_id, self.model.config.image_token_id)
            pixels = self.normalise(
                np.stack([self.frames[each.streams[0].tobytes()] for each in examples]), self.device
            )
            answers = (batch.labels != IGNORED).any(0).nonzero()[:, 0]  # logits only where some dialog has a label
            with torch.autocast(self.device.type, half, enabled=half is not None):
                output = self.model(ids, batch.mask, pixel_values=pixels, logits_to_keep=answers, use_cache=False)
            F.cross_entropy(output.logits.flatten(0, 1), batch.labels[:, answers].flatten()).backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1)
            self.optimizer.step()
            self.optimizer.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", type=Path)
    parser.add_argument("dialogs", type=Path, help="in AVSD's layout; the first few are used")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        files = f"dataset.train={folder}/train.json", f"dataset.features={folder}", f"processed={folder}"
        deaf = "streams.sound=null", "extract.sound=null", "input.stream_drop_rate=0"  # the stock model has no ears
        settings = load_settings("smolvlm", [*files, *deaf, "cpu_speedups=false", *args.overrides])
        dialogs = read_json(args.dialogs)["dialogs"][: settings.train.effective_batch]
        found = find_videos([args.videos])
        videos = {dialog["image_id"]: found[dialog["image_id"]] for dialog in dialogs}
        Path(folder, "train.json").write_text(json.dumps({"dialogs": dialogs}))
        extraction = Extraction(settings.extractors, best_device(settings.cpu))
        extraction.load("video")
        start = time.perf_counter()
        extract_to_files(extraction, videos, Path(folder))
        extracting = (time.perf_counter() - start) / len(videos)

        with (
            Side("benchmarks.contestants.Ours", settings) as ours,
            Side("benchmarks.video_model.Stock", settings, videos) as stock,
        ):
            sides = {"stock": stock, "ours": ours}
            for side in sides.values():
                side("train", 0, 1)  # untimed
            rounds = [{name: side("timed", "train", 1 + n, 1) for name, side in sides.items()} for n in range(ROUNDS)]
            results = {
                "hardware": hardware(best_device(settings.cpu).type),
                "frames": settings.extract["video"].model_dump(include={"frames", "size"}),
                "seconds_a_dialog": {name: spread([each[name] / len(videos) for each in rounds]) for name in sides},
                "ratio": spread([each["stock"] / each["ours"] for each in rounds]),
                "extraction_seconds_a_video": extracting,
                "peak_megabytes": {name: side("peak_megabytes") for name, side in sides.items()},
            }
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
