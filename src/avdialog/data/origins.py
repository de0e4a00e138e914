"""Checks on what made a stream's features: one kind for all videos, and the kind that the backbone reads."""

from pathlib import Path

from avdialog.config.settings import TOWER_SHAPED_BY, Settings
from avdialog.errors import UserError
from avdialog.files.extracted import Origin, describe_origin

Origins = dict[str, Origin | None]  # by stream; None for features from elsewhere


def tower_origins(settings: Settings) -> Origin:
    """What a store of a video-language backbone's tokens depends on. For the frames it is their origin itself."""
    origins = _tower_origin(settings.video_stream, settings) if settings.video_stream else {}
    if settings.audio_stream:
        origins["audio"] = _tower_origin(settings.audio_stream, settings)
    return origins


def _tower_origin(name: str, settings: Settings) -> Origin:
    """The origin that a stream of the backbone's own tokens must have."""
    tower = settings.extractors[name]
    shaping = {"kind", *TOWER_SHAPED_BY} if tower.kind == "tower" else {"kind"}
    return _without_model_folder(tower.model_dump(include=shaping) | {"model": tower.model})


def _without_model_folder(origin: Origin) -> Origin:
    """The origin with only the last part of the model's name, so that the model may move."""
    return origin | {"model": Path(origin["model"]).name}


def check_tower(name: str, origin: Origin | None, settings: Settings) -> None:
    """Refuse other tokens, for which the prompt would state the wrong frames, or which the backbone cannot read."""
    expected = _tower_origin(name, settings)
    if not origin or _without_model_folder(origin) != expected:
        raise UserError(
            f"The stream {name} holds {describe_origin(origin)}, and the settings ask for "
            f"{describe_origin(expected)}. Give `extract` the same settings as `train`."
        )


class OriginCheck:
    """A check that no stream mixes features of two origins."""

    def __init__(self) -> None:
        self.origins: Origins = {}
        self._first_seen: dict[str, str] = {}

    def add(self, place: str, origins: Origins) -> None:
        for name, origin in origins.items():
            if name not in self.origins:
                self.origins[name] = origin
                self._first_seen[name] = place
            elif origin != self.origins[name]:
                raise UserError(
                    f"The stream {name} mixes two kinds of features: {self._first_seen[name]} has "
                    f"{describe_origin(self.origins[name])}, and {place} has {describe_origin(origin)}."
                )
