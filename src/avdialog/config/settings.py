"""Every setting, with what it affects and its help. The preset `mixer` spells out the published recipe."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from avdialog.config.scopes import Scope


def _seconds(value: Any) -> Any:
    """A number of seconds, also from `1:30`, `1:02:30`, or HOCON's `500 ms` or `2 minutes`."""
    if re.fullmatch(r"\d+(:[0-5]\d){1,2}(\.\d+)?", str(value)):
        return sum(float(part) * 60**place for place, part in enumerate(reversed(value.split(":"))))
    units = {"ms": 1e-3, "millisecond": 1e-3, "s": 1, "second": 1, "m": 60, "minute": 60, "h": 3600, "hour": 3600}
    period = re.fullmatch(rf"([\d.]+) *({'|'.join(units)})s?", str(value))
    if period is None:
        return value
    number, unit = period.groups()
    return float(number) * units[unit]


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, int) else value


Seconds = Annotated[float, BeforeValidator(_seconds), Field(gt=0)]
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]
Share = Annotated[float, Field(ge=0, le=1)]
Name = Annotated[str, Field(pattern=r"^\w+$")]
Text = TypeVar("Text")  # or its tokens
Split = Literal["train", "val", "test"]
Choices = Literal["letter", "circular", "likelihood"]
ExtractorKind = Literal["frames", "differences", "clips", "objects", "sound", "speech", "tower", "audio_tower"]
History = Literal["gold", "own"]
Hearing = Literal["audio", "transcript", "none"]
Schedule = Literal[
    "linear", "cosine", "cosine_with_restarts", "polynomial", "inverse_sqrt", "constant_with_warmup", "constant"
]

DEFAULT_BATCH_SIZE = 16
DEFAULT_DECODE_BATCH_SIZE = 32
ANSWER_ROOM = 1024  # the tokens that a model may write, where no training answers tell how many it needs
DEFAULT_INSTRUCTION = "These are frames of one video. Answer the questions about it in one short sentence."
GENERATION_LOSS = "gen_loss"  # the cross-entropy of the answers
SPAN_LOSS = "span_loss"
TOWERS = ("tower", "audio_tower")  # the kinds of extractor that are parts of the backbone
TOWER_SHAPED_BY = ("frames", "fps", "size", "pool")  # the settings that a vision tower's tokens depend on
LOSS_WEIGHTS: dict[str, float] = {GENERATION_LOSS: 1, "elbo_local": 100, "elbo_global": 100}
# The settings that name code which is part of a model begin so.
MODEL_CODE = ("backbone.", "mixer.", "modules.", "streams.")
PLUGIN_SECTIONS = ("modules", "losses", "callbacks", "metrics", "rewards")  # each holds plugins by their names
# Only a stored run has another value for these than the default, so that it behaves as it was trained.
STORED_ONLY = ("input.exact_template", "dataset.guess")
LOGGED_NAMES = {"step", "epoch", "loss", "lr", "backbone_lr", "grad_norm", "samples"}

_AS_PUBLISHED = {"standardize": False, "time_embedding": False}
AVSD_STREAMS: dict[str, Any] = {
    "i3d_rgb": {"width": 2048, "token": "<s1>", **_AS_PUBLISHED},
    "i3d_flow": {"width": 2048, "token": "<s0>", **_AS_PUBLISHED},
    "sam": {"width": 512, "token": "<s2>", "timed": False, **_AS_PUBLISHED},
    "vggish": {"width": 128, "token": "<s3>", "row_seconds": 0.48, **_AS_PUBLISHED},
}


class Block(BaseModel):
    """A frozen, validated group of settings."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )


class StreamSettings(Block):
    """One array of rows for each video."""

    width: Annotated[PositiveInt, Scope.DATA]
    """Numbers in a row."""
    token: Annotated[str | None, Scope.DATA] = None
    """The state token; `<name>` if unset."""
    path: Annotated[str | None, Scope.DATA] = None
    """A folder or HDF5 file to look in first. `{features}` stands for `dataset.features`; `*` matches several files."""
    test_path: Annotated[str | None, Scope.DATA] = None
    """The same, for test videos."""
    pattern: Annotated[str, Field(pattern=r"\{video\}"), Scope.DATA] = "{video}"
    """A video's file name (the extension is optional) or HDF5 key, such as `{video}_rgb.npy`."""
    key: Annotated[str | None, Scope.DATA] = None
    """The array to take from a `.npz`, `.pt` or HDF5 group that holds several."""
    columns: Annotated[tuple[NonNegativeInt, PositiveInt] | None, Scope.DATA] = None
    """Take only columns [from, to) of each row."""
    optional: Annotated[bool, Scope.DATA] = False
    """Mask the stream for videos whose file is missing or empty, instead of stopping."""
    timed: Annotated[bool, Scope.DATA] = True
    """Whether the rows follow one another in time, and so can place an answer's evidence."""
    row_seconds: Annotated[Seconds | None, Scope.DATA] = None
    """Seconds from one row to the next, for durations where there is no table."""
    standardize: Annotated[bool, Scope.MODEL] = True
    """Centre and whiten the rows by training statistics, and scale them like tokens. Off for the published streams."""
    time_embedding: Annotated[bool, Scope.MODEL] = True
    """Tell the model when each row of a `timed` stream is. Off for the published streams."""
    dropout: Annotated[float, Field(ge=0, lt=1), Scope.LEARNING] = 0
    """Dropout on the stream's features."""
    projection: Annotated[str, Scope.MODEL] = "linear"
    """The connector to the backbone: `linear`, `mlp`, or the dotted path of [your own](extending.md#a-connector)."""
    projection_options: Annotated[dict[str, Any], Scope.MODEL] = {}
    """Options for that module. `streams.NAME.projection.OPTION = VALUE` sets one."""


