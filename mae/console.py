"""The terminal: messages and progress bars share one console, so that they never garble each other."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import track

from mae.redaction import redact_urls, with_variable_names

Item = TypeVar("Item")

# File names and settings are printed as they are, never read as markup.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def is_first_rank() -> bool:
    return "LOCAL_RANK" not in os.environ or os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    """Tell the user once, however many ranks come this way."""
    if is_first_rank():
        public = redact_urls(with_variable_names(message))
        console.print(public.encode(console.encoding, "backslashreplace").decode(console.encoding))


@contextmanager
def messages_to_stderr() -> Iterator[None]:
    """For commands whose standard output is their result."""
    console.stderr = True
    try:
        yield
    finally:
        console.stderr = False


def with_progress(items: Iterable[Item], description: str, total: int) -> Iterable[Item]:
    if not (console.is_terminal and is_first_rank()):
        return items
    return track(items, description, total, console=console, transient=True)
