"""Pictures as people have them, in the form in which a viewer shows them."""

import io
import warnings
from pathlib import Path
from typing import Any

from packweight.checkpoints.paths import user_path
from packweight.errors import PackweightError

# Pillow hands PostScript to another program.
_UNREAD_FORMATS = {"EPS"}


def read_image(path: Path) -> bytes:
    """The file's bytes, once it is known to be a picture."""
    try:
        data = user_path(path).read_bytes()
    except OSError as error:
        raise PackweightError(f"cannot read the picture {path}: {error.strerror}") from error
    open_image(data, str(path))
    return data


def open_image(data: bytes, name: str = "in the message") -> Any:
    """Upright and in RGB, with white behind what is transparent. Of an animation, the first frame."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    Image.init()
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(io.BytesIO(data), formats=[kind for kind in Image.ID if kind not in _UNREAD_FORMATS]) as stored,
        ):
            image = _in_eight_bits(ImageOps.exif_transpose(stored))
            white = Image.new("RGBA", image.size, "white")
            return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    except UnidentifiedImageError as error:
        raise PackweightError(
            f"the file {name} is no picture that Pillow reads; save it as PNG, JPEG or WebP"
        ) from error
    except Exception as error:  # each decoder fails in its own way
        raise PackweightError(f"cannot read the picture {name}: {error!r:.200}") from error


def _in_eight_bits(image: Any) -> Any:
    """Pillow would cut deeper greys off at 255."""
    import numpy as np
    from PIL import Image

    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, dtype=np.float64)).clip(min=0)
    white = max(values.max(), 1 if image.mode == "F" else 65535)
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))
