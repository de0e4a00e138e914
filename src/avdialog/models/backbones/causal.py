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
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from avdialog.config.settings import Settings
from avdialog.data.batch import IGNORED, Batch, Example
from avdialog.data.layout import Layout, share_of_prompt
from avdialog.data.vocabulary import TokenDialog, Vocabulary
from avdialog.errors import UserError
from avdialog.models.attention import Decoder, additive_mask, attention_probabilities, branching_mask
from avdialog.models.mst_mixer import Model
from avdialog.models.outputs import Encoded

log = logging.getLogger(__name__)


SLOT = re.compile(r"@@(\d+)@@")
ROLES = ("user", "assistant")


class ChatLayout(Layout):
    """A decoder-only model's input: `[start] rows <s1> rows <s0> … caption <s4> chat`, as attention looks back.

    The template is rendered around numbered slots, and the utterances' ids take their places, so users' text never
    passes through it. The label at a position is the token that comes next.
    """

    def __init__(self, settings: Settings, vocabulary: Vocabulary, config: Any = None) -> None:
        super().__init__(settings, vocabulary, config)
        tokenizer = vocabulary.tokenizer
        if not tokenizer.chat_template:
            raise UserError(f"{settings.backbone.name} has no chat template. Use an instruction-tuned model.")
        self.modalities = [*settings.streams, "caption"]
        self.caption_state = self.state(self.input.history_token or self.input.question_token)
        self.pack_length = self.input.pack_length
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

        answer_starts = {}
        for piece in self._prompt(turns[-1] - first):
            if isinstance(piece, list):
                ids += piece
                continue
            rounds, is_answer = divmod(piece, 2)  # utterances alternate: question, answer, question
            turn = first + rounds
            if is_answer:
                answer_starts[turn] = len(ids)
                ids += dialog.answers[turn] or []
            else:
                ids += dialog.questions[turn]
        prompt_length = len(ids)
        answer_starts[turns[-1]] = prompt_length
        ids += dialog.answers[turns[-1]] or []

        labels = [IGNORED] * len(ids)
        for turn in turns:
            answer = dialog.answers[turn]
            if answer is not None:
                start = answer_starts[turn]
                labels[start - 1 : start + len(answer)] = [*answer, self.end_id]
        return Example(ids, labels, modalities, streams), prompt_length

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
        if tokenizer.bos_token and text.startswith(tokenizer.bos_token) and text.count(tokenizer.bos_token) == 1:
            return [tokenizer.bos_token_id]
        return []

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


