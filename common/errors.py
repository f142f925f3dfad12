"""Mistakes that a user can mend, and how the commands report them."""

import sys
from collections.abc import Callable


class UserError(Exception):
    """Its message names the file, line or flag, and the cause."""


def run_command(main: Callable[[], None]) -> None:
    """Run a script's `main`. A bad input or a missing file ends in a short message; a bug keeps its traceback."""
    try:
        main()
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
