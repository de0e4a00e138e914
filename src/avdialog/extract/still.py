"""A still picture as a viewer shows it: its main image, upright, in sRGB, with white behind any transparency."""

import io
import logging
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps, ImageSequence, UnidentifiedImageError

from avdialog.errors import UserError, first_line
from avdialog.extract.player import limited_size
from avdialog.files.text import read_bytes

log = logging.getLogger(__name__)

# Pillow knows more, but reads some of those by running another program. JPEG includes a camera's MPO.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "ICO", "JPEG2000", "PPM")
_TIFF_SUBFILE_TYPE = 254  # the tag whose lowest bit marks a thumbnail


def read_picture(path: Path) -> Image.Image:
    """The picture in RGB. One that is cut short or damaged is refused."""
    content = read_bytes(path)
    if not content:
        raise UserError(f"{path} is empty.")
    try:
        picture = _main_image(Image.open(io.BytesIO(content), formats=_FORMATS), path)
        picture = _on_white(_in_8_bits(ImageOps.exif_transpose(picture)))
    except UnidentifiedImageError as error:
        raise UserError(f"{path} is damaged, or is not a picture in one of {', '.join(_FORMATS)}.") from error
    except Image.DecompressionBombError as error:
        raise UserError(f"{path} is too large: {error}") from error
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise UserError(f"{path} is damaged or cut short: {first_line(error)}.") from error
    return picture.resize(limited_size(*picture.size), Image.Resampling.BILINEAR)


def _main_image(file: Image.Image, path: Path) -> Image.Image:
    """The image that a viewer opens. Pillow starts at an MPO's primary image, and at an icon's largest."""
    if file.format == "TIFF":
        pages = [page.tell() for page in ImageSequence.Iterator(file) if not _is_thumbnail(page)]
        file.seek(pages[0] if pages else 0)
        count = len(pages)
    elif file.format == "MPO":
        count = 1  # the others are previews or depth maps
    else:
        count = getattr(file, "n_frames", 1)
    if count > 1:
        log.warning("%s has %d pages or frames, and only the first is read.", path, count)
    return file


def _is_thumbnail(page: Image.Image) -> bool:
    return bool(page.getexif().get(_TIFF_SUBFILE_TYPE, 0) & 1)


def _in_8_bits(picture: Image.Image) -> Image.Image:
    """Scale a deep grey picture to 0 … 255. Pillow does that for colour, but would clip grey."""
    if picture.mode == "F":
        white = 1
    elif picture.mode.startswith("I"):
        white = 65535
    else:
        return picture
    values = np.asarray(picture)
    grey = Image.fromarray((np.clip(values / white, 0, 1) * 255).round().astype(np.uint8))
    if "transparency" in picture.info:  # one grey value stands for it
        grey.putalpha(Image.fromarray(values != picture.info["transparency"]))
    return grey


def _on_white(picture: Image.Image) -> Image.Image:
    colours = _in_srgb(picture)
    if not picture.has_transparency_data:
        return colours
    background = Image.new("RGB", picture.size, "white")
    return Image.composite(colours, background, picture.convert("RGBA").getchannel("A"))


def _in_srgb(picture: Image.Image) -> Image.Image:
    """The picture's colours without its transparency, by its own colour profile if it has one."""
    profile = picture.info.get("icc_profile")
    if picture.has_transparency_data:
        picture = picture.convert("RGBA")
    if picture.mode not in ("CMYK", "L"):  # these have profiles of their own kind
        picture = picture.convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError):  # viewers too ignore a profile that they cannot use
            srgb = ImageCms.createProfile("sRGB")
            picture = ImageCms.profileToProfile(picture, io.BytesIO(profile), srgb, outputMode="RGB") or picture
    return picture.convert("RGB")
