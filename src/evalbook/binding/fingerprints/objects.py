"""What counts of a class and of an object, whether it is the user's or a library's."""

import contextlib
import contextvars
import dataclasses
import enum
import functools
import gc
import inspect
import io
import itertools
import os
import random
import re
import string
import sys
import sysconfig
import threading
import typing
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import (
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
    UnionType,
)
from typing import Any

from evalbook.attachments import Attachment, reference_to

OWN_FOLDER = f"{Path(__file__).parents[2]}/"
_STANDARD_FOLDERS = (sysconfig.get_path("stdlib"), "<frozen")
_IMMUTABLE_TYPE = 1 << 8

if sys.version_info >= (3, 14):
    import annotationlib

MEMOISED = type(functools.cache(len))

# What these modules define carries calls or records them, and decides no answer.
_PLUMBING = re.compile(
    r"(_thread|threading|_?asyncio|uvloop|anyio|concurrent|multiprocessing|_?queue|_?contextvars"
    r"|_?socket|_?ssl|selectors|_?weakref|_weakrefset|subprocess|logging|loguru|structlog|rich|tqdm"
    r"|http|httpcore2?|urllib3|requests\.(adapters|cookies|auth)|httpx2?\._(transports|auth)|grpc"
    r"|aiohttp\.(connector|cookiejar)|google\.(auth|oauth2)|botocore\.credentials|azure\.identity"
    r"|opentelemetry|openinference|logfire|distributed|pydantic_core|sqlalchemy\.pool|socketserver"
    r"|_pytest|os|evalbook\.(store|engine|caching\.functions|binding\.fingerprints|api\.client))"
    r"(\.|$)"
)
_INCIDENTAL = frozenset(
    {"_platform", "_version", "organization", "project", "__pydantic_fields_set__"}
    | {"__orig_class__", "__objclass__", "__weakref__", "__dict__"}
)
_MADE_BY_PYTHON = re.compile(
    r"__\w+__|_[a-z]\w*[a-z]_|_abc_impl|_is_protocol|_is_runtime_protocol|model_(computed_)?fields"
)
_HTTP_LIBRARIES = ("httpx", "httpx2")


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


def package_of(value: Any) -> str:
    return str(getattr(value, "__module__", None) or "").partition(".")[0].lstrip("_")


@functools.lru_cache(maxsize=1024)
def _is_plumbing_module(name: str) -> bool:
    return bool(_PLUMBING.match(name))


def is_plumbing(value: Any) -> bool:
    kind = type(value)
    if isinstance(value, io.TextIOWrapper | io.BufferedWriter | io.FileIO):
        return value.closed or value.writable()
    if isinstance(value, contextvars.ContextVar | threading.local):
        return False
    return (
        kind is object
        or value is vars(random)["_inst"]
        or value is sys.stdout
        or value is sys.stderr
        or kind.__name__ in ("SecretStr", "SecretBytes", "SystemRandom")
        or _is_plumbing_module(str(kind.__module__))
    )


def data_of(value: Any) -> object | None:
    """Plainer values that say all of a well-known type. `None` for any other."""
    kind = type(value)
    if isinstance(value, enum.Enum):
        return [value.name, value.value]
    if isinstance(value, Attachment):
        return reference_to(value)
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    if isinstance(value, string.Template):
        return value.template
    if isinstance(value, range | slice | itertools.count | itertools.repeat):
        return repr(value)
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, io.StringIO | io.BytesIO):
        return [value.getvalue()] if value.getvalue() else []
    if isinstance(value, contextvars.ContextVar):
        with contextlib.suppress(LookupError):
            return [value.get()]
        return []
    if isinstance(value, threading.local):
        return [vars(value)]
    if isinstance(value, typing.ForwardRef):
        return value.__forward_arg__
    if isinstance(value, typing.TypeVar):
        return [value.__name__, value.__bound__, value.__constraints__]
    if kind.__name__ == "TypeAliasType":
        return [value.__value__]
    if origin := typing.get_origin(value):
        name = "Union" if origin in (typing.Union, UnionType) else origin
        return [name, *typing.get_args(value)]
    package = package_of(kind)
    if package in ("typing", "typing_extensions", "decimal", "fractions", "uuid", "zoneinfo"):
        return str(value)
    if package == "datetime":
        return [repr(value)]
    if package in _HTTP_LIBRARIES and kind.__name__ == "URL":
        return str(value)
    if package == "jinja2":
        return _of_jinja(value)
    if hasattr(kind, "__array__") and not is_users_object(kind):
        return _of_array(value)
    return None


def _of_jinja(value: Any) -> object | None:
    if render := getattr(value, "root_render_func", None):
        # A template keeps no source, only what it was compiled to.
        return [[each.__code__ for each in (render, *value.blocks.values())], value.environment]
    if hasattr(value, "get_template"):
        settings = {name: each for name, each in vars(value).items() if name != "cache"}
        del settings["policies"]
        for table, usual in (("filters", "FILTERS"), ("tests", "TESTS"), ("globals", "NAMESPACE")):
            given = getattr(sys.modules["jinja2.defaults"], f"DEFAULT_{usual}")
            settings[table] = {k: v for k, v in settings[table].items() if given.get(k) is not v}
        return SimpleNamespace(**settings)
    return None


