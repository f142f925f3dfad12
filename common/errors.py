"""Mistakes that a user can mend, and how the commands report them."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Its message names the file, line or flag, and the cause."""


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Around a library's reading of the user's file, which can fail with an error of any type."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{what} ({first_line(error)})") from None


def run_command(main: Callable[[], None]) -> None:
    """Run a script's `main`. A bad input or a missing file ends in a short message; a bug keeps its traceback."""
    try:
        main()
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
