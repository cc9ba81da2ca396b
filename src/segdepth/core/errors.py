"""The exception that stands for a user's mistake."""


class SegdepthError(ValueError):
    """Bad input. The message names the file or setting, the value and the remedy."""


class NewerFormatError(SegdepthError):
    """A file is sound, but was written by a later release."""