class CausalModel(Model):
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
        # Padding comes last, where nothing attends to it, so only packed rows and branching answers need a mask.
        mask = None
        if batch.branches is not None:
            mask = branching_mask(batch.branches, embeddings.dtype)
        elif batch.packed:
            everywhere = torch.arange(batch.ids.shape[1], device=self.device).expand_as(batch.ids)
            mask = _causal_mask(batch.positions, everywhere, embeddings.dtype)
        rotary = self._rotary(embeddings, batch)
        arguments = {"attention_mask": mask, "position_ids": batch.positions, "position_embeddings": rotary}
        return embeddings, arguments | {"cache": cache}

    @torch.no_grad()
    def attention(self, layer: Any, hidden: Tensor, arguments: dict[str, Any], rows: Tensor, queries: Tensor) -> Tensor:
        normed = layer.input_layernorm(hidden)
        cos, sin = arguments["position_embeddings"]
        at_queries = rows[:, None], queries
        query = _heads(layer, "q", normed[at_queries], cos[at_queries], sin[at_queries])
        key = _heads(layer, "k", normed, cos, sin)[rows]
        mask = _causal_mask(arguments["position_ids"][rows], queries, hidden.dtype)
        return attention_probabilities(query, key, mask, layer.self_attn.scaling)

    def answer_attention(self, layer: Any, hidden: Tensor, arguments: dict[str, Any], batch: Batch) -> list[Tensor]:
        everywhere = torch.arange(hidden.shape[1], device=self.device).expand(len(batch), -1)
        return [self.attention(layer, hidden, arguments, batch.rows, everywhere)]

    def answer_states(self, batch: Batch, trace: bool) -> tuple[Tensor, Encoded]:
        encoded = self.encode(batch, trace=trace)
        return self.text_model.norm(encoded.hidden), encoded

    def start(self, batch: Batch) -> "CausalDecoder":
        cache = DynamicCache()
        hidden = self.encode(batch, with_losses=False, cache=cache).hidden
        return CausalDecoder(self, batch, self.text_model.norm(hidden), cache, batch.mask)

    def read_on(self, batch: Batch, cache: Any, visible: Tensor, trace: bool = False) -> tuple[Tensor, list[Tensor]]:
        """Run text that follows the positions in the cache that are `visible` [E, keys]. The mixer is done by then.

        It gives the last hidden states, and if traced, each layer's attention [E, L, keys + L].
        """
        examples, length = batch.ids.shape
        earlier = visible[:, None].expand(-1, length, -1)
        causal = visible.new_ones(length, length).tril().expand(examples, -1, -1)
        mask = additive_mask(torch.cat([earlier, causal], -1)[:, None], self.text_model.norm.weight.dtype)
        output = self.text_model(
            batch.ids, mask, batch.positions, cache=cache, use_cache=True, output_hidden_states=trace
        )
        if not trace:
            return output.last_hidden_state, []

        attention = []
        cos, sin = self._rotary(output.last_hidden_state, batch)
        layers: Any = self.layers
        for layer, layer_input, cached in zip(layers, output.hidden_states, cache.layers, strict=False):
            query = _heads(layer, "q", layer.input_layernorm(layer_input), cos, sin)
            attention.append(attention_probabilities(query, cached.keys, mask, layer.self_attn.scaling))
        return output.last_hidden_state, attention

    def _rotary(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.text_model.rotary_emb(hidden, batch.positions if batch.rotary is None else batch.rotary)


def _heads(layer: Any, kind: str, normed: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The queries (`q`) or keys (`k`) [rows, heads, positions, d] of a layer's normed input, as the layer has them."""
    module = layer.self_attn
    projected = getattr(module, f"{kind}_proj")(normed).unflatten(-1, (-1, module.head_dim))
    projected = getattr(module, f"{kind}_norm", nn.Identity())(projected).transpose(1, 2)  # Qwen3 has norms
    return apply_rotary_pos_emb(projected, projected[:, :0], cos, sin)[0]


def _causal_mask(positions: Tensor, queries: Tensor, dtype: torch.dtype) -> Tensor:
    """The mask [E, 1, Q, L] that lets each of `queries` [E, Q] attend to its own example, up to itself."""
    example_starts = queries - positions.gather(1, queries)
    keys = torch.arange(positions.shape[1], device=positions.device)
    return additive_mask(((keys >= example_starts[..., None]) & (keys <= queries[..., None]))[:, None], dtype)


class CausalDecoder(Decoder):
    """The whole model after the prompt, whose keys start the cache."""

    def __init__(self, model: CausalModel, batch: Batch, states: Tensor, cache: Any, visible: Tensor) -> None:
        """`batch` is the prompts, or their ends. It has been run into the cache, and gave the last hidden `states`."""
        super().__init__(cache, visible)
        self.model = model
        last = batch.mask.sum(1, keepdim=True) - 1
        positions = batch.positions if batch.rotary is None else batch.rotary[0]  # a video's tokens may share some
        self.first_positions = positions.gather(1, last) + 1
        self.predict(model.logits(states.take_along_dim(last[..., None], 1)))

    @property
    def dtype(self) -> torch.dtype:
        return self.log_probs.dtype

    def keep(self, examples: Tensor) -> None:
        super().keep(examples)
        self.first_positions = self.first_positions[examples]

    def logits(self, tokens: Tensor, attention_mask: Tensor) -> Tensor:
        positions = (self.first_positions + self.length).expand_as(tokens)
        output = self.model.text_model(tokens, attention_mask, positions, cache=self.cache, use_cache=True)
        return self.model.logits(output.last_hidden_state)
