"""Progress on stderr for long commands. Disabled until `show_progress` is called."""

import sys
import time
from collections.abc import Collection, Iterator

lazy from rich.console import Console
lazy from rich.progress import Progress

_LOG_INTERVAL_SECONDS = 2.0
_is_enabled = False


def show_progress() -> None:
    """Enable progress output for this process."""
    global _is_enabled
    _is_enabled = True


def track[T](items: Collection[T], description: str) -> Iterator[T]:
    """Yield the items, with a progress bar on a terminal and periodic lines elsewhere."""
    if not _is_enabled:
        yield from items
    elif sys.stderr.isatty():
        console = Console(stderr=True)
        with Progress(console=console, transient=True, redirect_stdout=False) as progress:
            yield from progress.track(items, description=description)
    else:
        last_log_time = -_LOG_INTERVAL_SECONDS
        for done_count, item in enumerate(items):
            if time.monotonic() - last_log_time >= _LOG_INTERVAL_SECONDS:
                print(f"{description}: {done_count}/{len(items)}", file=sys.stderr)
                last_log_time = time.monotonic()
            yield item