class ExtractorSettings(Block):
    """How `avdialog extract` makes the stream of this name, or the transcript."""

    kind: Annotated[ExtractorKind, Scope.ANSWERS]
    """What the model is given. `speech` is for `transcript` alone. `tower` gives a video-language backbone's own
    tokens for the frames, and `audio_tower` those for the sound, if it hears."""
    model: Annotated[str, Scope.ANSWERS] = ""
    """A Hugging Face name or a folder. For a tower, `backbone.name` if unset."""
    seconds: Annotated[Seconds, Field(ge=0.02, le=20), Scope.ANSWERS] = 1
    """About how much of the video a row stands for; not for `objects`, `speech` or a tower."""
    size: Annotated[PositiveInt, Scope.ANSWERS] = 224
    """For `frames`, `differences`, `clips` and `tower`: the side of the square that frames are resized to."""
    frames: Annotated[PositiveInt, Scope.ANSWERS] = 16
    """For `clips`: the frames in one. For `tower`: the frames of a video, evenly spread; with `fps`, the most."""
    fps: Annotated[PositiveFloat | None, Scope.ANSWERS] = None
    """For `tower`: frames a second, up to `frames`."""
    pool: Annotated[PositiveInt, Scope.ANSWERS] = 1
    """For `tower`: average a frame's tokens over squares of this side, which leaves 1 / pool² of them."""
    points: Annotated[int, Field(ge=1, le=32), Scope.ANSWERS] = 8
    """For `objects`: they are looked for at a square grid with this many points on a side."""
    speech_detector: Annotated[str, Scope.ANSWERS] = "openai/whisper-base"
    """For `speech` with a distilled Whisper, such as large-v3-turbo: a whole one, to tell where nobody speaks."""
    batch_size: Annotated[PositiveInt, Scope.NOTHING] = 8
    """Frames, clips, points or windows of sound that are run at once, from one video or several."""
    precision: Annotated[Literal["auto", "float32", "bfloat16", "float16"], Scope.NOTHING] = "auto"
    """`auto` is half precision where the device has it; for a tower, `backbone.dtype` if that is set, and for
    `--pretrained`, `decode.precision`. It changes only rounding."""


class ColumnSettings(Block):
    """Which columns of a table hold what."""

    question: Annotated[str, Scope.DATA] = "question"
    """The question's column. If there is none of this default name, `question_text` or `text`."""
    answer: Annotated[str, Scope.DATA] = "answer"
    """The answer's column. If there is none of this default name, `label` or `correct_answer`."""
    history: Annotated[str | None, Scope.DATA] = None
    """A column of earlier rounds: [question, answer] pairs, or objects with those keys."""
    caption: Annotated[str | None, Scope.DATA] = None
    """The caption's column."""
    video: Annotated[str | None, Scope.DATA] = None
    """The column that names the video; if unset, one such as `video` or `video_id`, and with `""` none."""
    dialog: Annotated[str | None, Scope.DATA] = None
    """Join the rows that share this column's value into one dialog, in their order; `video` is the video's column."""
    messages: Annotated[str | None, Scope.DATA] = None
    """A column of chat messages, in place of a question; if unset, `messages` or `conversations`."""
    options: Annotated[str | tuple[str, ...] | None, Scope.DATA] = None
    """The column of a question's options, or a list with a column for each; if unset, found, and with `""` none."""
    id: Annotated[str | None, Scope.DATA] = None
    """The column of a question's id; if unset, one such as `question_id`, and with `""` the rows' numbers from 0."""
    type: Annotated[str | None, Scope.DATA] = None
    """The column of a question's type; if unset, one such as `type` or `task_type`, and with `""` none."""
    time: Annotated[str | None, Scope.DATA] = None
    """The column of [when a question is asked](dialog.md#time); if unset, one such as `time`, and with `""` none."""
    start: Annotated[str | None, Scope.DATA] = None
    """The column of the start of the stretch that it is about; if unset, one such as `start`, and with `""` none."""
    end: Annotated[str | None, Scope.DATA] = None
    """The same, of its end."""
    sound: Annotated[str | None, Scope.DATA] = None
    """The column of a sound file that goes with the video or picture; if unset, found, and with `""` none."""
    rejected: Annotated[str | None, Scope.DATA] = None
    """For `train.objective = dpo`: the column of a worse answer."""
    span: Annotated[str | None, Scope.DATA] = None
    """For `train.spans`: the column of the seconds that an answer rests on, as `[start, end]` or a list of those."""
    span_start: Annotated[str | None, Scope.DATA] = None
    """The same in two columns: the start's."""
    span_end: Annotated[str | None, Scope.DATA] = None
    """The end's."""

    @model_validator(mode="after")
    def _spans_are_given_one_way(self) -> Self:
        if bool(self.span_start) != bool(self.span_end) or (self.span and self.span_start):
            raise ValueError("name either span, or both span_start and span_end")
        return self


