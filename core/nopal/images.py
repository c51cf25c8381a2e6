"""An image as people give it, decoded to what a person sees."""

import base64
import io
import os
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from PIL import Image, ImageOps

from nopal.errors import InputError
from nopal.sizes import size_text

MAX_BYTES = 64 << 20
MAX_PIXELS = 128_000_000
# Pillow knows more, but for some of those it starts other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


def opened(source: object, where: str) -> Image.Image:
    """A data URL, a path, bytes or a Pillow image. Only its header is read."""
    if not isinstance(source, Image.Image):
        file = io.BytesIO(read_bytes(source, where))
        try:
            Image.init()
            source = Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise InputError(f"{where} has too many pixels; the limit is {MAX_PIXELS:,}") from None
        except Exception:  # its readers raise many kinds
            known = ", ".join(FORMATS)
            raise InputError(f"{where} is damaged, or is not an image of {known}") from None
    if not 0 < source.width * source.height <= MAX_PIXELS:
        size = f"{source.width} by {source.height}"
        raise InputError(f"{where} is {size} pixels; an image has 1 to {MAX_PIXELS:,}")
    return source


def decoded(image: Image.Image, where: str) -> Image.Image:
    """Upright, in RGB, and on white where it is transparent."""
    try:
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # Pillow would clip 16 bits rather than scale them
            levels = np.asarray(image).clip(0, 65535).astype(np.uint32)
            clear = levels == image.info.get("transparency", -1)
            image = Image.fromarray(np.where(clear, 255, (levels + 128) // 257).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")
    except MemoryError:
        raise
    except Exception as error:
        raise InputError(f"{where} is a damaged image: {error}") from None


def read_bytes(source: object, where: str) -> bytes:
    if isinstance(source, str) and source[:5].lower() == "data:":
        head, _, data = source.partition(",")
        _check_size(len(data) * 3 // 4, where)
        if not head.lower().endswith(";base64"):
            raise InputError(f"{where} must be a data URL in base64: data:image/png;base64,...")
        try:
            source = base64.b64decode(unquote(data) + "==", b"-_")
        except ValueError as error:
            raise InputError(f"{where} is not valid base64: {error}") from None
    elif isinstance(source, str | os.PathLike):
        try:
            with Path(source).expanduser().open("rb") as file:
                source = file.read(MAX_BYTES + 1)
        except (OSError, ValueError, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"{where}: cannot read {str(source)!r:.200}: {cause}") from None
    if not isinstance(source, bytes | bytearray | memoryview):
        kind = type(source).__name__
        raise InputError(f"{where} must be a data URL, a path, bytes or a Pillow image, not {kind}")
    _check_size(len(source), where)
    return bytes(source)


def _check_size(size: int, where: str) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{where} is larger than {size_text(MAX_BYTES)}, the limit for an image")
