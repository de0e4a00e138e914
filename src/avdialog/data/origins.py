"""What made each stream's features. One stream must not mix two makers."""

from avdialog.errors import UserError
from avdialog.files.extracted import Origin, describe_origin

Origins = dict[str, Origin | None]  # by stream; None for features from elsewhere


class OriginCheck:
    def __init__(self) -> None:
        self.origins: Origins = {}
        self._first_seen: dict[str, str] = {}

    def add(self, place: str, origins: Origins) -> None:
        for name, origin in origins.items():
            first = self._first_seen.setdefault(name, place)
            if self.origins.setdefault(name, origin) != origin:
                raise UserError(
                    f"The stream {name} mixes two kinds of features: {first} has "
                    f"{describe_origin(self.origins[name])}, and {place} has {describe_origin(origin)}."
                )
