"""Tiny random video-language models, and the inputs that the library's own code makes for them."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers as hf
from tokenizers import ByteLevelBPETokenizer
from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE
from transformers.video_utils import VideoMetadata

SIZE = 32
TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "initializer_range": 0.2}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 1024}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": SIZE, "patch_size": 8}
QWEN_VISION = {"depth": 2, "num_heads": 2, "patch_size": 8, "initializer_range": 0.2}
QWEN_TEXT = TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
SPECIAL = ["<|im_start|>", "<|im_end|>", "<end_of_utterance>", "<video>", "<image>", "<global-img>"]
SPECIAL += ["<fake_token_around_image>", "<|vision_start|>", "<|video_pad|>", "<|vision_end|>"]
QWEN_VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
WORDS = "What is it? It is a red circle.\n\nUser: Assistant: Frame from 00:01 seconds user assistant"


def template(video, after_role, before_text):
    return (
        f"{{% for m in messages %}}<|im_start|>{{{{ m.role + {after_role!r} }}}}{{% for part in m.content %}}"
        f"{{{{ '{video}' if part.type == 'video' else {before_text!r} + part.text }}}}{{% endfor %}}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{% endif %}"
    )


FAMILIES = {
    "smolvlm": (TEXT | {"model_type": "llama"}, VISION, DEFAULT_CHAT_TEMPLATE),
    # Like the real one's, this template spaces an earlier answer otherwise than the one that it asks for.
    "llava_onevision": (
        TEXT | {"model_type": "qwen2"},
        VISION | {"model_type": "siglip_vision_model", "vision_use_head": False},
        template("<video>", " ", "\n"),
    ),
    "qwen2_vl": (QWEN_TEXT, QWEN_VISION | {"embed_dim": 16, "hidden_size": 32}, template(QWEN_VIDEO, "\n", "")),
    "qwen2_5_vl": (
        QWEN_TEXT,
        QWEN_VISION | {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32, "window_size": 32},
        template(QWEN_VIDEO, "\n", ""),
    ),
    "qwen3_vl": (
        QWEN_TEXT,
        QWEN_VISION
        | {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32, "num_position_embeddings": 16}
        | {"deepstack_visual_indexes": [0, 1]},
        template(QWEN_VIDEO, "\n", ""),
    ),
}

# Those whose language model runs by the library's own forward pass, and so has no mixer.

QWEN3_5_TEXT = QWEN_TEXT | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
QWEN3_5_TEXT |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
QWEN3_5_TEXT |= {"linear_num_value_heads": 2, "partial_rotary_factor": 1.0}
QWEN3_5_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
QWEN3_5_EXPERTS |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
QWEN3_5_VISION = {key: value for key, value in FAMILIES["qwen3_vl"][1].items() if "deepstack" not in key}
# As in the real one, the answer that is asked for begins with an empty thought, and earlier answers do not.
QWEN3_5_TEMPLATE = template(QWEN_VIDEO, "\n", "").removesuffix("{% endif %}") + "<think></think>{% endif %}"

GEMMA_MARKERS = {"boi_token": "<|image>", "eoi_token": "<image|>", "video_token": "<|video|>"}
GEMMA_TEXT = TEXT | {"global_head_dim": 16, "sliding_window": 12, "final_logit_softcapping": 5.0}
GEMMA_TEXT |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA_VISION = {key: value for key, value in VISION.items() if key != "image_size"}
GEMMA_VISION |= {"num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2, "position_embedding_size": 16}
GEMMA_VISION |= {"initializer_range": 0.2}
SMALL_GEMMA = {"hidden_size_per_layer_input": 4, "num_kv_shared_layers": 2}
LARGE_GEMMA = {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision", "attention_k_eq_v": True}
LARGE_GEMMA |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}

LIBRARY_FAMILIES = {
    "qwen3_5": (QWEN3_5_TEXT, QWEN3_5_VISION, QWEN3_5_TEMPLATE),
    "qwen3_5_moe": (QWEN3_5_TEXT | QWEN3_5_EXPERTS, QWEN3_5_VISION, QWEN3_5_TEMPLATE),
    "gemma4": (GEMMA_TEXT | SMALL_GEMMA, GEMMA_VISION, template("<|video|>", "\n", "")),
    "gemma4_large": (GEMMA_TEXT | LARGE_GEMMA, GEMMA_VISION, template("<|video|>", "\n", "")),
}
ALL_FAMILIES = FAMILIES | LIBRARY_FAMILIES


def tiny_video_model(family, frames=4):
    """Write it in the current folder, and give the overrides that make it the backbone of the preset `smolvlm`."""
    text, vision, chat_template = ALL_FAMILIES[family]
    is_gemma = "gemma" in family
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator([WORDS] * 2, special_tokens=SPECIAL, show_progress=False)
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, eos_token="<|im_end|>")
    if is_gemma:
        tokenizer = hf.PreTrainedTokenizerFast(
            tokenizer_object=pieces._tokenizer, eos_token="<|im_end|>", extra_special_tokens=GEMMA_MARKERS
        )
    tokenizer.save_pretrained(family)
    Path(family, "chat_template.json").write_text(json.dumps({"chat_template": chat_template}))
    mean, std = (0.0, 1.0) if is_gemma else (0.5, 0.5)
    Path(family, "preprocessor_config.json").write_text(json.dumps({"image_mean": [mean] * 3, "image_std": [std] * 3}))
    ids = {"image_token_id": 4, "video_token_id": 8 if "qwen" in family else 3, "pad_token_id": 1}
    ids |= {"vision_start_token_id": 7, "vision_end_token_id": 9} if "qwen" in family else {}
    text = text | {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    if is_gemma:
        ids |= {"video_token_id": tokenizer.video_token_id, "audio_token_id": 5}
        text |= {"vocab_size_per_layer_input": len(tokenizer)}
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family.removesuffix("_large"), text_config=text, vision_config=dict(vision), **ids)
    hf.AutoModelForImageTextToText.from_config(config).save_pretrained(family)
    return [
        f"backbone.name={family}",
        f"extract.video={{size = {SIZE}, frames = {frames}}}",
        f"streams.video.width={96 if family == 'qwen3_vl' else 32}",
    ]


def stock_inputs(family, pictures, seconds, texts):
    """The stock model's inputs for these frames and utterances. Whole video processors would need torchvision."""
    tokenizer, count = hf.AutoTokenizer.from_pretrained(family), len(pictures)
    frames = np.stack([np.asarray(picture.resize((SIZE, SIZE))) for picture in pictures])
    pixels = torch.tensor(frames).movedim(-1, 1) / 127.5 - 1
    metadata = VideoMetadata(2 * count, 2 * count / seconds, duration=seconds, frames_indices=[*range(1, 2 * count, 2)])
    processor = SimpleNamespace(image_seq_len=4, num_image_tokens=16, video_token="<video>", image_token="<image>")
    processor.fake_image_token, processor.global_image_token = "<fake_token_around_image>", "<global-img>"
    replaced, owner = "<video>", {"smolvlm": hf.SmolVLMProcessor, "llava_onevision": hf.LlavaOnevisionProcessor}
    inputs = {"pixel_values" if family == "smolvlm" else "pixel_values_videos": pixels[None]}
    if "qwen" in family:
        # The image processor repeats a picture in time, so a pair of frames is half of each one's patches.
        prepare = hf.Qwen2VLImageProcessorPil(patch_size=8, do_resize=False, image_mean=0.5, image_std=0.5)
        each = prepare([*frames, frames[-1]][: count + count % 2], return_tensors="pt").pixel_values
        pairs = each.view(-1, 2, 16, 3, 2, 64)[:, :, :, :, 0].permute(0, 2, 3, 1, 4)
        inputs = {"pixel_values_videos": pairs.flatten(2).flatten(0, 1)}
        inputs["video_grid_thw"] = torch.tensor([[len(pairs), 4, 4]])
        inputs |= {"second_per_grid_ts": torch.tensor([2 * seconds / count])} if family == "qwen2_5_vl" else {}
        processor.video_processor = SimpleNamespace(merge_size=2, temporal_patch_size=2)
        processor.vision_start_token, processor.video_token, processor.vision_end_token = SPECIAL[-3:]
        processor._calculate_timestamps = lambda *given: hf.Qwen3VLProcessor._calculate_timestamps(None, *given)
        replaced = QWEN_VIDEO if "qwen3" in family else "<|video_pad|>"
        owner[family] = hf.Qwen3VLProcessor if "qwen3" in family else hf.Qwen2_5_VLProcessor
    described = {"video_metadata": [metadata]}
    if "gemma" in family:  # a video's frames are prepared as pictures are, with padding
        prepare = hf.Gemma4ImageProcessorPil(patch_size=8, pooling_kernel_size=2, max_soft_tokens=70, do_resize=False)
        each = prepare(list(frames), return_tensors="pt")
        inputs = {"pixel_values_videos": each.pixel_values, "video_position_ids": each.image_position_ids}
        inputs["num_frames_per_video"] = torch.tensor([count])
        described["num_soft_tokens_per_video"] = [int(each.num_soft_tokens_per_image[0])]
        processor, replaced, owner[family] = tokenizer, tokenizer.video_token, hf.Gemma4Processor
    video = owner[family].replace_video_token(processor, inputs | described, 0)
    messages = [
        {
            "role": ("user", "assistant")[n % 2],
            "content": [{"type": "video"}] * (n == 0) + [{"type": "text", "text": t}],
        }
        for n, t in enumerate(texts)
    ]
    options = {"chat_template": ALL_FAMILIES[family][2], "tokenize": False, "add_generation_prompt": True}
    prompt = tokenizer.apply_chat_template(messages, **options).replace(replaced, video)
    ids = tokenizer(prompt, add_special_tokens=False, return_tensors="pt").input_ids
    if "qwen" in family or "gemma" in family:
        inputs["mm_token_type_ids"] = 2 * (ids == hf.AutoConfig.from_pretrained(family).video_token_id).int()
    return inputs | {"input_ids": ids}
