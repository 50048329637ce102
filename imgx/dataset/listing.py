"""An output's visible file of JSON lines, which the user, the shell or a kill may have changed."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from imgx.dataset.disk import replacing, writing
from imgx.dataset.journal import Key
from imgx.errors import UsageError


class Listed(msgspec.Struct, gc=False):
    """The fields that say which entry a line stands for."""

    id: Any = None
    index: int = 0
    file_name: str = ""
    scene: msgspec.Raw = msgspec.Raw(b"")

    @property
    def key(self) -> Key:
        return ("", -1) if self.id is None else (str(self.id), self.index)


_decode = msgspec.json.Decoder(Listed).decode


class Listing:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._hashes: list[int] | None = None  # of the lines on disk; None if it needs rewriting whatever they are
        self._stamp: object = None

    def changed(self) -> bool:
        """Whether it has been touched since the last `read` or `write`."""
        return self._stamp != self._current_stamp()

    def read(self, is_torn: Callable[[bytes], bool]) -> Iterator[tuple[Listed, bytes]]:
        """Each different line. `is_torn` tells the start of a line that imgx wrote from a slip of the user's."""
        self._stamp, self._hashes = self._current_stamp(), []
        if self._stamp is None:
            return
        hashes, tidy = [], True
        seen: dict[tuple[Key, str], tuple[int, int]] = {}
        with self.path.open("rb") as stream:
            for number, raw in enumerate(stream, 1):
                line = raw.removeprefix(b"\xef\xbb\xbf").strip(b" \t\r\n\0")
                tidy = tidy and raw.endswith(b"\n") and len(raw) == len(line) + 1 > 1
                try:
                    listed = _decode(line)
                except (msgspec.DecodeError, ValueError, RecursionError) as error:
                    if line and not is_torn(line):
                        raise UsageError(f"{self.path}:{number}: {error}; repair or delete that line") from None
                    tidy = False
                    continue
                hashes.append(hash(line))
                first, content = seen.setdefault((listed.key, listed.file_name), (number, hashes[-1]))
                if first == number or listed.id is None:
                    yield listed, line
                elif content != hashes[-1]:
                    raise UsageError(
                        f"{self.path}:{number}: id {listed.id!r} is also on line {first}; change one id, or delete one"
                    )
        self._hashes = hashes if tidy else None

    def write(self, lines: Sequence[bytes | msgspec.Raw]) -> None:
        """Make the file hold these lines, leaving it alone if it does."""
        hashes = [hash(bytes(line)) for line in lines]
        if hashes == self._hashes:
            return
        if lines:
            with replacing(self.path) as stream:
                stream.writelines(part for line in lines for part in (line, b"\n"))
        else:
            with writing(self.path):
                self.path.unlink(missing_ok=True)
        self._stamp, self._hashes = self._current_stamp(), hashes

    def _current_stamp(self) -> object:
        try:
            state = self.path.stat()
        except FileNotFoundError:
            return None
        return state.st_ino, state.st_size, state.st_mtime_ns
