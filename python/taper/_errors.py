"""What the package raises and warns of."""

import inspect
import warnings


class Error(RuntimeError):
    """A bad file, tensor or option, or a failure of the system. The message names the cause."""


class UnsupportedError(Error):
    """A sound model that taper cannot handle."""


class Note(UserWarning):
    """What a user should know, such as a layer that was left alone."""


def note(text: str) -> None:
    """Warns at the line of the user's program that called the package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(("taper.", "torch.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, Note, stacklevel=level)
