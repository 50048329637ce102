"""Pieces of messages."""

_BRIEF = 300  # characters


def counted(number: int, noun: str, plural: str = "s") -> str:
    return f"{number:,} {noun}{plural * (number != 1)}"


def brief(cause: object) -> str:
    """A library's or a server's words, as one short line."""
    line = " ".join(str(cause).split())
    return line if len(line) <= _BRIEF else f"{line[:_BRIEF]}..."
