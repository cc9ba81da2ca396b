"""The exception that stands for a user's mistake."""


class SegdepthError(ValueError):
    """Bad input. The message names the file or setting, the value and the remedy."""


class NewerFormatError(SegdepthError):
    """A file is sound, but was written by a later release."""


def first_line(error: Exception) -> str:
    """What a library's error says, short enough to stand inside a sentence of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")[:200]
