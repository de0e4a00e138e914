"""The sizes of frame that a video-language model's tower takes."""

import pytest
import torch
from transformers import AutoConfig, AutoModel

from avdialog.models.backbones.smolvlm import SmolVlmModel
from tests.video_models import TEXT, VISION


def test_smolvlm_takes_its_own_size_though_the_patches_leave_a_remainder():
    vision = VISION | {"image_size": 384, "patch_size": 14}  # as in SmolVLM2-2.2B
    text = TEXT | {"model_type": "llama", "vocab_size": 8, "pad_token_id": 1}
    model = AutoModel.from_config(
        AutoConfig.for_model("smolvlm", vision_config=vision, text_config=text, scale_factor=3)
    )
    pixels = torch.randn(2, 3, 384, 384, generator=torch.Generator().manual_seed(0))

    grid, _ = SmolVlmModel.encode_video(model.eval(), pixels)
    assert grid.shape == (2, 9, 9, 32)
    stock_tokens = torch.cat(model.get_image_features(pixels[None]).pooler_output).view(2, 81, 32)
    torch.testing.assert_close(grid.flatten(1, 2), stock_tokens)
    with pytest.raises(ValueError, match="a multiple of 42, or its own, 384"):
        SmolVlmModel.encode_video(model, pixels[..., :256, :256])
