"""Sound: an audio encoder's rows, and a transcript of the speech."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoFeatureExtractor, GenerationConfig, WhisperForConditionalGeneration
from transformers.modeling_outputs import BaseModelOutput

from avdialog.config.settings import ExtractorSettings
from avdialog.extract.decode import Video, is_silent
from avdialog.extract.encoders import ExtractedFeatures, Extractor, on_host, pooled
from avdialog.files.formats import fingerprint
from avdialog.files.hub import from_pretrained, load_tokenizer

SHORTEST_SECONDS = 0.25  # an encoder's convolutions need some input; less is padded with silence
WINDOW_TOKENS = 224  # more than anyone says in 30 s

# Whisper makes words up for a window with no speech, so such windows are left out.
NO_SPEECH = 0.6  # the probability of Whisper's no-speech token from which a window has no speech


class Window(NamedTuple):
    """A stretch of sound for the encoder."""

    features: Tensor  # [1, …], such as a spectrogram
    samples: int  # without the padding
    stretch_samples: int  # of each row in it


def _features(processor: Any, samples: np.ndarray) -> Tensor:
    inputs = processor([samples], sampling_rate=processor.sampling_rate, return_tensors="pt")
    return inputs[processor.model_input_names[0]]


class Sound(Extractor):
    """An audio encoder on each row's stretch of time.

    Whisper always reads a window of 30 s, so it gets many stretches at once, and its states are averaged over each.
    """

    shaped_by = ("seconds",)
    more_files = ("processor_config.json",)

    def __init__(self, settings: ExtractorSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        self.encoder = self.load_encoder("input_features", "input_values")
        self.processor: Any = from_pretrained(AutoFeatureExtractor.from_pretrained, settings.model)
        self.whisper_samples = getattr(self.processor, "n_samples", 0)  # 0 for other encoders

    @property
    def sound_rate(self) -> int:
        return self.processor.sampling_rate

    def windows(self, video: Video, pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        _, window_samples = self._samples(video)
        return in_windows(pieces, window_samples)

    def needs_window(self, video: Video, number: int) -> bool:
        windows, _ = self._places_of_rows(video)
        return number in windows

    def from_sound(self, video: Video, window: np.ndarray) -> Window:
        stretch_samples, window_samples = self._samples(video)
        length = max(window_samples, int(SHORTEST_SECONDS * self.sound_rate))
        padded = np.pad(window, (0, length - len(window)))
        return Window(_features(self.processor, padded), len(window), stretch_samples)

    def encode(self, inputs: list[Window]) -> list[list[np.ndarray]]:
        """Each window's rows."""
        features = [window.features for window in inputs]
        outputs: list[Any] = []
        for _, alike in itertools.groupby(features, lambda each: each.shape):  # videos differ in their stretches
            output = self.encoder(torch.cat(list(alike)).to(self.device))
            outputs += on_host(output.last_hidden_state if self.whisper_samples else pooled(output))
        if not self.whisper_samples:
            return [[row] for row in outputs]
        return [
            list(self._stretch_means(states, window.samples, window.stretch_samples))
            for window, states in zip(inputs, outputs, strict=True)
        ]

    def finish(self, video: Video, outputs: list[list[np.ndarray]]) -> ExtractedFeatures:
        times = video.row_times(self.settings.seconds)
        windows, places = self._places_of_rows(video)
        # The sound may end before or after the last stretch does.
        made = dict(zip(np.unique(windows), outputs, strict=False))
        pairs = zip(windows, places, strict=True)
        rows = [made[window][place] for window, place in pairs if place < len(made.get(window, ()))]
        if not rows:
            return ExtractedFeatures(np.empty((0, 0), np.float32), times[:0])
        return ExtractedFeatures(np.stack(rows), times[: len(rows)])

    def _places_of_rows(self, video: Video) -> tuple[np.ndarray, np.ndarray]:
        """For each row that is to be made, the number of its window, and its own number in that."""
        stretch_samples, window_samples = self._samples(video)
        rows = video.kept_rows(video.row_count(self.settings.seconds))
        return np.divmod(rows, window_samples // stretch_samples)

    def _samples(self, video: Video) -> tuple[int, int]:
        """The samples in a row's stretch, and in a window."""
        stretch = max(1, round(video.seconds / video.row_count(self.settings.seconds) * self.sound_rate))
        return stretch, stretch * max(1, self.whisper_samples // stretch)

    def _stretch_means(self, states: np.ndarray, samples: int, stretch_samples: int) -> Iterator[np.ndarray]:
        """The mean of Whisper's states over each stretch of a window that holds so many samples."""
        states_per_sample = len(states) / self.whisper_samples
        for start in range(0, samples, stretch_samples):
            end = min(start + stretch_samples, samples)
            first_state = int(start * states_per_sample)
            last_state = int(end * states_per_sample)
            yield states[first_state : last_state + 1].mean(0)


class Speech(Extractor):
    """Whisper's transcript."""

    more_files = ("processor_config.json", "generation_config.json", "tokenizer.json", "vocab.json")

    def __init__(self, settings: ExtractorSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        config = from_pretrained(AutoConfig.from_pretrained, settings.model)
        if config.model_type != "whisper":
            raise self.wrong_model_error(config)
        self.whisper = self.on_device(self.load_weights(WhisperForConditionalGeneration))
        # Loaded apart: the weights may be cached without it, and the library would then make one up.
        self.whisper.generation_config = from_pretrained(GenerationConfig.from_pretrained, settings.model)
        self.processor: Any = from_pretrained(AutoFeatureExtractor.from_pretrained, settings.model)
        self.tokenizer = load_tokenizer(settings.model)

        # A distilled Whisper never predicts the no-speech token, so a whole one does that for it.
        self.detector: Speech = self
        is_distilled = config.decoder_layers < config.encoder_layers
        if is_distilled and settings.model != settings.speech_detector:
            self.detector = Speech(settings.model_copy(update={"model": settings.speech_detector}), device)

    def weights_id(self) -> str | None:
        own = super().weights_id()
        return own if self.detector is self else fingerprint([own, self.detector.weights_id()], 16)

    @property
    def sound_rate(self) -> int:
        return self.processor.sampling_rate

    def windows(self, video: Video, pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return in_windows(pieces, self.processor.n_samples, pause=self.sound_rate // 10)

    def from_sound(self, video: Video, window: np.ndarray) -> tuple[Tensor, Tensor] | None:
        """The window's spectrogram, and the same as the detector reads it."""
        if is_silent(window):
            return None
        features = _features(self.processor, window)
        return features, features if self.detector is self else _features(self.detector.processor, window)

    def encode(self, inputs: list[tuple[Tensor, Tensor]]) -> list[str]:
        """The text of each window; none for one that has no speech."""
        features, detector_features = zip(*inputs, strict=True)
        states = self._states(features)
        detector_states = states if self.detector is self else self.detector._states(detector_features)
        has_speech = self.detector._no_speech_probability(detector_states) < NO_SPEECH
        if not has_speech.any():
            return [""] * len(inputs)
        ids = self.whisper.generate(encoder_outputs=BaseModelOutput(states[has_speech]), max_new_tokens=WINDOW_TOKENS)
        texts = iter(self.tokenizer.batch_decode(ids, skip_special_tokens=True))
        return [next(texts) if spoken else "" for spoken in has_speech.tolist()]

    def finish(self, video: Video, outputs: list[str]) -> ExtractedFeatures:
        words = []
        for text in outputs:
            if any(character.isalnum() for character in text):  # for a hum it may write a row of dots
                words += text.split()
        return ExtractedFeatures(np.empty((0, 0), np.float32), text=" ".join(words))

    def _states(self, features: Iterable[Tensor]) -> Tensor:
        return self.whisper.get_encoder()(torch.cat(list(features)).to(self.device)).last_hidden_state

    def _no_speech_probability(self, states: Tensor) -> Tensor:
        """For each window, the probability that Whisper's first token is the one for no speech."""
        config = self.whisper.generation_config
        no_speech_id = config.no_timestamps_token_id - 1  # the configuration names only its neighbour
        start = torch.full((len(states), 1), config.decoder_start_token_id, device=self.device)
        logits = self.whisper(encoder_outputs=(states,), decoder_input_ids=start).logits[:, 0]
        return logits.float().softmax(-1)[:, no_speech_id]


def in_windows(pieces: Iterable[np.ndarray], length: int, pause: int = 0) -> Iterator[np.ndarray]:
    """Windows of `length` samples, and then what is left.

    With `pause`, a window ends a little earlier, in a quiet stretch of so many samples, so that no word is cut in two.
    """
    buffered: list[np.ndarray] = []
    count = 0
    for piece in pieces:
        buffered.append(piece)
        count += len(piece)
        while count >= length:
            samples = np.concatenate(buffered)
            end = _quietest_point(samples[:length], pause) if pause else length
            yield samples[:end]
            buffered = [samples[end:]]
            count -= end
    if count:
        yield np.concatenate(buffered)


def _quietest_point(window: np.ndarray, pause: int) -> int:
    """The middle of the quietest `pause` samples in the window's last sixth."""

    def loudness(start: int) -> float:
        return np.abs(window[start : start + pause]).sum()

    starts = range(len(window) - pause, len(window) * 5 // 6, -pause)
    return min(starts, key=loudness) + pause // 2
