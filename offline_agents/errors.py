"""The exception for invalid user input, and helpers for its messages."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class InputError(ValueError):
    """Invalid input, such as a malformed file or an out-of-range parameter.

    The message names the cause and the remedy. Commands print it without a traceback.
    """


@contextlib.contextmanager
def wrap_read_errors(description: str, remedy: str = "Copy it again.") -> Iterator[None]:
    """Converts a file library's exceptions to an InputError that names `description`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0][:120].rstrip(".")
        message = f"Cannot read {description}: {cause}. The file may be truncated or corrupt."
        raise InputError(f"{message} {remedy}") from None


def suggest_name(name: str, candidates: Iterable[str]) -> str:
    """Returns " Did you mean X?" for the closest match X of `name`, or "" if none is close."""
    matches = difflib.get_close_matches(name, list(candidates), n=1, cutoff=0.75)
    return f" Did you mean {matches[0]}?" if matches else ""
