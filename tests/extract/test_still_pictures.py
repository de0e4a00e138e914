"""Still pictures are read as a viewer shows them."""

import numpy as np
import pytest
from PIL import Image, ImageCms, TiffImagePlugin

from avdialog import UserError
from avdialog.extract.decode import VideoFile

RED = [200, 30, 30]
BLUE = [30, 30, 200]


def shown(path):
    (picture,) = VideoFile(path).pictures([0])
    return np.asarray(picture).astype(int)


def plain(colour, size=(32, 32)):
    return Image.new("RGB", size, tuple(colour))


def assert_all(pixels, colour):
    assert np.abs(pixels - colour).max() <= 4


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.jpg", "CMYK", {}),
        ("a.tif", "CMYK", {}),
        ("a.tif", "RGB", {"compression": "jpeg"}),
        ("a.tif", "YCbCr", {"compression": "jpeg"}),
        ("a.JFIF", "RGB", {"format": "JPEG", "progressive": True}),
        ("a.jpg", "RGB", {"format": "PNG"}),
        ("a.avif", "RGB", {}),
        ("a.ppm", "RGB", {}),
        ("a.png", "RGB", {"icc_profile": b"not a profile"}),
    ],
)
def test_colours_however_they_are_stored(tmp_path, name, mode, options):
    plain(RED).convert(mode).save(tmp_path / name, **options)
    assert_all(shown(tmp_path / name), RED)


def test_a_colour_profile_is_applied(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_and_blue_swapped = profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    plain(RED).save(tmp_path / "a.png", icc_profile=red_and_blue_swapped)
    assert_all(shown(tmp_path / "a.png"), BLUE)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("a.png", np.uint16(100 * 257)),
        ("a.tif", np.uint16(100 * 257)),
        ("a.pgm", np.uint16(100 * 257)),
        ("a.tif", np.float32(100 / 255)),
    ],
)
def test_deep_grey_is_scaled_not_clipped(tmp_path, name, value):
    Image.fromarray(np.full((8, 8), value)).save(tmp_path / name)
    assert (shown(tmp_path / name) == 100).all()


@pytest.mark.parametrize(
    ("name", "mode"), [("a.png", "RGBA"), ("a.png", "LA"), ("a.png", "P"), ("a.webp", "RGBA"), ("a.tif", "RGBA")]
)
def test_transparency_is_on_white(tmp_path, name, mode):
    black_with_alpha = np.uint8([[[0, 0, 0, 0], [0, 0, 0, 128], [0, 0, 0, 255]]])
    Image.fromarray(black_with_alpha).convert(mode).save(tmp_path / name, lossless=True)
    assert shown(tmp_path / name)[0, :, 0].tolist() == [255, 127, 0]


@pytest.mark.parametrize(
    ("pixels", "transparent"),
    [(np.uint8([[9, 0]]), 9), (np.uint16([[9, 0]]), 9), (np.uint8([[[9, 9, 9], [0, 0, 0]]]), (9, 9, 9))],
)
def test_one_colour_may_stand_for_transparency(tmp_path, pixels, transparent):
    Image.fromarray(pixels).save(tmp_path / "a.png", transparency=transparent)
    assert shown(tmp_path / "a.png")[0, :, 0].tolist() == [255, 0]


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_upright(tmp_path, name, orientation):
    upright = np.kron([[0, 80], [160, 240]], np.ones((16, 24))).astype(np.uint8)
    stored = [
        *(upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]),
        *(upright.T, upright.T[::-1], upright.T[::-1, ::-1], upright.T[:, ::-1]),
    ][orientation - 1]
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored).save(tmp_path / name, exif=exif, lossless=True)
    assert_all(shown(tmp_path / name)[..., 0], upright)


def test_the_main_image_of_a_file_that_holds_several(tmp_path, caplog):
    plain(RED).save(tmp_path / "camera.jpg", "MPO", save_all=True, append_images=[plain(BLUE, (64, 64))])
    plain(RED).save(tmp_path / "icon.ico", sizes=[(16, 16), (32, 32)], append_images=[plain(BLUE, (16, 16))])
    with TiffImagePlugin.AppendingTiffWriter(str(tmp_path / "scan.tif"), new=True) as file:
        plain(BLUE, (8, 8)).save(file, "TIFF", tiffinfo={254: 1})  # a thumbnail
        file.newFrame()
        plain(RED).save(file, "TIFF")
    for name in ("camera.jpg", "icon.ico", "scan.tif"):
        assert_all(shown(tmp_path / name), RED)
    assert not caplog.text


@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.webp"])
def test_further_pages_or_frames_get_a_warning(tmp_path, name, caplog):
    plain(RED).save(tmp_path / name, save_all=True, append_images=[plain(BLUE)])
    assert_all(shown(tmp_path / name), RED)
    assert "has 2 pages or frames" in caplog.text


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp", "tif", "avif", "ico", "jp2"])
@pytest.mark.parametrize("share", [0.001, 0.5, 0.95])
def test_a_picture_that_is_cut_short_is_refused(tmp_path, suffix, share):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)).save(path)
    content = path.read_bytes()
    path.write_bytes(content[: round(share * len(content))])
    with pytest.raises(UserError, match=rf"a\.{suffix} is damaged"):
        VideoFile(path)


def test_a_large_picture_is_scaled_down(tmp_path):
    plain(RED, (3000, 1500)).save(tmp_path / "a.png")
    assert shown(tmp_path / "a.png").shape == (512, 1024, 3)