def _of_array(value: Any) -> object:
    import numpy as np

    if hasattr(value, "columns"):
        columns = {str(name): value[name] for name in value.columns}
        return [columns, getattr(value, "index", None)]
    array = np.asarray(value)
    content = array.tolist() if array.dtype.hasobject else array.tobytes()
    is_series = package_of(type(value)) == "pandas" and hasattr(value, "index")
    return [str(array.dtype), array.shape, content, value.index if is_series else None]


def attributes_of(value: Any) -> dict[str, Any] | None:
    """`None` if it keeps what it holds out of Python's sight."""
    kind, found = type(value), None
    with contextlib.suppress(AttributeError):
        found = dict(object.__getattribute__(value, "__dict__"))
    for base in kind.__mro__:
        if "__slots__" in vars(base) or "__struct_fields__" in vars(base):
            found = found or {}
            for name, slot in vars(base).items():
                if isinstance(slot, MemberDescriptorType):
                    with contextlib.suppress(AttributeError):
                        found[name] = slot.__get__(value)
    return found and {name: each for name, each in found.items() if name not in _INCIDENTAL}


def settings_of(value: Any) -> dict[str, Any] | None:
    """The attributes of a library's object, without those that only say how far it has got."""
    kind = type(value)
    if any(package_of(base) in _HTTP_LIBRARIES for base in kind.__mro__) and hasattr(kind, "send"):
        inner = getattr(value, "inner", value)  # Wrapping a client does not make it another.
        sent = {"base_url": str(inner.base_url), "params": dict(inner.params)}
        return sent | {"headers": dict(inner.headers), "key": getattr(value, "_key", None)}
    found = attributes_of(value)
    if isinstance(value, random.Random):
        return {"state": value.getstate()}
    return found and {
        name: each
        for name, each in found.items()
        if not is_cached_property(kind, name)
        and not (name.startswith("_") and isinstance(each, bool | enum.Enum))
    }


def is_cached_property(kind: type, name: str) -> bool:
    members = (vars(base).get(name) for base in kind.__mro__)
    return any(type(each).__name__ == "cached_property" for each in members)


def pickled_form(value: Any) -> object:
    """What pickle would write, unwritten. It raises for what cannot be pickled."""
    with warnings.catch_warnings(action="ignore"):
        form = value.__reduce_ex__(4)
    if isinstance(form, str):
        return form
    return [*form[1:3], *(list(items or ()) for items in form[3:5])]


def loaded_templates(value: Any) -> list[str]:
    """The files that a Jinja environment has read, and will use again without opening them."""
    if package_of(type(value)) != "jinja2" or not getattr(value, "cache", None):
        return []
    return [each.filename for each in value.cache.values() if Path(each.filename or "").is_file()]


def memoised_results(function: Any) -> list[object]:
    """What a `functools.cache` holds. It has no public way to show that."""
    if not function.cache_info().currsize:
        return []
    own = function.__wrapped__, vars(function)
    held = [each for each in gc.get_referents(function) if not any(each is one for one in own)]
    if function.cache_parameters()["maxsize"] is None:
        return [each for each in held if type(each) is dict]
    links = [each for each in held if type(each) is dict and _holds_links(each)]
    return [each for each in held if not any(each is one for one in links)]


def _holds_links(table: dict[object, object]) -> bool:
    return type(next(iter(table.values()), None)).__name__ == "_lru_list_elem"


def annotations_of(owner: Any) -> dict[str, Any]:
    if sys.version_info >= (3, 14):
        return annotationlib.get_annotations(owner, format=annotationlib.Format.FORWARDREF)
    return inspect.get_annotations(owner)


def members_of(cls: type) -> dict[str, Any]:
    """What the class's own body defines."""
    if issubclass(cls, enum.Enum):
        found: dict[str, Any] = {name: [each.value] for name, each in cls.__members__.items()}
    else:
        found = {}
    for name, member in list(vars(cls).items()):
        if isinstance(member, staticmethod | classmethod):
            member = member.__func__
        elif isinstance(member, property):
            member = [member.fget, member.fset] if member.fset else member.fget
        elif isinstance(member, functools.cached_property):
            member = member.func
        if isinstance(member, FunctionType):
            # From Python 3.14, a class's annotations are a function, __annotate_func__.
            is_written = is_users_object(inspect.unwrap(member)) or not name.startswith("_")
            is_written &= not name.startswith("__annotate")
        else:
            is_slot = isinstance(member, MemberDescriptorType | GetSetDescriptorType)
            is_slot |= type(member).__name__ == "_tuplegetter"
            is_written = not is_slot and not _MADE_BY_PYTHON.fullmatch(name)
        if is_written:
            found.setdefault(name, member)
    return found


def fields_of(cls: Any) -> list[object]:
    """What a schema made of the class would say."""
    found: list[object] = list(annotations_of(cls).items())
    if dataclasses.is_dataclass(cls):
        for field in dataclasses.fields(cls):
            given = field.default, field.default_factory, dict(field.metadata)
            found.append({field.name: [each for each in given if each is not dataclasses.MISSING]})
    fields = getattr(cls, "model_fields", None)  # pydantic keeps them apart.
    if isinstance(fields, Mapping):
        found += ({name: dict(field.__repr_args__())} for name, field in fields.items())
        if any(base.__name__ == "BaseSettings" for base in cls.__mro__):
            names = tuple(name.upper() for name in fields)
            found.append({k: v for k, v in sorted(os.environ.items()) if k.upper().endswith(names)})
    return found + sorted(getattr(cls, "__optional_keys__", ()))
