"""The package's errors and warning, and helpers that format their messages."""

import difflib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path


# Each class defines `__init__`, because `inspect.signature` fails on that of a built-in exception.
class DataError(ValueError):
    """The responses or an input file are invalid.

    The message names the item, person or column at fault, and says what to do. This is a `ValueError`.

    See Also
    --------
    ModelError : For an invalid model or argument.
    FitWarning : For a result that may be unreliable.

    Examples
    --------
    >>> try:
    ...     birt.datasets.load("lsat").select(items="item6")
    ... except birt.DataError as error:
    ...     print("item6" in str(error))
    True
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*args)


class ModelError(ValueError):
    """The model's specification, or an argument of an analysis, is invalid.

    The message names the argument at fault, and says what to do. This is a `ValueError`.

    See Also
    --------
    DataError : For invalid responses or files.
    FitWarning : For a result that may be unreliable.

    Examples
    --------
    >>> try:
    ...     birt.IRT(birt.datasets.load("lsat"), "5PL")
    ... except birt.ModelError as error:
    ...     print("5PL" in str(error))
    True
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*args)


class FitWarning(UserWarning):
    """A result was produced, but it may be unreliable.

    Typical causes are chains that have not converged, a poor normal approximation, and an item that seems
    reverse-keyed. The message says what to do. This is a `UserWarning`.

    See Also
    --------
    DataError : For invalid responses or files.
    ModelError : For an invalid model or argument.

    Examples
    --------
    Turn the warnings into errors, so that a script stops at an unreliable fit:

    >>> import warnings
    >>> with warnings.catch_warnings(action="error", category=birt.FitWarning):
    ...     fit = birt.IRT(birt.datasets.load("lsat"), "2PL").fit("ml", seed=1)
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*args)


_collected_messages: ContextVar[list[str] | None] = ContextVar("collected_messages", default=None)


def warn(message: str) -> None:
    """Issue a `FitWarning` attributed to the first caller outside the package."""
    if (messages := _collected_messages.get()) is not None:
        messages.append(message)
    else:
        warnings.warn(message, FitWarning, stacklevel=2, skip_file_prefixes=(str(Path(__file__).parent),))


@contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Collect this thread's calls of `warn` instead of issuing them. `catch_warnings` acts on all threads."""
    messages: list[str] = []
    with _collected_messages.set(messages):
        yield messages


def format_labels(labels: Iterable[object], max_count: int = 8) -> str:
    """Format the first `max_count` labels for a message, followed by the number omitted."""
    names = [repr(str(label)) if isinstance(label, str) else str(label) for label in labels]
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def suggest_name(name: object, valid_names: Iterable[object]) -> str:
    """Return a message with the closest match to `name`, if any, and the `valid_names`."""
    choices = list(valid_names)
    by_text = {str(choice).casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(str(name).casefold(), by_text, n=1)
    suggestion = f"Did you mean {format_labels([by_text[matches[0]]])}? " if matches else ""
    return f"{suggestion}Choose from {format_labels(choices, 20)}."
