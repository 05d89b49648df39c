"""The refusals of this library. All are subclasses of ``ValueError``."""

import numbers
from collections.abc import Collection
from typing import Any


class ConfregError(ValueError):
    """Input that cannot be used. The message names the cause and the remedy."""


class ModelError(ConfregError):
    """The model, or its trace, cannot give the trajectories that were asked for."""


class NotCertifiableError(ConfregError):
    """The evidence does not support the level that was asked for."""


class LimitError(ConfregError):
    """The job is past one of the stated limits of size."""


def check_probability(name: str, value: Any) -> float:
    """Return ``value`` as a float strictly between 0 and 1."""
    if not isinstance(value, numbers.Real):
        raise ConfregError(f"{name} must be a number between 0 and 1, such as 0.95; got {value!r}.")
    number = float(value)
    if not 0 < number < 1:
        hint = f" For {number:g}%, pass {name}={number / 100:g}." if 1 < number < 100 else ""
        raise ConfregError(f"{name} must lie strictly between 0 and 1; got {value}.{hint}")
    return number


def check_count(name: str, value: Any, least: int = 1) -> int:
    """Return ``value`` as an int. Whole floats such as ``1e6`` pass."""
    whole = (
        isinstance(value, numbers.Real)
        and not isinstance(value, bool)
        and float(value).is_integer()
    )
    if not whole or value < least:
        raise ConfregError(f"{name} must be a whole number of at least {least}; got {value!r}.")
    return int(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """Return ``value`` if it is one of ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise ConfregError(f"{name} must be one of {listing(choices, 20)}; got {value!r}.")
    return value


def listing(items: Collection[Any], most: int = 8) -> str:
    """Quote the first few items for a message."""
    shown = [repr(str(item)) for item in list(items)[:most]]
    return ", ".join(shown + ["..."] * (len(items) > most)) or "none"
