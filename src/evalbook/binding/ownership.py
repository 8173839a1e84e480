"""Tells the user's own code from a library's."""

import functools
import sys
import sysconfig
from pathlib import Path
from types import FunctionType, ModuleType

OWN_FOLDER = f"{Path(__file__).parents[1]}/"
_STANDARD_FOLDERS = (sysconfig.get_path("stdlib"), "<frozen")
_IMMUTABLE_TYPE = 1 << 8


def is_installed_file(filename: str) -> bool:
    return "site-packages" in filename or "dist-packages" in filename


def is_standard_file(filename: str) -> bool:
    return filename.startswith(_STANDARD_FOLDERS) and not is_installed_file(filename)


@functools.lru_cache(maxsize=4096)
def is_users_file(filename: str) -> bool:
    return not (
        is_installed_file(filename) or is_standard_file(filename) or filename.startswith(OWN_FOLDER)
    )


def is_native(cls: type) -> bool:
    """Whether it is written in C, or the like."""
    return bool(cls.__flags__ & _IMMUTABLE_TYPE)


def is_users_object(value: object) -> bool:
    """Whether a function, class or module is the user's own."""
    if isinstance(value, FunctionType):
        filename = value.__code__.co_filename
        return is_users_file(filename) and filename != "<string>"
    if isinstance(value, type):
        if value.__module__ == "__main__":  # Under a profiler or debugger, that module is theirs.
            return True
        if value.__module__ in sys.modules:
            return is_users_object(sys.modules[value.__module__])
        # A library's classes have a module that is loaded, unless they are written in C.
        return "__module__" in vars(value) and not is_native(value)
    if not isinstance(value, ModuleType):
        return False
    attributes = vars(value)
    if place := attributes.get("__file__") or next(iter(attributes.get("__path__", ())), None):
        return is_users_file(place)
    return value.__name__ == "__main__"
