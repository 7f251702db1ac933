"""Every error that Treadle raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches


class TreadleError(Exception):
    """The base of all of them. The message is a line or two that names the cause and the fix."""


class InputError(TreadleError, ValueError):
    """An argument, a file or an option is wrong. The command line exits with status 2."""


class TraceError(TreadleError):
    """A motif misuses the language. The message points at the motif's line."""


class DeviceError(TreadleError):
    """A device is missing, out of memory, or reported a fault."""


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not one of `known`: it suggests the nearest, and lists them."""
    names = list(known)
    nearest = get_close_matches(str(name).lower(), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"unknown {kind} {name!r}.{hint} Choose from: {', '.join(names)}")
