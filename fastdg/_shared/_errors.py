"""Telling a user's mistake, which gets one line, from a bug, which gets its traceback."""

import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A mistake in the flags, the settings or the data."""


class InputWarning(UserWarning):
    """Something in the inputs that is answered, and that their owner should know of."""


def warn_of_losses(notes: Iterable[str], stacklevel: int = 3) -> None:
    """For Python's interfaces, which print nothing: of the notes that say what was dropped."""
    for note in notes:
        if re.search(r"\bleft out\b|^skipped |\bis not used$|\btaken as (a gap|gaps)", note):
            warnings.warn(note, InputWarning, stacklevel=stacklevel)


@contextmanager
def as_input_errors(prefix: object = "") -> Iterator[None]:
    """For where a library, or a user's own class, refuses the user's values with a plain ValueError."""
    try:
        yield
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{prefix}{error}") from error


@contextmanager
def blamed_on(culprit: object, *kinds: type[Exception]) -> Iterator[None]:
    """Errors of these kinds become an InputError that begins by naming the user's file or line."""
    try:
        yield
    except kinds as error:
        raise InputError(f"{culprit}: {error}") from error
