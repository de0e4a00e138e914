import numpy as np
import pytest
import transformers as hf
from PIL import Image

from avdialog.models.backbones.smolvlm import SmolVlmModel


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(20, 20), (45, 80), (301, 170)])
def test_a_baseline_sees_the_very_pixels_of_the_librarys_processor(shape):
    pytest.importorskip("torchvision")
    sizes = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 32}}
    frames = np.random.default_rng(0).integers(0, 256, (2, *shape, 3), np.uint8)
    processor = hf.SmolVLMVideoProcessor(**sizes, do_rescale=False, do_normalize=False)
    theirs = processor([frames], return_tensors="pt").pixel_values[0].movedim(1, -1).numpy()
    pictures = [Image.fromarray(frame) for frame in frames]
    assert np.array_equal(SmolVlmModel.resize_as_processor(pictures, 32, sizes), theirs)
    assert SmolVlmModel.resize_as_processor(pictures, 16, sizes) is None
