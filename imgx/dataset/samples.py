"""The images that a folder's metadata.jsonl lists, with the user's edits: what the gallery and exports start from."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from imgx.dataset.folder import IMAGE_FORMATS, METADATA, inside
from imgx.errors import UsageError
from imgx.scenes.formats import items
from imgx.scenes.notes import Notes


class _Required(msgspec.Struct):
    file_name: str
    id: str
    index: int
    text: str
    prompt: str
    scene: str
    width: int
    height: int
    meta: str


@dataclass(slots=True)
class Sample:
    image: Path
    record: dict[str, Any]
    source: str

    @property
    def format(self) -> str:
        return self.image.suffix[1:]


def read_samples(folder: Path, notes: Notes) -> Iterator[Sample]:
    if not (folder / METADATA).is_file():
        raise UsageError(f"{folder} has no {METADATA}: it is not an imgx image folder, or has no images yet")
    root = folder.resolve()
    for source, record in items(str(folder / METADATA), None, (), notes):
        try:
            if isinstance(record, ValueError):
                raise record
            listed = msgspec.convert(record, _Required)
        except (ValueError, msgspec.ValidationError) as error:
            raise UsageError(f"{source}: {error}") from None
        assert isinstance(record, dict)
        sample = Sample(inside(folder, listed.file_name), record, source)
        if sample.format not in IMAGE_FORMATS or not sample.image.resolve().is_relative_to(root):
            raise UsageError(f"{source}: {listed.file_name!r} is not an image inside {folder}")
        if sample.image.is_file():
            yield sample
        else:
            notes.add("images that are listed but missing skipped", source)
