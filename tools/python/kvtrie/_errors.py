"""What the package raises."""

import importlib
from typing import Any


class Error(Exception):
    """The base of all of kvtrie's errors."""


class ArchiveIOError(Error, OSError):
    """A file could not be read or written."""


class InvalidArgumentError(Error, ValueError):
    """Also a session that does not exist, and a name that is taken."""


class ArgumentTypeError(InvalidArgumentError, TypeError):
    """An argument has the wrong type, for which Python's own functions raise a TypeError."""


class CorruptError(Error):
    """The archive is damaged, or is none."""


class UnsupportedError(Error):
    """Also what is past a limit."""


class ModelMismatchError(Error):
    """The cache or the profile is another model's."""


# In the order of ErrorKind.
BY_KIND = (
    ArchiveIOError,
    InvalidArgumentError,
    CorruptError,
    UnsupportedError,
    ModelMismatchError,
    KeyboardInterrupt,
)


def optional(module: str, purpose: str, package: str | None = None) -> Any:
    """Imports a module that kvtrie does not require, or says what to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        top = module.partition(".")[0]
        if error.name != top:
            raise
        message = f"{purpose} needs the package {package or top}: pip install {package or top}"
        raise ModuleNotFoundError(message, name=top) from None