class DatasetSettings(Block):
    """Where dialogs and features are, and how to read them."""

    name: Annotated[Name | None, Scope.SCORES] = None
    """The benchmark's name, for its evaluations' folders and a table's columns."""
    reader: Annotated[str, Scope.DATA] = "avsd"
    """`avsd`, `table`, `nextqa`, `nextqa_choice`, `music_avqa`, `simmc`, `streaming_bench`, `omni_mmi`, `pho_stream`,
    or the dotted path of a function or task."""
    train: Annotated[UserPath | None, Scope.MODEL] = Path("data/raw/train_set4DSTC7-AVSD.json")
    """Training dialogs; null for a dataset that is only tested on."""
    val: Annotated[UserPath | None, Scope.MODEL] = Path("data/raw/valid_set4DSTC7-AVSD.json")
    """Validation dialogs; unused with `holdout`. With neither, nothing is validated."""
    test: Annotated[UserPath | None, Scope.ANSWERS] = None
    """Test dialogs; if unset, the file of the edition that `dstc` picks."""
    test_turns: Annotated[Literal["last", "all"] | None, Scope.ANSWERS] = None
    """Which turns of the dialogs or chats in `test` are asked. If unset, all, unless the file withholds a last answer
    or has a file of references. With `references`, always the last."""
    dstc: Annotated[Literal[7, 8, 10], Scope.ANSWERS] = 7
    """The edition to test on."""
    dstc7: Annotated[UserPath, Scope.ANSWERS] = Path("data/raw/test_set4DSTC7-AVSD.json")
    """DSTC7's test file."""
    dstc8: Annotated[UserPath, Scope.ANSWERS] = Path("data/raw/test_set4DSTC8-AVSD.json")
    """DSTC8's test file."""
    dstc10: Annotated[UserPath, Scope.ANSWERS] = Path("data/raw/test_set4DSTC10-AVSD.json")
    """DSTC10's test file."""
    references: Annotated[UserPath | None, Scope.SCORES] = None
    """The test references; if unset, looked for beside the test file and in `dstc*avsd_eval/data/` there."""
    one_reference: Annotated[bool, Scope.SCORES] = False
    """Score AVSD against one reference for each question, from `lbl_<test file>` beside it, instead of six."""
    extra_references: Annotated[UserPath | None, Scope.SCORES] = None
    """NExT-QA's second test references."""
    durations: Annotated[UserPath | None, Scope.ANSWERS] = None
    """A table of each video's name and seconds, for time spans."""
    features: Annotated[UserPath, Scope.DATA] = Path("data/features")
    """The folder that holds a folder for each stream."""
    transcripts: Annotated[bool, Scope.DATA] = False
    """Let each video's transcript, from `transcript/` in that folder, stand in for its caption, with no summary."""
    streams: Annotated[tuple[str, ...] | None, Scope.DATA] = None
    """The streams that this dataset has, if not all; the others are masked."""
    holdout: Annotated[float, Field(ge=0), Scope.MODEL] = 0
    """Validate on videos held out of the training file: a share if under 1, else a number. No seed changes them."""
    allow_overlap: Annotated[bool, Scope.NOTHING] = False
    """Train and score although splits have [videos in common](training.md#leaks). The signature counts those."""
    max_examples: Annotated[PositiveInt | None, Scope.LEARNING] = None
    """Train on only this many turns, from the first."""
    max_val_examples: Annotated[PositiveInt | None, Scope.MODEL] = None
    """Validate on only this many turns, from the first. That holds for `evaluate --split val` and sweeps too."""
    drop_longer_than: Annotated[PositiveInt | None, Scope.MODEL] = None
    """Leave out training and validation turns whose uncut input has more positions than this."""
    transform: Annotated[str | None, Scope.DATA] = None
    """The dotted path of a function that returns a dialog rewritten, or None to drop it."""
    columns: Annotated[ColumnSettings, Scope.ALL] = ColumnSettings()
    """For the `table` reader. `time`, `start`, `end` and `type` also name the keys of a dialog's turns."""
    answer_style: Annotated[Literal["auto", "text", "letter", "from_0", "from_1"], Scope.MODEL] = "auto"
    """How a table gives the right option: by its text, its letter, or its number."""
    guess: Annotated[bool, Scope.MODEL] = False
    """Only warn of a table that can be read in two ways, and leave options inside its questions."""
    video_pattern: Annotated[str, Field(pattern=r"\{video\}"), Scope.MODEL] = "{video}"
    """A video's name from what a table calls it, such as `{video}_video`."""
    subset: Annotated[str | None, Scope.DATA] = None
    """The subset of a Hugging Face dataset."""
    splits: Annotated[dict[Split, str], Scope.DATA] = {"train": "train", "val": "validation", "test": "test"}
    """What a Hugging Face dataset calls each of our splits."""
    weight: Annotated[PositiveFloat | None, Scope.LEARNING] = None
    """This dataset's part of a mixture, against the others' weights; with no weights, each counts by its size."""
    max_unreadable: Annotated[Share, Scope.DATA] = 0
    """The share of training dialogs that may be unreadable; each of their turns is replaced by another, and logged."""

    @property
    def may_test_all_turns(self) -> bool:
        """Never for DSTC's files and the published program's pickles, whose references are for last turns."""
        has_references = self.references is not None or self.one_reference or self.reader == "turn_pickles"
        return self.test_turns != "last" and self.test is not None and not has_references

    def has_stream(self, name: str) -> bool:
        return self.streams is None or name in self.streams

    def source(self, split: Split) -> Path | None:
        """The file that holds the split's dialogs."""
        if split == "test":
            return self.test or {7: self.dstc7, 8: self.dstc8, 10: self.dstc10}[self.dstc]
        if split == "train" or self.holdout:
            return self.train
        return self.val


class InputSettings(Block):
    """What the model reads."""

    rows: Annotated[PositiveInt, Scope.DATA] = 36
    """The most rows that a stream keeps."""
    alignment: Annotated[Literal["shortest", "per_stream"], Scope.DATA] = "per_stream"
    """With `shortest`, all of a video's streams keep as many rows as its shortest one."""
    history: Annotated[NonNegativeInt | None, Scope.MODEL] = None
    """Earlier rounds to read; null for all."""
    window: Annotated[Seconds | None, Scope.DATA] = None
    """For a question with a [time](dialog.md#time): the seconds before it that the model is given; null for all."""
    caption: Annotated[Literal["cap_sum", "cap", "sum", "none"], Scope.MODEL] = "cap_sum"
    """Which of caption and summary to read."""
    caption_drop_rate: Annotated[Share, Scope.LEARNING] = 0
    """The chance of training on an example without them, drawn anew each time."""
    history_drop_rate: Annotated[Share, Scope.LEARNING] = 0
    """The chance of training on an example without its earlier rounds, drawn anew each time."""
    stream_drop_rate: Annotated[Share, Scope.LEARNING] = 0
    """The chance of training on an example without a stream, drawn anew for each stream each time."""
    shuffle_options: Annotated[bool, Scope.LEARNING] = False
    """Train on lettered options in a new order each time. Not for options that name others by letter."""
    max_length: Annotated[PositiveInt | None, Scope.MODEL] = None
    """Longer inputs lose their oldest rounds, then the caption's tail. If unset, all that the model's context holds."""
    state_tokens: Annotated[bool, Scope.MODEL] = True
    """Give each modality its state token. The mixer needs them."""
    history_token: Annotated[str | None, Scope.MODEL] = "<s4>"
    """The state token of caption and history; null leaves both out of BART's input."""
    question_token: Annotated[str, Scope.MODEL] = "<s5>"
    """The question's state token."""
    exact_template: Annotated[bool, Scope.MODEL] = True
    """Decoder-only models: turn a chat template's thinking off, and tokenise it as one text."""
    one_pass: Annotated[bool | Literal["loose"], Scope.MODEL] = True  # a stored run's `loose` allows other spacing
    """Decoder-only models with `history = null`: train on all of a dialog's answers at once, if the chat template
    writes an answered turn just as it asks for it."""

    @model_validator(mode="before")
    @classmethod
    def _without_pack_length(cls, values: Any) -> Any:
        """Stored runs, and the presets that they resume with, may have it. No padding is computed, whatever it says."""
        if isinstance(values, dict):
            return {name: value for name, value in values.items() if name != "pack_length"}
        return values

    @property
    def reads_caption(self) -> bool:
        return self.caption in ("cap_sum", "cap")

    @property
    def reads_summary(self) -> bool:
        return self.caption in ("cap_sum", "sum")

    def descriptions(self, caption: Text, summary: Text) -> list[Text]:
        """Those of caption and summary that the model reads."""
        return {"cap_sum": [caption, summary], "cap": [caption], "sum": [summary], "none": []}[self.caption]


