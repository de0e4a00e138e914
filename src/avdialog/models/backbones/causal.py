"""A decoder-only model with Llama's structure as the backbone.

The mixer's modalities are the streams and the caption, which all come before the dialog, so no answer can reach an
earlier position through it.
"""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, DynamicCache

from avdialog.config.settings import Settings
from avdialog.data.batch import IGNORED, Batch, Example
from avdialog.data.layout import Layout, share_of_prompt
from avdialog.data.packing import Packing, pack, take
from avdialog.data.vocabulary import TokenDialog, Vocabulary
from avdialog.errors import UserError
from avdialog.models.attention import FlatMask, TreeDecoder, Watch, additive_mask
from avdialog.models.modules import Reader, after_layers
from avdialog.models.mst_mixer import MixerModel
from avdialog.models.outputs import Encoded

log = logging.getLogger(__name__)


SLOT = re.compile(r"@@(\d+)@@")
ROLES = ("user", "assistant")
# For a model with no chat template. An utterance starts a line, as it is tokenised with no space before it.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{% if message.role == 'user' %}Question:\n{{ message.content }}\nAnswer:\n"
    "{% else %}{{ message.content }}{{ eos_token or sep_token }}{% endif %}{% endfor %}"
)


class ChatLayout(Layout):
    """A decoder-only model's input: `[start] rows <s1> rows <s0> … caption <s4> chat`, as attention looks back.

    The template is rendered around numbered slots, and the utterances' ids take their places, so users' text never
    passes through it. The label at a position is the token that comes next.
    """

    def __init__(self, settings: Settings, vocabulary: Vocabulary, config: Any = None) -> None:
        super().__init__(settings, vocabulary, config)
        tokenizer = vocabulary.tokenizer
        if not tokenizer.chat_template:
            if not (tokenizer.eos_token or tokenizer.sep_token):
                raise UserError(f"The tokenizer of {settings.backbone.name} has no token that could end an answer.")
            tokenizer.chat_template = PLAIN_TEMPLATE
        self.modalities = [*settings.streams, "caption"]
        self.caption_state = self.state(self.input.history_token or self.input.question_token)
        self._prompts: dict[int, list[list[int] | int]] = {}

        # Mistral's tokenizer puts a space in front of any text, which must not happen to each piece of the template.
        self.adds_space = self.input.exact_template and tokenizer.tokenize("a")[0].startswith("▁")
        self.end_id = self._end_of_answer()
        self.start = self._start_ids()  # the model expects its start token first, so the streams go after it

        self.one_pass = bool(self.input.one_pass) and self.input.history is None
        if self.one_pass and not all(self._only_appends(rounds) for rounds in range(3)):
            log.info("The chat template of %s rewrites earlier turns: training turn by turn.", settings.backbone.name)
            self.one_pass = False

    def arrange(
        self, dialog: TokenDialog, first: int, turns: Sequence[int], streams: list[np.ndarray], caption: list[int]
    ) -> tuple[Example, int]:
        ids = list(self.start)
        modalities = []
        contents = [[self.placeholder_id] * len(rows) for rows in streams] + [caption]
        for content, state in zip(contents, [*self.stream_states, self.caption_state], strict=True):
            modalities.append((len(ids) + len(content), len(ids), len(content)))
            ids += content + state

        _, caption_start, _ = modalities[-1]
        texts = [(caption_start, caption_start + len(caption))]
        answer_starts = {}
        last_answer = 2 * (turns[-1] - first) + 1
        for piece in [*self._prompt(turns[-1] - first), last_answer]:
            if isinstance(piece, list):
                ids += piece
                continue
            rounds, is_answer = divmod(piece, 2)  # utterances alternate: question, answer, question
            turn = first + rounds
            if is_answer:
                answer_starts[turn] = len(ids)
            utterance = (dialog.answers if is_answer else dialog.questions)[turn] or []
            texts.append((len(ids), len(ids) + len(utterance)))
            ids += utterance

        labels = [IGNORED] * len(ids)
        for turn in turns:
            answer = dialog.answers[turn]
            if answer is not None:
                start = answer_starts[turn]
                labels[start - 1 : start + len(answer)] = [*answer, self.end_id]
        return Example(ids, labels, modalities, streams, texts=texts), answer_starts[turns[-1]]

    def with_answers(self, prompt: Example, answers: Sequence[list[int]]) -> Example:
        """The answers follow one another. Each begins with the prompt's last token, which predicts its first."""
        shared = len(prompt.ids) - 1
        ids = prompt.ids[:shared]
        for answer in answers:
            ids = [*ids, prompt.ids[-1], *answer[:-1]]
        offsets = np.concatenate([np.arange(len(answer)) for answer in answers])
        rotary = prompt.rotary
        if rotary is not None:
            rotary = np.concatenate([rotary[:, :shared], rotary[:, shared:] + offsets], 1)
        alone = super().with_answers(prompt, answers)
        assert alone.branches is not None
        return replace(
            prompt,
            ids=ids,
            labels=[IGNORED] * shared + alone.labels,
            branches=np.pad(alone.branches, (shared, 0)),
            positions=np.concatenate([np.arange(shared), shared + offsets]),
            rotary=rotary,
            noise=None if prompt.noise is None else np.pad(prompt.noise[:shared], (0, len(offsets))),
        )

    def room_for_prompt(self) -> int:
        return share_of_prompt(self.positions)

    def room_for_answer(self, prompt: Example) -> int:
        return self.positions - len(prompt.ids) + 1  # the end token is predicted, and takes no position

    def template_end(self) -> str:
        return SLOT.split(self._render(1))[-1]

    def _prompt(self, rounds: int) -> list[list[int] | int]:
        """The template's ids, and each utterance's number, for a question after so many rounds."""
        if rounds not in self._prompts:
            opening, *rest = SLOT.split(self._render(2 * rounds + 1))
            if self.adds_space:  # the utterance that follows a piece brings its own space
                opening = opening.removesuffix(" ")
                rest = [part.removesuffix(" ") for part in rest]
            pieces: list[list[int] | int] = [self._ids(opening)[len(self.start) :]]
            for number, text in zip(rest[::2], rest[1::2], strict=True):
                pieces += [int(number), self._ids_after_a_word(text)]
            self._prompts[rounds] = pieces
        return self._prompts[rounds]

    def _ids_after_a_word(self, text: str) -> list[int]:
        """The ids of a piece of the template that follows an utterance.

        Alone, Mistral's tokenizer reads "." as " .". So it is given "a.", and the id of "a" is then dropped.
        """
        if not self.adds_space:
            return self._ids(text)
        return self._ids("a" + text)[len(self._ids("a")) :]

    def _end_of_answer(self) -> int:
        """The first special token that the template writes after an answer."""
        tokenizer = self.vocabulary.tokenizer
        special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        closing = SLOT.split(self._render(2))[-1]
        for token in self._ids(closing):
            if token in special:
                return token
        return tokenizer.eos_token_id

    def _start_ids(self) -> list[int]:
        """The start token, if the template begins with it and does not repeat it for each turn."""
        tokenizer = self.vocabulary.tokenizer
        text = self._render(3)
        if not (tokenizer.bos_token and text.startswith(tokenizer.bos_token)):
            return []
        is_plain = tokenizer.chat_template == PLAIN_TEMPLATE  # in which GPT-2's start token also ends each answer
        return [tokenizer.bos_token_id] if is_plain or text.count(tokenizer.bos_token) == 1 else []

    def _only_appends(self, rounds: int) -> bool:
        """Whether one more round leaves the earlier prompt as it was, so that one pass can train on both."""
        shorter = self._prompt(rounds)
        longer = self._prompt(rounds + 1)
        return longer[: len(shorter) + 1] == [*shorter, 2 * rounds + 1]

    def _content(self, number: int) -> Any:
        """What the template is given in place of an utterance."""
        return f"@@{number}@@"

    def _render(self, utterances: int) -> str:
        """The template's text around so many numbered slots."""
        messages = [{"role": ROLES[number % 2], "content": self._content(number)} for number in range(utterances)]
        return self.vocabulary.tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=utterances % 2 == 1,
            # Some templates print today's date, which would make a run's input change overnight.
            strftime_now=lambda _: "1 Jan 2025",
            enable_thinking=self.settings.decode.thinking or not self.input.exact_template,
        )

    def _ids(self, text: str) -> list[int]:
        return self.vocabulary.tokenizer.encode(text, add_special_tokens=False)


