"""Qwen2.5-Omni's thinker as the backbone, at a tiny random size."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from torch.testing import assert_close
from transformers.models.qwen2_5_omni.processing_qwen2_5_omni import Qwen2_5OmniProcessor

import avdialog
from avdialog import Dialog, Turn
from avdialog.data.batch import Rounding
from avdialog.data.store import StreamMedia
from avdialog.dialog.question import make_question
from avdialog.dialog.time import Stretch
from avdialog.extract.decode import VideoFile
from avdialog.extract.extraction import Extraction
from tests import hearing_models as tiny
from tests.extract.test_pipeline import moving_video
from tests.helpers import QUICK, last, logged, read, same_weights, spec_of
from tests.media import tone, write_sound
from tests.models.test_video_models import clips, clips_once  # noqa: F401
from tests.training.test_state import PLUGINS, stop_at

SIZE = 56
FRAMES = 4
TEMPLATE = tiny.chat_template(tiny.QWEN_PLACES)


def tiny_omni():
    """Write a whole model in the current folder, and give the overrides that make it the backbone of `smolvlm`."""
    torch.manual_seed(0)
    tokenizer = tiny.make_tokenizer(tiny.QWEN_MARKERS)
    thinker = {
        "text_config": tiny.QWEN_TEXT | {"vocab_size": len(tokenizer), "initializer_range": 0.2},
        "vision_config": tiny.QWEN_VISION | {"fullatt_block_indexes": [0]},
        "audio_config": tiny.QWEN_AUDIO,
        **tiny._qwen_ids(tokenizer),
    }
    model = hf.Qwen2_5OmniForConditionalGeneration(
        hf.Qwen2_5OmniConfig(thinker_config=thinker, enable_audio_output=False)
    )
    tiny.save(Path("omni"), model, tokenizer)
    hf.WhisperFeatureExtractor(feature_size=128).save_pretrained("omni")
    Path("omni/chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return [
        "backbone.name=omni",
        f"extract.video={{size = {SIZE}, frames = {FRAMES}, precision = float32}}",
        'extract.sound={kind = audio_tower, model = "", precision = float32}',
        "streams={video.width = 32, sound.width = 32}",
    ]


def stock_inputs(video):
    """The inputs that the library's own code makes. Its whole processor would need torchvision."""
    tokenizer = hf.AutoTokenizer.from_pretrained("omni")
    frames = [np.asarray(picture.resize((SIZE, SIZE))) for picture in video.pictures(video.even_times(FRAMES))]
    prepare = hf.Qwen2VLImageProcessorPil(do_resize=False, image_mean=0.5, image_std=0.5)
    # The image processor repeats a picture in time, so a pair of frames is half of each one's patches.
    pairs = prepare(frames, return_tensors="pt").pixel_values.view(-1, 2, 16, 3, 2, 196)[:, :, :, :, 0]
    inputs = {
        "pixel_values_videos": pairs.permute(0, 2, 3, 1, 4).flatten(2).flatten(0, 1),
        "video_grid_thw": torch.tensor([[FRAMES // 2, 4, 4]]),
        "video_second_per_grid": torch.tensor([2 * round(video.seconds, 3) / FRAMES]),
    }
    places = "<video>" * 8
    if video.has_sound():
        processor = SimpleNamespace(
            video_processor=SimpleNamespace(merge_size=2),
            get_chunked_index=lambda *given: Qwen2_5OmniProcessor.get_chunked_index(None, *given),
            **{f"{name}_token": f"<{name}>" for name in tiny.QWEN_MARKERS},
        )
        sound = hf.AutoFeatureExtractor.from_pretrained("omni")(
            np.concatenate(list(video.sound(16000))),
            sampling_rate=16000,
            return_attention_mask=True,
            return_tensors="pt",
        )
        tokens = {"num_audio_tokens": [int(((sound.attention_mask.sum() - 1) // 2 - 1) // 2 + 1)]}
        listed = {name: values.tolist() for name, values in inputs.items()}
        places = Qwen2_5OmniProcessor.replace_video_with_audio_token(
            processor, listed, 0, tokens, 0, position_id_per_seconds=25, seconds_per_chunk=2.0
        )
        inputs |= {"input_features": sound.input_features, "feature_attention_mask": sound.attention_mask}
    message = {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": "What?"}]}
    prompt = tokenizer.apply_chat_template(
        [message], chat_template=TEMPLATE, tokenize=False, add_generation_prompt=True
    )
    ids = tokenizer(prompt.replace("<video>", places) + " It is", return_tensors="pt").input_ids
    return inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_audio_in_video": video.has_sound()}


def media_of(spec, video):
    made = Extraction(spec.settings.extractors, torch.device("cpu")).extract_streams(["video", "sound"], video)
    return StreamMedia(
        {name: np.float32(rows).reshape(-1, 32) for name, (rows, _) in made.items()},
        Stretch(0, made["video"][1].seconds),
    )


@pytest.mark.parametrize(("seconds", "sound"), [(3, True), (5, True), (11, True), (5, False)])
def test_it_gives_the_librarys_logits(seconds, sound):
    spec = spec_of(*tiny_omni(), "train.precision=float32", preset="smolvlm")
    video = VideoFile(moving_video("a.mp4", seconds, sound))
    example = spec.layout.example(make_question(Dialog("a", (Turn("What?"),)), media_of(spec, video)), "It is")
    inputs = stock_inputs(video)

    ids = np.array(example.ids)
    tokenizer = spec.vocabulary.tokenizer
    ids[example.row_positions(0)] = tokenizer.video_token_id
    ids[example.row_positions(1)] = tokenizer.audio_token_id
    assert ids.tolist() == inputs["input_ids"][0].tolist()
    config = hf.AutoConfig.from_pretrained("omni").thinker_config
    with torch.no_grad():
        theirs = hf.AutoModelForMultimodalLM.from_pretrained("omni", config=config)(**inputs).logits[0, -7:]
        ours = spec.build()(spec.layout.collate([example])).logits
    assert_close(ours[:, : theirs.shape[1]], theirs, atol=5e-3, rtol=0)  # the tokens are stored in float16


def test_the_mixer_tracks_each_modalitys_own_tokens_in_any_batch():
    spec = spec_of(*tiny_omni(), "mixer.kind=mst", "mixer.every=1", "train.precision=float32", preset="smolvlm")
    model = spec.build().double()
    sounding, silent = (media_of(spec, VideoFile(moving_video("a.mp4", 5, sound))) for sound in (True, False))
    dialog = Dialog("a", (Turn("What?"),), "A clip.")
    examples = [
        spec.layout.example(make_question(dialog, media), "It is")
        for media in (sounding, silent, sounding.replaced(["video"], None))
    ]
    alone = [model(spec.layout.collate([example])) for example in examples]
    for name, loss in model(spec.layout.collate(examples, Rounding())).losses.items():
        assert_close(loss, torch.cat([each.losses[name] for each in alone]), atol=1e-4, rtol=0)
    for nodes, _ in alone[0].encoded.calls.values():
        for stream in (0, 1):
            chosen = nodes.positions[0, stream][nodes.mask[0, stream]].tolist()
            assert len(set(chosen)) == (8, 10)[stream] and set(chosen) <= set(examples[0].row_positions(stream))


@pytest.mark.slow
def test_it_extracts_trains_resumes_evaluates_and_chats(cli):
    model = "--model", "smolvlm", *tiny_omni()
    cli("extract", "data/videos", *model)
    settings = *model, *QUICK, "mixer.kind=mst", "train.max_steps=2", "train.effective_batch=4", "dataset.val=null"
    settings += (f"callbacks.stop={PLUGINS}.Stop",)
    cli("train", "--tag", "whole", *settings)
    stop_at(1, "--tag", "resumed", *settings)
    cli("train", "--tag", "resumed", *settings)
    assert same_weights(last("resumed"), last("whole")) and logged("whole")[-1]["elbo_global"] > 0
    cli("evaluate", "--run", "models/whole", "--no-meteor", "--blind", "--out", "out")
    assert "no sound" in read("out/scores.json")["blind"]["tests"]
    assert avdialog.load_run("models/whole").open("new_clip.mp4").ask("What?").span
    assert avdialog.load_run("models/whole").open(write_sound("song.wav", tone(2, 48000)[None])).ask("What?").span


def test_a_deaf_backbone_has_no_audio_tower(cli):
    hearing = "extract.sound.kind=audio_tower", "extract.sound.model=backbone"
    assert "cannot use" in cli.refuses("extract", "new_clip.mp4", "--streams", "sound", *hearing)
    assert "needs a backbone that hears" in cli.refuses("train", *hearing)
