"""The one exception that users can cause."""


class PackweightError(Exception):
    """A problem with a file, a tensor or an argument. The message names the cause and the way out."""