class LoraSettings(Block):
    """Low-rank adapters in place of training the whole backbone."""

    rank: Annotated[NonNegativeInt, Scope.MODEL] = 0
    """The adapters' rank; 0 trains the whole backbone."""
    alpha: Annotated[PositiveFloat, Scope.MODEL] = 32
    """An adapter's output is scaled by alpha / rank."""
    dropout: Annotated[Share, Scope.LEARNING] = 0
    """Dropout before each adapter."""
    targets: Annotated[tuple[str, ...] | None, Scope.MODEL] = None
    """Names of the layers to adapt; if unset, every linear layer but the output."""


class BackboneSettings(Block):
    """The pretrained language model."""

    name: Annotated[str, Scope.MODEL] = "facebook/bart-large"
    """A Hugging Face name or a folder: BART, T5, any decoder-only model, or a video-language model."""
    family: Annotated[str | None, Scope.MODEL] = None
    """The dotted path of a [family](extending.md#a-backbone) or a [whole model](extending.md#a-whole-model) of your
    own, in place of that one."""
    family_options: Annotated[dict[str, Any], Scope.MODEL] = {}
    """Options for that class. `backbone.family.OPTION = VALUE` sets one."""
    pretrained: Annotated[bool, Scope.MODEL] = True
    """False starts from random weights."""
    config: Annotated[dict[str, Any], Scope.MODEL] = {}
    """Changes to the model's own configuration, such as `dropout`."""
    lora: Annotated[LoraSettings, Scope.ALL] = LoraSettings()
    """Low-rank adapters."""
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], Scope.MODEL] = "auto"
    """The type of [frozen weights](training.md#memory): a LoRA run's backbone, or any that only answers. `auto` is the
    precision that the run trains in; for `--pretrained`, `decode.precision`."""
    quantize: Annotated[Literal["nf4"] | None, Scope.MODEL] = None
    """`nf4` keeps the frozen linear layers in 4 bits, as QLoRA does. It needs the extra `nf4`."""

    @property
    def label(self) -> str:
        """What messages call it."""
        return self.family or self.name


class PluginSettings(Block):
    """A loss, callback, metric or reward of your own. Any other key is an option, which is passed to it by name."""

    model_config = ConfigDict(extra="allow")

    path: Annotated[str, Scope.ALL]
    """Its dotted path, or a built-in reward's name. `losses.NAME = PATH` and the like are short for this."""

    @property
    def options(self) -> dict[str, Any]:
        return self.model_extra or {}


class ModuleSettings(PluginSettings):
    """A module of your own between the backbone's layers. Any other key is an option, which is passed to it by name."""

    layers: Annotated[tuple[int, ...], BeforeValidator(_as_list), Field(min_length=1), Scope.MODEL] = (0,)
    """The layers that it runs after, with the same weights: 0 is the first, and -1 the last."""


class MixerSettings(Block):
    """State tracking and graph learning."""

    kind: Annotated[str, Scope.MODEL] = "mst"
    """`mst`, `knn` (no learned graphs), `none`, or the dotted path of your own class."""
    every: Annotated[PositiveInt, Scope.MODEL] = 4
    """Run before every N-th layer, from the first, and before the last."""
    selector: Annotated[str, Scope.MODEL] = "attention"
    """How nodes are chosen: `attention`, or the dotted path of your own function."""
    top_k: Annotated[PositiveInt, Scope.MODEL] = 10
    """Nodes for each modality."""
    neighbours: Annotated[PositiveInt, Scope.MODEL] = 4
    """Neighbours of a node in the initial graph, itself included."""
    stages: Annotated[Literal["both", "local", "global"], Scope.MODEL] = "both"
    """Which graphs are learned: each modality's, the one over all, or both."""
    random_graphs: Annotated[bool, Scope.MODEL] = False
    """Replace each learner by noise."""
    conditioning: Annotated[bool, Scope.MODEL] = False
    """Multi-modal conditioning: a local graph is the mean of what all modalities' networks give."""
    learner_heads: Annotated[PositiveInt, Scope.MODEL] = 8
    """Heads of a graph learner."""
    gnn: Annotated[str, Scope.MODEL] = "appnp"
    """`appnp`, `gcn`, `gat`, `sage`, or the dotted path of your own class."""
    gnn_steps: Annotated[PositiveInt, Scope.MODEL] = 2
    """APPNP's propagation steps, K."""
    teleport: Annotated[Share, Scope.MODEL] = 0.1
    """The share of its first state that APPNP restores at each step."""
    mlp_layers: Annotated[Literal[1, 2], Scope.MODEL] = 1
    """Layers of the prior's MLP."""
    dropout: Annotated[float, Field(ge=0, lt=1), Scope.LEARNING] = 0.1
    """Dropout in the GNNs and MLPs."""
    initial_ratio: Annotated[Share, Scope.MODEL] = 0.5
    """r: the initial graph's share of a posterior's graphs."""
    second_ratio: Annotated[Share, Scope.MODEL] = 0.5
    """s: the second learner's share of a network's graph."""
    keep: Annotated[Share, Scope.MODEL] = 0.9
    """The share of a hidden state that write-back keeps."""
    kind_options: Annotated[dict[str, Any], Scope.MODEL] = {}
    """Options for your own mixer. `mixer.kind.OPTION = VALUE` sets one."""
    selector_options: Annotated[dict[str, Any], Scope.MODEL] = {}
    """The same, for your own selector."""
    gnn_options: Annotated[dict[str, Any], Scope.MODEL] = {}
    """The same, for your own GNN."""


