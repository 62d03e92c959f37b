"""Progress displays, shown only in a terminal or notebook and cleared on completion."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec

from rich.console import Console
from rich.progress import Progress


def _create_progress(progressbar: bool) -> Progress:
    console = Console(stderr=True)
    # In a notebook without ipywidgets, rich shows no bar and warns at every refresh.
    can_display = find_spec("ipywidgets") is not None if console.is_jupyter else console.is_terminal
    is_visible = progressbar and can_display
    return Progress(console=console, transient=True, disable=not is_visible, redirect_stdout=False)


def track_progress[T](steps: Sequence[T], description: str, progressbar: bool) -> Iterator[T]:
    """Iterate over `steps` with a progress bar."""
    if not progressbar:
        yield from steps
        return
    with _create_progress(progressbar) as progress:
        # `track` starts a thread even for a disabled bar.
        yield from steps if progress.disable else progress.track(steps, description=description)


@contextmanager
def show_spinner(description: str, progressbar: bool) -> Iterator[None]:
    """Show an indeterminate progress bar while the context is active."""
    with _create_progress(progressbar) as progress:
        progress.add_task(description, total=None)
        yield
