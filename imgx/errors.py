"""The two ways in which a command stops early. The CLI prints the message and exits with `status`."""


class ImgxError(Exception):
    """The job cannot go on. Rows that are done are kept."""

    status = 1


class UsageError(ImgxError):
    """Wrong use or unreadable input."""

    status = 2