class OptimSettings(Block):
    """The optimiser and its schedule."""

    optimizer: Annotated[str, Scope.LEARNING] = "adamw"
    """`adamw`, or the dotted path of a class such as `torch.optim.SGD`."""
    optimizer_options: Annotated[dict[str, Any], Scope.LEARNING] = {}
    """Options for that class. `optim.optimizer.OPTION = VALUE` sets one."""
    betas: Annotated[tuple[Share, Share], Scope.LEARNING] = (0.9, 0.999)
    """AdamW's decay rates of its two moments."""
    eps: Annotated[PositiveFloat, Scope.LEARNING] = 1e-8
    """AdamW's epsilon."""
    schedule: Annotated[Schedule, Scope.LEARNING] = "linear"
    """The `transformers` schedule of the learning rates."""
    schedule_options: Annotated[dict[str, Any], Scope.LEARNING] = {}
    """Its options, such as `num_cycles` or `power`."""
    backbone_lr: Annotated[NonNegativeFloat, Scope.LEARNING] = 1e-5
    """The peak learning rate of the backbone and its embeddings."""
    lr: Annotated[NonNegativeFloat, Scope.LEARNING] = 1e-4
    """The peak learning rate of the mixer, the projections and LoRA."""
    min_lr: Annotated[NonNegativeFloat, Scope.LEARNING] = 0
    """The learning rate that the decay ends at."""
    warmup: Annotated[Share, Scope.LEARNING] = 0.1
    """The share of the steps that warm up."""
    weight_decay: Annotated[NonNegativeFloat, Scope.LEARNING] = 0.01
    """Weight decay, on all but norms and biases."""
    clip_value: Annotated[NonNegativeFloat, Scope.LEARNING] = 1
    """Clip each gradient entry to this; 0 for no clipping."""
    clip_norm: Annotated[NonNegativeFloat, Scope.LEARNING] = 0
    """Before that, scale the whole gradient down to this norm; 0 for no clipping."""


class TrainSettings(Block):
    """The training loop."""

    objective: Annotated[str, Scope.LEARNING] = "supervised"
    """What a step [trains on](objectives.md): `supervised` for the dialogs' own answers, `grpo` for rewards, `dpo` for
    preferences, or the dotted path of your own class."""
    objective_options: Annotated[dict[str, Any], Scope.LEARNING] = {}
    """Options for your own objective. `train.objective.OPTION = VALUE` sets one."""
    spans: Annotated[bool, Scope.MODEL] = False
    """Learn each answer's [time span](objectives.md#time-spans), instead of reading it from attention."""
    span_shift: Annotated[float, Field(ge=0, le=0.5), Scope.LEARNING] = 0.2
    """Train the head for spans on videos that are moved at random by up to this share of their length."""
    epochs: Annotated[PositiveInt, Scope.LEARNING] = 12
    """Passes over the training data."""
    max_steps: Annotated[PositiveInt | None, Scope.LEARNING] = None
    """End after this many optimiser steps, if that is sooner; the schedule shrinks to fit."""
    effective_batch: Annotated[PositiveInt | None, Scope.LEARNING] = None
    """Examples in an optimiser step, on any number of devices."""
    batch_size: Annotated[PositiveInt | Literal["auto"] | None, Scope.BATCHES] = None
    """The most examples that a process runs at once, or `auto` for as many as fit. If unset: `auto`, or 16 on a CPU."""
    accumulation: Annotated[PositiveInt | None, Scope.BATCHES] = None
    """Batches that each process runs in a step; the other way to set the effective batch. `auto` counts as 16."""
    precision: Annotated[Literal["auto", "float32", "bfloat16", "float16", "float64"], Scope.LEARNING] = "auto"
    """`auto` is bfloat16 where the hardware has it, float16 on older GPUs, and else float32."""
    parallel: Annotated[Literal["ddp", "fsdp"], Scope.NOTHING] = "ddp"
    """With several processes: a copy of the model in each, or a shard."""
    checkpoint_activations: Annotated[bool | Literal["auto"], Scope.NOTHING] = "auto"
    """Compute each layer again in the backward pass, to save memory. `auto` does so once the smallest allowed batch
    does not fit, and always under FSDP."""
    deterministic: Annotated[bool, Scope.LEARNING] = False
    """On a GPU, use only kernels that repeat to the last bit, as a CPU's do. They are slower."""
    compile: Annotated[bool, Scope.NOTHING] = False
    """Run the backbone's layers and the mixer through `torch.compile`, with batches rounded up to a few sizes."""
    cuda_graphs: Annotated[bool, Scope.NOTHING] = False
    """With `compile`, replay the compiled kernels as CUDA graphs."""
    workers: Annotated[NonNegativeInt, Scope.NOTHING] = 0
    """Processes that prepare batches ahead. A GPU has a thread for that without any."""
    log_every: Annotated[PositiveInt, Scope.NOTHING] = 10
    """Steps between writing the metrics, which until then stay on the device. Every step gets its line."""
    save_every: Annotated[PositiveInt, Scope.NOTHING] = 500
    """Steps between checkpoints to resume from."""
    keep_epochs: Annotated[NonNegativeInt, Scope.LEARNING] = 0
    """Keep the weights of this many last epochs, to average."""
    select_by: Annotated[str | None, Scope.LEARNING] = None
    """What picks the best checkpoint: `gen_loss`, a score of the task such as `CIDEr`, or a name under `metrics`. If
    unset, supervised training goes by `gen_loss`, and any other objective keeps its last checkpoint."""
    validate_every: Annotated[PositiveInt | None, Scope.LEARNING] = None
    """Validate every N steps, and not only after each epoch."""
    patience: Annotated[PositiveInt | None, Scope.LEARNING] = None
    """Stop early, after this many validations in a row that are no better than the best."""
    samples: Annotated[NonNegativeInt, Scope.NOTHING] = 3
    """Validation questions that are answered at each validation. An answer is printed when it changes."""
    label_smoothing: Annotated[float, Field(ge=0, lt=1), Scope.LEARNING] = 0
    """Label smoothing of the training loss. Validation's is never smoothed."""
    freeze: Annotated[tuple[str, ...], Scope.LEARNING] = ()
    """Patterns of the weights that do not train, such as `backbone.model.encoder` or `*.fc1.*`."""
    freeze_steps: Annotated[PositiveInt | None, Scope.LEARNING] = None
    """Freeze them only for this many steps."""
    init_from: Annotated[UserPath | None, Scope.LEARNING] = None
    """A run whose best weights to start from; weights that it lacks are listed."""
    init_checkpoint: Annotated[str | None, Scope.LEARNING] = None
    """That run's checkpoint, if not its best."""

    @property
    def fixed_batch_size(self) -> int:
        """The batch size wherever it is not fitted to the device."""
        return self.batch_size if isinstance(self.batch_size, int) else DEFAULT_BATCH_SIZE

    @property
    def criterion(self) -> str | None:
        """What picks the best checkpoint, if anything does. Other objectives raise `gen_loss` as they succeed."""
        if self.select_by is None and self.objective == "supervised":
            return GENERATION_LOSS
        return self.select_by

    @property
    def selects_by_score(self) -> bool:
        """Whether the best checkpoint has the highest score, which takes decoding, and not the lowest loss."""
        return self.criterion not in (None, GENERATION_LOSS)


