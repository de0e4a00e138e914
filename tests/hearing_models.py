"""Tiny random models that hear, each written with its processor into a folder."""

import string
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from transformers.modeling_outputs import BaseModelOutputWithPooling

CONTEXT = 4096
WINDOW_SECONDS = 30  # where the feature extractors cut a sound
TEXT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "max_position_embeddings": CONTEXT}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}


def chat_template(places: dict[str, str], start: str = "") -> str:
    """A template that writes each kind of medium as its text in `places`."""
    return (
        f"{start}{{% for m in messages %}}<turn>{{{{ m.role }}}}: {{% for part in m.content %}}"
        f"{{{{ part.text if part.type == 'text' else {places!r}[part.type] }}}}{{% endfor %}}<end>{{% endfor %}}"
        "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
    )


def make_tokenizer(markers: list[str], **options: str) -> hf.PreTrainedTokenizerFast:
    """A tokenizer of characters. The markers, such as `<image>` for `image_token`, have the last ids, in order."""
    special = ["<pad>", "<end>", "<bos>", "<turn>"]
    pieces = Tokenizer(BPE({token: index for index, token in enumerate([*special, *string.printable])}, merges=[]))
    pieces.decoder = decoders.Fuse()
    pieces.add_special_tokens(special + [f"<{name}>" for name in markers])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=pieces,
        eos_token="<end>",
        pad_token="<pad>",
        extra_special_tokens={f"{name}_token": f"<{name}>" for name in markers},
        **options,
    )


def save(folder: Path, model: hf.PreTrainedModel, processor: hf.ProcessorMixin) -> None:
    """Write a model with large weights, so that its answers depend on all that it is given, and that would sample."""
    for name, weights in model.named_parameters():
        if weights.dim() > 1:
            is_tower = any(part in name for part in ("audio_tower", "vision_tower", "visual"))
            torch.nn.init.normal_(weights, std=1.5 * weights[0].numel() ** -0.5 if is_tower else 0.3)
    model.generation_config.do_sample = True
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


class TinyTower(hf.PreTrainedModel):
    """A stand-in for Gemma 3n's vision tower, which is large and needs timm and torchvision."""

    config: hf.Gemma3nVisionConfig

    def __init__(self, config: hf.Gemma3nVisionConfig) -> None:
        super().__init__(config)
        self.patches = torch.nn.Conv2d(3, config.hidden_size, kernel_size=16, stride=16)
        self.post_init()

    def forward(self, pixel_values: torch.Tensor, **options: Any) -> BaseModelOutputWithPooling:
        return BaseModelOutputWithPooling(last_hidden_state=self.patches(pixel_values))


def use_tiny_tower(patch: pytest.MonkeyPatch) -> None:
    patch.setitem(hf.AutoModel._model_mapping._extra_content, hf.Gemma3nVisionConfig, TinyTower)


def gemma3n(folder: Path) -> None:
    """To write or load it, first call `use_tiny_tower`."""
    tokenizer = make_tokenizer(["boi", "boa", "eoi", "image", "eoa", "audio"], bos_token="<bos>")
    processor = hf.Gemma3nProcessor(
        hf.Gemma3nAudioFeatureExtractor(),
        hf.SiglipImageProcessorPil(size={"height": 32, "width": 32}),
        tokenizer,
        chat_template=chat_template({"image": "<image>", "audio": "<audio>"}, start="<bos>"),
        image_seq_length=4,
    )
    text = TEXT | {"vocab_size": len(tokenizer), "vocab_size_per_layer_input": tokenizer.eoi_token_id}
    text |= {"hidden_size_per_layer_input": 4, "laurel_rank": 4, "num_kv_shared_layers": 0}
    text |= {"layer_types": ["sliding_attention", "full_attention"], "activation_sparsity_pattern": [0.0, 0.0]}
    audio = {"hidden_size": 16, "conf_num_attention_heads": 2, "conf_num_hidden_layers": 1}
    audio |= {"sscp_conv_channel_size": [4, 4], "vocab_size": 2, "vocab_offset": tokenizer.eoa_token_id}
    names = ("boi", "eoi", "image", "boa", "eoa", "audio")
    config = hf.Gemma3nConfig(
        text_config=text | {"tie_word_embeddings": False},
        vision_config={"hidden_size": 16, "vocab_size": 2, "vocab_offset": tokenizer.eoi_token_id},
        audio_config=audio,
        vision_soft_tokens_per_image=4,
        tie_word_embeddings=False,
        **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<{name}>") for name in names},
    )
    save(folder, hf.Gemma3nForConditionalGeneration(config), processor)