class CausalModel(MixerModel):
    """MST-MIXER on Llama, Mistral or Qwen."""

    model_types: ClassVar[tuple[str, ...]] = ("llama", "mistral", "qwen2", "qwen3")
    auto_class: ClassVar[Any] = AutoModelForCausalLM
    layout_class: ClassVar[type[Layout]] = ChatLayout

    @property
    def text_model(self) -> Any:
        """The language model, without its output layer."""
        return self.backbone.model

    @property
    def layers(self) -> nn.ModuleList:
        return self.text_model.layers

    def prepare(self, embeddings: Tensor, batch: Batch, cache: Any) -> tuple[Tensor, dict[str, Any]]:
        positions = batch.positions if batch.rotary is None else batch.rotary
        flat_positions = positions.flatten(-2)[..., None, batch.inputs.places]
        return embeddings, {
            "attention_mask": FlatMask.causal(batch.inputs, batch.branches, embeddings.dtype),
            "position_embeddings": self.text_model.rotary_emb(embeddings, flat_positions),
            "cache": cache,
        }

    def answer_states(self, batch: Batch, trace: bool) -> tuple[Tensor, Encoded]:
        encoded = self.encode(batch, trace=trace)
        return self.text_model.norm(take(encoded.hidden, batch.label_slots)), encoded

    def start(self, batch: Batch) -> "CausalDecoder":
        cache = DynamicCache()
        reader = self.inserted.reader(batch.sequences())
        hidden = self.encode(batch, with_losses=False, cache=cache, reader=reader).hidden
        return CausalDecoder(self, batch, hidden, cache, batch.inputs, reader)

    def start_after(self, prefixes: list[Tensor], batch: Batch, watch: Watch | None = None) -> "CausalDecoder":
        """`start` for text that follows some keys and values, each [positions, layers, 2, heads, d].

        The mixer is done by then.
        """
        cache = DynamicCache()
        known = torch.cat(prefixes)
        for index, (keys, values) in enumerate(known.permute(1, 2, 3, 0, 4)):
            cache.update(keys[None], values[None], index)

        # The layers append their keys to the cache, so an example's are its prefix's, and then its own.
        earlier = pack([len(prefix) for prefix in prefixes])
        is_earlier = earlier.mask.to(self.device)
        rows = torch.cat([earlier.rows.to(self.device), batch.inputs.rows + len(known)], 1)
        # Only the mask and the rows are set, as answering reads no more of the keys' packing.
        keys = batch.inputs._replace(mask=torch.cat([is_earlier, batch.mask], 1), rows=rows)
        length = batch.ids.shape[1]
        visible = keys.mask[:, None, None].expand(-1, -1, length, -1).tril(is_earlier.shape[1])

        hidden, arguments = CausalModel.prepare(self, self.embed(batch), batch, cache)
        arguments["attention_mask"] = FlatMask(batch.inputs, keys, additive_mask(visible, hidden.dtype))
        for layer in self.layers:
            hidden = CausalModel.run_layer(self, layer, hidden, arguments | {"watch": watch})
        return CausalDecoder(self, batch, hidden, cache, keys)