class GrpoSettings(Block):
    """For `train.objective = grpo`."""

    group_size: Annotated[int, Field(ge=2, le=256), Scope.LEARNING] = 8
    """Answers that are sampled for each question, of up to `decode.max_length` tokens."""
    temperature: Annotated[PositiveFloat, Scope.LEARNING] = 1
    """Divides the logits, in sampling and in the loss."""
    beta: Annotated[NonNegativeFloat, Scope.LEARNING] = 0.04
    """The weight of the KL divergence from the starting model. With 0, that model is never run."""
    scale_rewards: Annotated[bool, Scope.LEARNING] = True
    """Divide advantages by the standard deviation of their group's rewards."""


class DpoSettings(Block):
    """For `train.objective = dpo`."""

    beta: Annotated[PositiveFloat, Scope.LEARNING] = 0.1
    """Multiplies the margin. A higher one keeps the model nearer to its start."""
    swap: Annotated[tuple[str, ...] | None, Scope.LEARNING] = None
    """With no rejected answer, one of these streams is drawn and taken from another video. All if unset."""
    supervised_weight: Annotated[NonNegativeFloat, Scope.LEARNING] = 0
    """The weight of the right answers' cross-entropy, which keeps them from growing unlikely too."""


class DecodeSettings(Block):
    """How answers are generated."""

    method: Annotated[Literal["beam", "sample", "consensus", "choose"], Scope.MODEL] = "beam"
    """Beam search, one sample, the candidate that agrees best with many samples, or the likeliest training answer."""
    choices: Annotated[Choices | None, Scope.MODEL] = None
    """[Multiple choice](benchmarks.md#multiple-choice), in training too: `letter`, `circular` or `likelihood`. If
    unset, `letter` for tables, and `likelihood` for other readers if the model can give one."""
    history: Annotated[History, Scope.MODEL] = "gold"
    """Whose answers the earlier rounds have: the dataset's, as the official protocols have it, or [the model's
    own](dialog.md#own-history)."""
    per_token: Annotated[bool, Scope.MODEL] = False
    """In choosing, among options too: compare the mean log-probability of the tokens, and not their sum."""
    batch_size: Annotated[PositiveInt | Literal["auto"], Scope.NOTHING] = "auto"
    """Questions answered together. `auto` starts at 256 on a GPU and 32 on a CPU, and halves if memory runs out."""
    precision: Annotated[Literal["float32", "bfloat16"], Scope.MODEL] = "float32"
    """bfloat16 is faster where the hardware has it, and changes some answers."""
    beams: Annotated[PositiveInt, Scope.MODEL] = 1
    """Live hypotheses in beam search. One is greedy decoding."""
    max_length: Annotated[Annotated[int, Field(ge=2, le=65536)] | None, Scope.MODEL] = None
    """The most tokens in an answer, with its end token. If unset, [room to spare](model.md#decoding)."""
    thinking: Annotated[bool, Scope.ANSWERS] = False
    """Let a pretrained or served model reason before it answers. The reasoning is never scored."""
    min_length: Annotated[NonNegativeInt, Scope.MODEL] = 1
    """The fewest tokens in an answer, without it."""
    length_reward: Annotated[float, Scope.MODEL] = 0
    """With 0, beam search is that of `transformers`. Any other value asks for the published program's search, which
    adds it to a hypothesis's log-probability for each token."""
    samples: Annotated[int, Field(ge=1, le=4096), Scope.MODEL] = 64
    """Samples that consensus draws."""
    temperature: Annotated[PositiveFloat, Scope.MODEL] = 1
    """Sampling: divides the log-probabilities."""
    epsilon: Annotated[Share, Scope.MODEL] = 0.02
    """Sampling: tokens less likely than this are never drawn, unless none is likelier."""
    metric: Annotated[Literal["CIDEr", "Bleu_4", "ROUGE_L"], Scope.MODEL] = "CIDEr"
    """What consensus measures agreement by."""
    span_threshold: Annotated[PositiveFloat, Scope.MODEL] = 0.8
    """An answer's time span covers where its attention is above this many times the mean. It has not been tuned on
    real features."""

    @property
    def fixed_batch_size(self) -> int:
        """The batch size wherever a GPU's memory does not decide it."""
        return self.batch_size if isinstance(self.batch_size, int) else DEFAULT_DECODE_BATCH_SIZE

    @property
    def most_tokens(self) -> int:
        return self.max_length or ANSWER_ROOM

    @property
    def needs_training_answers(self) -> bool:
        """As the closed set to choose from, or for the n-gram weights of consensus by CIDEr."""
        return self.method == "choose" or (self.method == "consensus" and self.metric == "CIDEr")

    @model_validator(mode="after")
    def _lengths_leave_room(self) -> Self:
        if self.min_length >= self.most_tokens:
            raise ValueError("min_length must be less than max_length")
        return self


