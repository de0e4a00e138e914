"""Sound: an audio encoder's rows, and a transcript of the speech."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoFeatureExtractor, GenerationConfig, WhisperForConditionalGeneration
from transformers.modeling_outputs import BaseModelOutput

from avdialog.config.settings import ExtractorSettings
from avdialog.extract.encoders import Extractor, Found, pooled
from avdialog.extract.video import VideoFile
from avdialog.files.hub import from_pretrained, load_tokenizer, load_weights

SHORTEST_SECONDS = 0.25  # an encoder's convolutions need some input; less is padded with silence
# Whisper makes words up for a window with no speech, so it gets none that is silent, or that it doubts this much.
SILENCE, NO_SPEECH = 1e-3, 0.6
WINDOW_TOKENS = 224  # more than anyone says in 30 s


class Sound(Extractor):
    """An audio encoder on each row's stretch. Whisper reads many stretches at once, and its states are shared out."""

    shaped_by = ("seconds",)

    def __init__(self, settings: ExtractorSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        self.encoder = self.load_encoder("input_features", "input_values")
        self.prepare: Any = from_pretrained(AutoFeatureExtractor.from_pretrained, settings.model)

    def extract(self, video: VideoFile) -> Found:
        rate, whisper_samples = self.prepare.sampling_rate, getattr(self.prepare, "n_samples", 0)
        times = video.row_times(self.settings.seconds)
        stretch = max(1, round(video.seconds / len(times) * rate))
        length = stretch * max(1, whisper_samples // stretch)
        rows = []
        for windows in self.batches(in_windows(video.sound(rate), length)):
            padded = [np.pad(w, (0, max(length, int(SHORTEST_SECONDS * rate)) - len(w))) for w in windows]
            inputs = self.prepare(padded, sampling_rate=rate, return_tensors="pt")
            output = self.encoder(inputs[self.encoder.main_input_name].to(self.device))
            if not whisper_samples:
                rows += list(pooled(output).cpu().numpy())
                continue
            for window, states in zip(windows, output.last_hidden_state.cpu().numpy(), strict=True):
                per_sample = len(states) / whisper_samples
                for start in range(0, len(window), stretch):
                    end = min(start + stretch, len(window))
                    rows.append(states[int(start * per_sample) : int(end * per_sample) + 1].mean(0))
        rows = rows[: len(times)]
        return Found(np.stack(rows) if rows else np.empty((0, 0), np.float32), times[: len(rows)])


class Speech(Extractor):
    """Whisper's transcript."""

    def __init__(self, settings: ExtractorSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        config = from_pretrained(AutoConfig.from_pretrained, settings.model)
        if config.model_type != "whisper":
            raise self.unsuited(config)
        self.whisper = load_weights(WhisperForConditionalGeneration, settings.model).to(device)
        # Apart, as the weights may be cached without it, and the library would then make one up.
        self.whisper.generation_config = from_pretrained(GenerationConfig.from_pretrained, settings.model)
        self.prepare: Any = from_pretrained(AutoFeatureExtractor.from_pretrained, settings.model)
        self.tokenizer = load_tokenizer(settings.model)
        # Distilling leaves a decoder that always hears speech.
        distilled = config.decoder_layers < config.encoder_layers and settings.model != settings.speech_detector
        whole = settings.model_copy(update={"model": settings.speech_detector})
        self.detector = Speech(whole, device) if distilled else self

    def extract(self, video: VideoFile) -> Found:
        prepare, texts = self.prepare, []
        windows = in_windows(video.sound(prepare.sampling_rate), prepare.n_samples, pause=prepare.sampling_rate // 10)
        for batch in self.batches(window for window in windows if np.abs(window).max() > SILENCE):
            states = self._encode(batch)
            heard = states if self.detector is self else self.detector._encode(batch)
            if len(spoken := states[self.detector._chance_of_no_speech(heard) < NO_SPEECH]):
                ids = self.whisper.generate(encoder_outputs=BaseModelOutput(spoken), max_new_tokens=WINDOW_TOKENS)
                texts += self.tokenizer.batch_decode(ids, skip_special_tokens=True)
        worded = (text for text in texts if any(map(str.isalnum, text)))  # for a hum it may write a row of dots
        return Found(np.empty((0, 0), np.float32), text=" ".join(" ".join(worded).split()))

    def _encode(self, windows: list[np.ndarray]) -> Tensor:
        inputs = self.prepare(windows, sampling_rate=self.prepare.sampling_rate, return_tensors="pt").to(self.device)
        return self.whisper.get_encoder()(inputs.input_features).last_hidden_state

    def _chance_of_no_speech(self, states: Tensor) -> Tensor:
        """The probability that Whisper's first token says that a window has no speech."""
        tokens = self.whisper.generation_config
        start = torch.full((len(states), 1), tokens.decoder_start_token_id, device=self.device)
        logits = self.whisper(encoder_outputs=(states,), decoder_input_ids=start).logits[:, 0]
        return logits.softmax(-1)[:, tokens.no_timestamps_token_id - 1]


def in_windows(pieces: Iterable[np.ndarray], length: int, pause: int = 0) -> Iterator[np.ndarray]:
    """Windows of `length` samples, and what is left. With `pause`, each ends at a quiet stretch that long."""
    held: list[np.ndarray] = []
    count = 0
    for piece in pieces:
        held.append(piece)
        count += len(piece)
        while count >= length:
            samples, end = np.concatenate(held), length
            if pause:  # so that no word is cut in two
                starts = range(length - pause, length * 5 // 6, -pause)
                end = min(starts, key=lambda start: np.abs(samples[start : start + pause]).sum()) + pause // 2
            yield samples[:end]
            held, count = [samples[end:]], count - end
    if count:
        yield np.concatenate(held)
