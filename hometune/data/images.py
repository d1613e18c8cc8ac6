"""Read a user's images as square tensors, each as a viewer shows it, on a white background."""

import contextlib
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps, PngImagePlugin
from torch import Tensor

from hometune import common
from hometune.common import InputError
from hometune.data.paths import list_files

MIN_IMAGE_COUNT, MAX_IMAGE_COUNT = 10, 10_000
MAX_PIXELS = 120_000_000
FORMATS = ["AVIF", "BMP", "GIF", "JPEG", "PNG", "TIFF", "WEBP"]  # Pillow passes some others to external programs.
SUFFIXES = "avif bmp gif heic heif jfif jpe jpeg jpg png psd svg tif tiff webp".split()
CAPTION_SUFFIXES = (".txt", ".caption", ".csv", ".jsonl", ".parquet")
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # Editors and generators store megabytes of metadata.


def convert_to_srgb(image: Image.Image) -> Image.Image:
    """Return 8-bit sRGB, upright and on white. Like a viewer, ignore EXIF data or a profile that is invalid."""
    profile = image.info.get("icc_profile")
    image.load()
    with contextlib.suppress(OSError, ValueError, SyntaxError, TypeError):
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip 16-bit gray to white.
        scale = np.float32(255 if image.mode == "F" else 255 / 65535)
        image = Image.fromarray((np.asarray(image) * scale).clip(0, 255).round().astype("u1"))
    if profile and image.mode in ("RGB", "RGBA", "CMYK"):
        mode, srgb = "RGBA" if image.mode == "RGBA" else "RGB", ImageCms.createProfile("sRGB")
        with contextlib.suppress(ImageCms.PyCMSError):
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode=mode) or image
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def read_image(path: Path, size: int) -> np.ndarray | str:
    """Return the center square as uint8 [size, size, 3], or the problem with the file."""
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.draft(None, (4 * size, 4 * size))  # A JPEG then decodes many times faster.
            # Smooth upscaling would blur pixel art.
            method = Image.Resampling.LANCZOS if min(image.size) > size else Image.Resampling.NEAREST
            return np.asarray(ImageOps.fit(convert_to_srgb(image), (size, size), method))
    except Image.DecompressionBombError:
        return f"{path}: larger than the limit of {MAX_PIXELS // 10**6} megapixels"
    except Image.UnidentifiedImageError:
        return f"{path}: not an image in one of these formats: {', '.join(FORMATS)}"
    except (OSError, ValueError, SyntaxError) as error:
        return f"{path}: the image is damaged ({error})"


def read_images(directories: Sequence[Path], size: int, skip_bad: bool) -> tuple[Tensor, list[str]]:
    """Return distinct images as uint8 [count, 3, size, size], and notes. Stop on any problem unless `skip_bad`."""
    if missing := [str(directory) for directory in directories if not directory.is_dir()]:
        raise InputError(f"{', '.join(missing)}: no such directory")
    all_paths = [path for directory in directories for path in list_files(directory)]
    paths = [path for path in all_paths if path.suffix[1:].lower() in SUFFIXES]
    if len(paths) > MAX_IMAGE_COUNT:
        raise InputError(f"--data holds {len(paths):,} images; the limit is {MAX_IMAGE_COUNT:,}.")
    results = common.map_in_threads(lambda path: read_image(path, size), paths, desc="Reading images", max_workers=4)
    problems = [result for result in results if isinstance(result, str)]
    if problems and not skip_bad:
        advice = f"{len(problems)} unusable files. Fix them, or omit them with --skip-bad."
        raise InputError("\n".join(["the images cannot be used as they are.", *problems, advice]))
    for problem in problems:
        common.log(f"Skipped {problem}")
    # A repeated image could be both trained on and held out.
    distinct = list({result.tobytes(): result for result in results if not isinstance(result, str)}.values())
    if len(distinct) < MIN_IMAGE_COUNT:
        raise InputError(f"--data holds {len(distinct)} distinct usable images; expected at least {MIN_IMAGE_COUNT}.")
    omitted = {"unusable files": len(problems), "repeated images": len(results) - len(problems) - len(distinct)}
    notes = [f"{len(distinct)} images, center-cropped and scaled to {size}x{size}, on white."]
    notes += [f"{count} {description} were omitted." for description, count in omitted.items() if count]
    stems = {path.with_suffix("") for path in paths} | {path.with_name("metadata") for path in paths}
    if any(path.suffix.lower() in CAPTION_SUFFIXES and path.with_suffix("") in stems for path in all_paths):
        notes.append("The captions are not used: the model is unconditional, and learns from the images only.")
    return torch.from_numpy(np.stack(distinct)).permute(0, 3, 1, 2), notes