class ServerSettings(Block):
    """How a model behind a server is asked, whether it answers or judges."""

    request: Annotated[dict[str, Any], Scope.ANSWERS] = {}
    """With `--url`: more fields for each request, such as `reasoning_effort`; null leaves one of ours out."""
    key_variable: Annotated[Name | None, Scope.NOTHING] = None
    """With `--url`: the environment variable that holds the server's key. If unset, `OPENAI_API_KEY` goes to OpenAI,
    to `OPENAI_BASE_URL` and to this machine, and no key to any other server."""
    requests: Annotated[int, Field(ge=1, le=256), Scope.NOTHING] = 8
    """With `--url`: how many run side by side."""
    timeout: Annotated[Seconds, Scope.NOTHING] = 120
    """With `--url`: how long to wait for a reply."""
    retries: Annotated[NonNegativeInt, Scope.NOTHING] = 5
    """With `--url`: how often a request is tried again after a time-out, a rate limit or a server's error."""


class PretrainedSettings(ServerSettings):
    """What a video-language model is given, and how a served one is asked."""

    frames: Annotated[NonNegativeInt, Scope.ANSWERS] = 4
    """For `--pretrained`: frames, spread evenly over the video; with `fps`, the most. With 0 the model is blind."""
    fps: Annotated[PositiveFloat | None, Scope.ANSWERS] = None
    """For `--pretrained`: frames a second, up to `frames`."""
    sound: Annotated[Hearing, Scope.ANSWERS] = "audio"
    """For `--pretrained`: the sound itself, its transcript, or nothing. A local model that cannot hear gets the
    transcript in place of the sound."""
    instruction: Annotated[str, Scope.MODEL] = DEFAULT_INSTRUCTION
    """What it is told after the frames, both untrained and as a backbone."""
    ask_for_form: Annotated[bool, Scope.MODEL] = True
    """Where a benchmark wants yes or no, or a few words, say so after the question; in training too."""
    frame_size: Annotated[PositiveInt, Scope.ANSWERS] = 768
    """With `--url`: frames with a longer side are scaled down to this."""
    skip_unanswered: Annotated[bool, Scope.NOTHING] = False
    """With `--url`: score without the questions that the server keeps failing on, and say so in the signature."""


class WandbSettings(Block):
    """Weights & Biases."""

    mode: Annotated[Literal["offline", "online", "disabled"], Scope.NOTHING] = "offline"
    """`online` needs a key in `WANDB_API_KEY`, or an earlier `wandb login`."""
    project: Annotated[str, Scope.NOTHING] = "avdialog"
    """The project's name."""