def gemma4(folder: Path) -> None:
    tokenizer = make_tokenizer(["boi", "boa", "eoi", "image", "eoa", "audio"], bos_token="<bos>")
    processor = hf.Gemma4Processor(
        hf.Gemma4AudioFeatureExtractor(),
        hf.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70),
        tokenizer,
        hf.Gemma4VideoProcessor(),
        chat_template=chat_template({"image": "<image>", "audio": "<audio>"}, start="<bos>"),
    )
    text = TEXT | {"vocab_size": len(tokenizer), "vocab_size_per_layer_input": len(tokenizer)}
    text |= {"hidden_size_per_layer_input": 4, "global_head_dim": 16, "tie_word_embeddings": False}
    text |= {"layer_types": ["sliding_attention", "full_attention"]}
    tower = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.Gemma4Config(
        text_config=text,
        vision_config=tower | {"intermediate_size": 16, "num_key_value_heads": 2, "head_dim": 8, "patch_size": 4},
        audio_config=tower | {"subsampling_conv_channels": [128, 4], "output_proj_dims": 16},
        image_token_id=tokenizer.image_token_id,
        audio_token_id=tokenizer.audio_token_id,
        video_token_id=processor.video_token_id,
        tie_word_embeddings=False,
    )
    save(folder, hf.Gemma4ForConditionalGeneration(config), processor)


QWEN_PLACES = {"video": "<vision_bos><video><vision_eos>", "audio": "<audio_bos><audio><audio_eos>"}
QWEN_MARKERS = ["image", "video", "audio", "vision_bos", "vision_eos", "audio_bos", "audio_eos"]
QWEN_TEXT = TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
QWEN_AUDIO = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16, "d_model": 16, "output_dim": 32}


def _qwen_processor(kind: type, patch_size: int) -> hf.ProcessorMixin:
    return kind(
        hf.Qwen2VLImageProcessor(patch_size=patch_size),
        hf.Qwen2VLVideoProcessor(patch_size=patch_size),
        hf.WhisperFeatureExtractor(feature_size=128, chunk_length=WINDOW_SECONDS),
        make_tokenizer(QWEN_MARKERS),
        chat_template=chat_template(QWEN_PLACES),
    )


def _qwen_ids(tokenizer: hf.PreTrainedTokenizerFast) -> dict[str, int]:
    markers = {"image": "image", "video": "video", "audio": "audio"}
    markers |= {"vision_start": "vision_bos", "audio_start": "audio_bos"}
    return {f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<{marker}>") for name, marker in markers.items()}


def qwen2_5_omni(folder: Path) -> None:
    """The thinker lies inside a whole model, and has no end token, as the published one."""
    processor = _qwen_processor(hf.Qwen2_5OmniProcessor, patch_size=14)
    thinker = {
        "text_config": QWEN_TEXT | {"vocab_size": len(processor.tokenizer), "tie_word_embeddings": False},
        "vision_config": QWEN_VISION | {"fullatt_block_indexes": [0]},
        "audio_config": QWEN_AUDIO,
        **_qwen_ids(processor.tokenizer),
    }
    config = hf.Qwen2_5OmniConfig(thinker_config=thinker, enable_audio_output=False)
    model = hf.Qwen2_5OmniForConditionalGeneration(config)
    model.talker = torch.nn.Linear(2, 2)  # weights that are not to be loaded
    save(folder, model, processor)


def qwen3_omni(folder: Path) -> None:
    processor = _qwen_processor(hf.Qwen3OmniMoeProcessor, patch_size=16)
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    thinker = {
        "text_config": QWEN_TEXT | experts | {"vocab_size": len(processor.tokenizer)},
        "vision_config": QWEN_VISION | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
        "audio_config": QWEN_AUDIO | {"downsample_hidden_size": 4},
        "position_id_per_seconds": 13,
        **_qwen_ids(processor.tokenizer),
    }
    config = hf.Qwen3OmniMoeConfig(thinker_config=thinker, enable_audio_output=False)
    save(folder, hf.Qwen3OmniMoeForConditionalGeneration(config), processor)


MODELS = {"gemma3n": gemma3n, "gemma4": gemma4, "qwen2_5_omni": qwen2_5_omni, "qwen3_omni": qwen3_omni}


def tiny_hearing_model(family: str, folder: Path) -> Path:
    torch.manual_seed(0)
    MODELS[family](folder)
    return folder
