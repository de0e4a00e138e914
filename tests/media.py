"""Video files of every awkward kind, and tiny random encoders of each supported architecture."""

import json
import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import torch
import transformers as hf
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from tokenizers.models import WordLevel

CODECS = {
    ".mp4": ("libx264", "aac"),
    ".mov": ("libx264", "pcm_s16le"),
    ".mkv": ("libx264", "flac"),
    ".webm": ("libvpx", "libopus"),
    ".avi": ("mpeg4", "libmp3lame"),
    ".ts": ("libx264", "aac"),
}


def grey(time):
    """Each second is 40 levels lighter than the one before."""
    return np.full((48, 64, 3), 20 + 40 * int(time + 1e-6) % 220, np.uint8)


def tone(seconds, rate, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def write_video(
    path, times=None, draw=grey, sound=None, rate=48000, sound_at=0, matrix=None, aspect=1, transfer=None, **options
):
    """`times` are the frames' seconds; `sound` is [channels, samples], or a list of such tracks.

    `matrix` is the display matrix's upper left (a, b, c, d). With an HDR `transfer`, what is drawn is the signal, in
    BT.2020. `options` are the container's.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    times = np.arange(30) / 10 if times is None else times
    picture_codec, sound_codec = (CODECS | {".mpg": ("mpeg2video", "mp2")})[path.suffix.lower()]
    with av.open(str(path.resolve()), "w", container_options=options) as container:
        height, width, _ = draw(0).shape
        picture = container.add_stream(picture_codec, 10, width=width, height=height)
        picture.codec_context.sample_aspect_ratio = Fraction(aspect)
        if matrix:
            a, b, c, d = (value << 16 for value in matrix)
            picture.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 1 << 30])
        if transfer:
            codec = picture.codec_context
            codec.pix_fmt, codec.color_trc, codec.color_primaries, codec.colorspace = "yuv420p10le", transfer, 9, 9
        tracks = [] if sound is None else sound if isinstance(sound, list) else [sound]
        layouts = [{1: "mono", 2: "stereo", 6: "5.1"}[len(track)] for track in tracks]
        streams = [container.add_stream(sound_codec, rate, layout=layout) for layout in layouts]
        packets = []
        for track, layout, stream in zip(tracks, layouts, streams, strict=True):
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(track), format="fltp", layout=layout)
            frame.sample_rate, frame.pts, frame.time_base = rate, round(sound_at * rate), Fraction(1, rate)
            packets += [*stream.encode(frame), *stream.encode()]
        for time in times:
            frame = av.VideoFrame.from_ndarray(draw(time), format="rgb24")
            if transfer:
                frame = frame.reformat(format="yuv420p10le", dst_colorspace="BT2020", dst_color_range="MPEG")
            frame.pts, frame.time_base = round(time * 10), Fraction(1, 10)
            packets += picture.encode(frame)
        container.mux(sorted([*packets, *picture.encode()], key=lambda packet: (packet.dts or 0) * packet.time_base))
    return path


def write_sound(path, sound, rate=48000):
    """A file of mono sound alone, in the format that its name says."""
    suffix = Path(path).suffix
    codecs = {".mp3": "libmp3lame", ".flac": "flac", ".ogg": "libopus", ".m4a": "aac", ".aac": "aac"}
    codec = codecs.get(suffix, "pcm_s16be" if suffix == ".aiff" else "pcm_s16le")
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(sound, format="fltp", layout="mono")
        frame.sample_rate, frame.pts, frame.time_base = rate, 0, Fraction(1, rate)
        container.mux([*stream.encode(frame), *stream.encode()])
    return Path(path)


def trim(path, start, seconds):
    """Rewrite the edit list of each track of an mp4 or mov, as an editor does that keeps all the packets."""
    with av.open(str(path)) as container:
        ticks = [stream.time_base for stream in container.streams]
    content = bytearray(path.read_bytes())
    at = content.rindex(b"moov")
    (movie_scale,) = struct.unpack_from(">I", content, content.index(b"mvhd", at) + 16)
    for tick in ticks:
        at = content.index(b"elst", at) + 12
        _, first = struct.unpack_from(">II", content, at)
        struct.pack_into(">II", content, at, round(seconds * movie_scale), first + round(start / tick))
    path.write_bytes(content)
    return path


SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
PICTURES = SMALL | {"image_size": 32, "patch_size": 16}


def _sam():
    vision = SMALL | {"image_size": 64, "output_channels": 16, "mlp_dim": 16, "num_pos_feats": 8, "window_size": 2}
    return hf.SamModel(
        hf.SamConfig(
            vision_config=vision | {"global_attn_indexes": [0], "initializer_range": 0.3},
            prompt_encoder_config={"hidden_size": 16, "image_size": 64},
            mask_decoder_config={"hidden_size": 16, "mlp_dim": 16, "num_attention_heads": 2, "iou_head_hidden_dim": 8},
            initializer_range=0.3,
        )
    )


def _whisper():
    sides = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in _WHISPER_SIDE.items()}
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
    return hf.WhisperModel(hf.WhisperConfig(d_model=16, vocab_size=8, begin_suppress_tokens=None, **sides, **tokens))


_WHISPER_SIDE = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
_PREDICTOR = {f"pred_{key}": value for key, value in SMALL.items() if key != "intermediate_size"}
ENCODERS = {
    "dinov2": (lambda: hf.Dinov2Model(hf.Dinov2Config(**PICTURES)), None),
    "vit": (lambda: hf.ViTForImageClassification(hf.ViTConfig(**PICTURES)), None),
    "siglip": (lambda: hf.SiglipModel(hf.SiglipConfig(vision_config=PICTURES, text_config=SMALL)), None),
    "videomae": (lambda: hf.VideoMAEModel(hf.VideoMAEConfig(**PICTURES, num_frames=4)), None),
    "vjepa2": (lambda: hf.VJEPA2Model(hf.VJEPA2Config(**PICTURES, **_PREDICTOR, crop_size=32)), None),
    "sam": (_sam, None),
    "whisper": (_whisper, lambda: hf.WhisperFeatureExtractor()),
    "ast": (lambda: hf.ASTForAudioClassification(hf.ASTConfig(**SMALL)), lambda: hf.ASTFeatureExtractor()),
    "wav2vec2": (
        lambda: hf.Wav2Vec2Model(hf.Wav2Vec2Config(**SMALL, conv_dim=[4] * 7, num_conv_pos_embedding_groups=2)),
        lambda: hf.Wav2Vec2FeatureExtractor(),
    ),
}


def tiny_encoder(name):
    """Write it in the current folder under its name. Its rows have width 16."""
    model, preparation = ENCODERS[name]
    torch.manual_seed(0)
    model().save_pretrained(name)
    if preparation:
        preparation().save_pretrained(name)
    else:
        Path(name, "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.4, 0.5, 0.6]}))
    return name


def tiny_whisper(name, says, encoder_layers=1):
    """A Whisper that always writes the word `says`, or with None the token for no speech."""
    words = ["<start>", "<end>", "hello", "<no speech>", "<no timestamps>"]
    tokens = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0}
    config = _whisper().config
    config.update({"encoder_layers": encoder_layers, "vocab_size": len(words), **tokens})
    model = hf.WhisperForConditionalGeneration(config).requires_grad_(False)
    model.model.decoder.layer_norm.weight.zero_(), model.model.decoder.layer_norm.bias.fill_(1)
    model.proj_out.weight[words.index(says or "<no speech>")] = 1
    model.generation_config = hf.GenerationConfig(no_timestamps_token_id=4, **tokens)
    vocabulary = Tokenizer(WordLevel({word: index for index, word in enumerate(words)}, "<end>"))
    for part in (model, hf.WhisperFeatureExtractor(), hf.PreTrainedTokenizerFast(tokenizer_object=vocabulary)):
        part.save_pretrained(name)
    return name


def tiny_llava():
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator(["what is it"], special_tokens=["<end>", "<image>"], show_progress=False)
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, eos_token="<end>", pad_token="<end>")
    template = (
        "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
        "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end>{% endfor %}assistant:"
    )
    pictures = hf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    options = {"patch_size": 16, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    hf.LlavaProcessor(pictures, tokenizer, chat_template=template, **options).save_pretrained("llava")
    text = SMALL | {"model_type": "llama", "vocab_size": len(tokenizer), "eos_token_id": 0, "initializer_range": 0.5}
    torch.manual_seed(0)
    config = hf.LlavaConfig(
        vision_config=PICTURES | {"model_type": "clip_vision_model"},
        text_config=text,
        image_token_index=1,
        vision_feature_layer=-1,
    )
    hf.LlavaForConditionalGeneration(config).save_pretrained("llava")
    return "llava"