class Settings(Block):
    """All settings."""

    seed: Annotated[int, Field(ge=0, lt=2**32), Scope.MODEL] = 54
    """Seeds new weights, the order of examples, dropout and sampling."""
    cpu: Annotated[bool, Scope.NOTHING] = False
    """Use the CPU even where there is a GPU."""
    cpu_speedups: Annotated[bool, Scope.LEARNING] = True
    """While training or answering on a CPU, use [faster kernels](performance.md#cpu-speed-ups) than torch's own."""
    processed: Annotated[UserPath, Scope.NOTHING] = Path("processed/avsd")
    """Where stores are written."""
    runs: Annotated[UserPath, Scope.NOTHING] = Path("models")
    """Where runs are written."""
    loss_weights: Annotated[dict[str, NonNegativeFloat], Scope.LEARNING] = LOSS_WEIGHTS
    """The weight of each named loss; 1 for one that is not listed."""
    modules: Annotated[dict[Name, ModuleSettings], Scope.MODEL] = {}
    """[Your own modules](extending.md#a-module) between the backbone's layers, by name; null removes one."""
    losses: Annotated[dict[Name, PluginSettings], Scope.LEARNING] = {}
    """Your own losses, by name; null removes one."""
    callbacks: Annotated[dict[Name, PluginSettings], Scope.LEARNING] = {}
    """Your own callbacks, by name; null removes one."""
    metrics: Annotated[dict[Name, PluginSettings], Scope.LEARNING | Scope.SCORES] = {}
    """Your own metrics, by name; null removes one."""
    rewards: Annotated[dict[Name, PluginSettings], Scope.LEARNING] = {}
    """For `grpo`, by name: `CIDEr`, `ROUGE_L`, `Exact`, `Accuracy`, `Correct`, `IoU`, or a metric's dotted path."""
    reward_weights: Annotated[dict[str, float], Scope.LEARNING] = {}
    """The weight of each named reward; 1 for one that is not listed. null removes one."""
    dataset: Annotated[DatasetSettings, Scope.ALL] = DatasetSettings()
    """The dataset to train, validate and test on."""
    mixture: Annotated[dict[str, DatasetSettings], Scope.STORE | Scope.LEARNING] = {}
    """More datasets to train and validate on, by name. Each has the settings of `dataset`, with no default files."""
    streams: Annotated[dict[Name, StreamSettings], Scope.ALL] = {}
    """The streams in the order that they are read, by name; null removes one, or all."""
    extract: Annotated[dict[Name, ExtractorSettings], Scope.ALL] = {}
    """Extractors, by the name of what they make; null removes one."""
    input: Annotated[InputSettings, Scope.ALL] = InputSettings()
    backbone: Annotated[BackboneSettings, Scope.ALL] = BackboneSettings()
    mixer: Annotated[MixerSettings, Scope.ALL] = MixerSettings()
    optim: Annotated[OptimSettings, Scope.ALL] = OptimSettings()
    train: Annotated[TrainSettings, Scope.ALL] = TrainSettings()
    grpo: Annotated[GrpoSettings, Scope.ALL] = GrpoSettings()
    dpo: Annotated[DpoSettings, Scope.ALL] = DpoSettings()
    decode: Annotated[DecodeSettings, Scope.ALL] = DecodeSettings()
    pretrained: Annotated[PretrainedSettings, Scope.ALL] = PretrainedSettings()
    wandb: Annotated[WandbSettings, Scope.NOTHING] = WandbSettings()

    @property
    def datasets(self) -> dict[str, DatasetSettings]:
        return {"dataset": self.dataset, **self.mixture}

    @property
    def extractors(self) -> dict[str, ExtractorSettings]:
        """`extract`, with the backbone's name and type for a tower that has none of its own."""
        extractors = {}
        for name, extractor in self.extract.items():
            changes = {"model": extractor.model or self.backbone.name}
            if extractor.kind in TOWERS and extractor.precision == "auto":
                changes["precision"] = self.backbone.dtype
            extractors[name] = extractor.model_copy(update=changes)
        return extractors

    @property
    def video_stream(self) -> str | None:
        """The stream of a video-language backbone's own tokens."""
        return self._stream_of_kind("tower")

    @property
    def audio_stream(self) -> str | None:
        """The stream of a backbone's own tokens for sound."""
        return self._stream_of_kind("audio_tower")

    @property
    def native_streams(self) -> list[str]:
        """The streams that the backbone's own towers make."""
        return [name for name in (self.video_stream, self.audio_stream) if name]

    def _stream_of_kind(self, kind: ExtractorKind) -> str | None:
        for name in self.streams:
            if name in self.extract and self.extract[name].kind == kind:
                return name
        return None

    @property
    def stream_tokens(self) -> list[str]:
        return [stream.token or f"<{name}>" for name, stream in self.streams.items()]

    @property
    def state_tokens(self) -> list[str]:
        text_tokens = [self.input.history_token, self.input.question_token]
        return self.stream_tokens + [token for token in text_tokens if token]

    def stored_only_values(self) -> set[str]:
        """Those of its values that a stored run may have, and that nobody may choose."""
        values = {f"{name}.guess = true" for name, dataset in self.datasets.items() if dataset.guess}
        if not self.input.exact_template:
            values.add("input.exact_template = false")
        if self.input.one_pass == "loose":
            values.add("input.one_pass = loose")
        return values

    def named_code(self) -> dict[str, str]:
        """The settings that name code to import, with their dotted paths."""
        named: dict[str, str | None] = {
            "backbone.family": self.backbone.family,
            "mixer.kind": self.mixer.kind,
            "mixer.selector": self.mixer.selector,
            "mixer.gnn": self.mixer.gnn,
            "optim.optimizer": self.optim.optimizer,
            "train.objective": self.train.objective,
        }
        for name, dataset in self.datasets.items():
            named[f"{name}.reader"] = dataset.reader
            named[f"{name}.transform"] = dataset.transform
        for name, stream in self.streams.items():
            named[f"streams.{name}.projection"] = stream.projection
        for section in PLUGIN_SECTIONS:
            for name, plugin in getattr(self, section).items():
                named[f"{section}.{name}"] = plugin.path
        # A built-in part, such as `appnp`, has no dot or colon in its name.
        return {setting: path for setting, path in named.items() if path and re.search("[.:]", path)}

    def code_that_sees_batches(self) -> list[str]:
        """The settings that name code which could compare a batch's examples. No built-in part does."""
        return [name for name in self.named_code() if name.startswith((*MODEL_CODE, "losses.", "train.objective"))]

    @model_validator(mode="after")
    def _check_modalities(self) -> Self:
        if self.mixer.kind != "none" and not self.input.state_tokens:
            raise ValueError("the mixer needs input.state_tokens; set mixer.kind=none to go without")
        if len(set(self.state_tokens)) < len(self.state_tokens):
            raise ValueError(f"two modalities share a state token: {', '.join(self.state_tokens)}")
        for name in self.streams:
            if name in ("history", "question", "caption", "streams", "transcript"):
                raise ValueError(f"a stream cannot be named {name}")
        return self

    @model_validator(mode="after")
    def _check_extractors(self) -> Self:
        for name, extractor in self.extract.items():
            if (name == "transcript") != (extractor.kind == "speech"):
                raise ValueError("extract.transcript, and no other extractor, must have kind = speech")
            if not extractor.model and extractor.kind not in TOWERS:
                raise ValueError(f"extract.{name} needs a model")
        for kind in TOWERS:
            if sum(extractor.kind == kind for extractor in self.extract.values()) > 1:
                raise ValueError(f"only one extractor can have kind = {kind}")
        return self

    @model_validator(mode="after")
    def _check_datasets(self) -> Self:
        if "dataset" in self.mixture:
            raise ValueError("a dataset in the mixture cannot be named dataset")
        for name, dataset in self.datasets.items():
            for stream in dataset.streams or ():
                if stream not in self.streams:
                    raise ValueError(f"{name}.streams names {stream}, which is not in streams")
            if dataset.transcripts and not self.input.reads_caption:
                raise ValueError(
                    f"a transcript stands in for the caption, which input.caption = {self.input.caption} skips"
                )
        if len({dataset.weight is None for dataset in self.datasets.values()}) > 1:
            raise ValueError("give a weight to dataset and to every dataset in the mixture, or to none")
        return self

    @model_validator(mode="after")
    def _check_training(self) -> Self:
        needs = {"cuda_graphs": "compile", "freeze_steps": "freeze", "init_checkpoint": "init_from"}
        for setting, needed in needs.items():
            if getattr(self.train, setting) and not getattr(self.train, needed):
                raise ValueError(f"train.{setting} needs train.{needed}")
        for name in self.dpo.swap or ():
            if name not in self.streams:
                raise ValueError(f"dpo.swap names {name}, which is not in streams")
        if self.train.spans and SPAN_LOSS in self.losses:
            raise ValueError(f"with train.spans, a loss cannot be named {SPAN_LOSS}")
        if self.backbone.quantize and not self.backbone.pretrained:
            raise ValueError("backbone.quantize needs backbone.pretrained")
        for name in self.losses:
            if name in LOSS_WEIGHTS or name in LOGGED_NAMES:
                raise ValueError(f"a loss cannot be named {name}")
        for name in self.metrics:
            if name in LOSS_WEIGHTS or name in self.losses:
                raise ValueError(f"a metric cannot be named like the loss {name}")
        return self

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """How a notebook shows them: as a nested dictionary, and not in one long line."""
        printer.pretty(self.model_dump(mode="json"))
