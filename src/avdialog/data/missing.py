"""What a user is told when features are missing: which they are, and what to do next."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from avdialog.config.settings import AVSD_STREAMS
from avdialog.errors import some_of
from avdialog.tasks.task import names_a_video

NO_SAM = (
    "The organisers' downloads have no sam, and no sound for some videos. The preset for them is mixer_official:\n"
    "  python data/preprocess.py --model mixer_official\n"
    "  python train.py --model mixer_official\n"
    "To any other preset, add `streams.sam=null streams.vggish.optional=true`."
)
NOT_DOWNLOADED = "docs/data.md says where to get features. With none, run `python train.py --model mixer_text`."
NOT_EXTRACTED = (
    "A video's name must be its file's. `avdialog extract VIDEOS` makes the features, given the same --model or --run "
    "and the same settings; in Python, `extract_features(videos, settings)`."
)
TEST_SET_APART = (
    "The organisers give the test videos' features as downloads of their own; docs/data.md says where. "
    "Only evaluating needs them, so training can begin without them."
)


class MissingFeatures(NamedTuple):
    """The videos of one split that lack a required stream."""

    videos: Mapping[str, list[str]]  # by stream
    video_count: int  # of the split
    root: Path
    places: Mapping[str, list[Path]]  # where each of the dataset's streams was looked for
    for_test: bool

    def describe(self, extractors: Collection[str]) -> str:
        """A line for each stream, and then the next step. `extractors` names the streams that `extract` makes."""
        if not all(any(map(names_a_video, videos)) for videos in self.videos.values()):
            return "No column is known to name the videos. Say which does, with dataset.columns.video."
        lines = [self._line(name) for name in self.videos]
        if any(name in extractors for name in self.videos):
            return "\n".join([*lines, NOT_EXTRACTED])
        return "\n".join([*lines, *self._about_downloads()])

    def _line(self, name: str) -> str:
        videos = self.videos[name]
        line = f"{name}: {len(videos)} of {self.video_count} videos have a missing or empty file ({some_of(videos)})."
        places = ", ".join(map(str, self.places[name]))
        if not places:
            return f"{line} Looked in {self.root / name}, which does not exist."
        if len(videos) < self.video_count:
            return f"{line} Looked in {places}. To mask the stream for them, set streams.{name}.optional=true."
        return f"{line} Looked in {places}. {where_to_put(name, self.root, self.for_test)}"

    def _about_downloads(self) -> list[str]:
        absent = [name for name in self.videos if not self.places[name]]
        if not self.places.keys() <= AVSD_STREAMS.keys():
            return ["docs/data.md and docs/benchmarks.md say where to get features."] if absent else []
        advice = []
        if set(absent) - {"sam"}:
            advice.append(NOT_DOWNLOADED)
        if "sam" in absent:
            advice.append(NO_SAM)
        lacked_by_all = [name for name, videos in self.videos.items() if len(videos) == self.video_count > 1]
        if self.for_test and not absent and set(lacked_by_all) - {"sam"}:
            advice.append(TEST_SET_APART)
        return advice


def where_to_put(name: str, root: Path, for_test: bool) -> str:
    if for_test:
        return f"Put their files in {root / name}_testset, or name their folder with streams.{name}.test_path."
    return f"Put their files in {root / name}, or name their folder with streams.{name}.path."
