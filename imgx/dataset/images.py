"""Encoding an image file. Workers call this, so it knows nothing of the folder."""

from pathlib import Path
from typing import Any

from PIL import Image, PngImagePlugin

from imgx.dataset.disk import replacing

_ENCODERS: dict[str, dict[str, Any]] = {
    "png": {"format": "PNG", "compress_level": 1},
    "jpg": {"format": "JPEG", "quality": 95, "subsampling": 0},
    "webp": {"format": "WEBP", "quality": 95, "method": 2},
}


def save_image(image: Image.Image, path: Path | str, format: str, record: dict[str, Any]) -> None:
    """Write a whole file or none. `record` is `ImageJob.record()`. A full disk raises `ImgxError`."""
    options = dict(_ENCODERS[format])
    if format == "png":
        options["pnginfo"] = PngImagePlugin.PngInfo()
        options["pnginfo"].add_text("parameters", parameters(record))
    with replacing(Path(path)) as stream:
        image.save(stream, **options)


def parameters(record: dict[str, Any]) -> str:
    """The text that A1111 puts in a PNG, and that image viewers show."""
    fields = {
        "Steps": record["steps"],
        "Sampler": record["sampler"],
        "CFG scale": f"{record['guidance']:g}",
        "Seed": record["seed"],
        "Size": f"{record['width']}x{record['height']}",
        "Model": f'"{record["model"]}"' if set(record["model"]) & set(",:") else record["model"],
    }
    negative = [f"Negative prompt: {record['negative']}"] if record["negative"] else []
    return "\n".join([record["text"], *negative, ", ".join(f"{name}: {value}" for name, value in fields.items())])
