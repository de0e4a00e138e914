"""Checks on what made a stream's features: one kind for all videos, and the kind that the backbone reads."""

from pathlib import Path

from avdialog.config.settings import TOWER_SHAPED_BY, Settings
from avdialog.errors import UserError
from avdialog.files.extracted import Origin, describe_origin, is_same_origin

Origins = dict[str, Origin | None]  # by stream; None for features from elsewhere


def check_towers(origins: Origins, settings: Settings) -> None:
    """Refuse other tokens, for which the prompt would state the wrong frames, or which the backbone cannot read."""
    for name in settings.native_streams:
        if name not in origins:
            continue
        tower = settings.extractors[name]
        shaping = TOWER_SHAPED_BY if tower.kind == "tower" else ()
        expected = Origin(**tower.model_dump(include={"kind", "model", *shaping}))
        found = origins[name]
        if found and Path(found.model).name == Path(expected.model).name:  # the model's folder may have moved
            expected = expected.at(found.model)
        if not is_same_origin(found, expected):
            raise UserError(
                f"The stream {name} holds {describe_origin(found)}, and the settings ask for "
                f"{describe_origin(expected)}. Give `extract` the same settings as `train`."
            )


class OriginCheck:
    """A check that no stream mixes features of two origins."""

    def __init__(self) -> None:
        self.origins: Origins = {}
        self._seen_in: dict[str, str] = {}

    def add(self, place: str, origins: Origins) -> None:
        for name, origin in origins.items():
            known = self.origins.get(name, origin)
            if not is_same_origin(origin, known):
                raise UserError(
                    f"The stream {name} mixes two kinds of features: {self._seen_in[name]} has "
                    f"{describe_origin(known)}, and {place} has {describe_origin(origin)}."
                )
            is_better_known = origin and known and origin.weights and not known.weights
            if name not in self.origins or is_better_known:
                self.origins[name] = origin
                self._seen_in[name] = place