class CausalDecoder(TreeDecoder):
    """The whole model after the prompt, whose keys start the cache."""

    def __init__(
        self, model: CausalModel, batch: Batch, hidden: Tensor, cache: Any, keys: Packing, reader: Reader | None = None
    ) -> None:
        """`batch` is the prompts, or their ends, and `hidden` its last layer's output. `keys` lays out the cache."""
        super().__init__(cache, keys.mask)
        for layer in cache.layers:  # [1, heads, N, d] -> [E, heads, L, d]
            layer.keys = take(layer.keys[0].transpose(0, 1), keys.rows).transpose(1, 2)
            layer.values = take(layer.values[0].transpose(0, 1), keys.rows).transpose(1, 2)
        self.model = model
        self.reader = reader
        last = batch.mask.sum(1, keepdim=True) - 1
        positions = batch.positions if batch.rotary is None else batch.rotary[0]  # a video's tokens may share some
        self.first_positions = positions.gather(1, last) + 1
        self.predict(model.logits(model.text_model.norm(take(hidden, batch.inputs.rows_at(last)))))

    @property
    def dtype(self) -> torch.dtype:
        return self.log_probs.dtype

    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        if self.reader:
            self.reader.extend(parents, tokens)
        super().extend(parents, tokens)

    def keep(self, examples: Tensor) -> None:
        super().keep(examples)
        self.first_positions = self.first_positions[examples]
        if self.reader:
            self.reader.keep(examples)

    def logits(self, tokens: Tensor, attention_mask: Tensor) -> Tensor:
        positions = (self.first_positions + self.length).expand_as(tokens)
        with after_layers(self.model.layers, self.reader):
            output = self.model.text_model(tokens, attention_mask, positions, cache=self.cache, use_cache=True)
        return self.model.logits(output.last_hidden_state)
