"""The errors that reach users, and help in wording them."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class InputError(Exception):
    """The input or the config is wrong. The message gives the cause and the remedy."""


class RunError(Exception):
    """A run could not finish, for a known reason that the message gives."""


class Terminated(BaseException):
    """The process got SIGTERM."""


def listing(items: Iterable[object], most: int = 12) -> str:
    names = [str(item) for item in items]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest if names else "none"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def suggest(word: object, choices: Iterable[object]) -> str:
    """A sentence with the nearest choice, if one is near, and the choices."""
    names = {str(choice).lower(): str(choice) for choice in choices}
    typed = str(word).lower()
    # difflib thinks little of swapped letters, the commonest slip.
    near = [name for name in names if sorted(name) == sorted(typed)] or difflib.get_close_matches(
        typed, names, n=1, cutoff=0.5
    )
    guess = f"Did you mean '{names[near[0]]}'? " if near else ""
    return f"{guess}Choices: {listing(names.values(), 20)}."


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs the '{extra}' extra ({error}). "
            f'In the graphtrain checkout, run: pip install ".[{extra}]"'
        ) from error
