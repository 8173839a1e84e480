"""Gives a function that runs users' code its full signature, and its awaitable twin."""

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeAlias, TypeVar, cast, get_args, get_type_hints

from evalbook.engine.options import Options
from evalbook.engine.scheduler import awaited
from evalbook.errors import suggest

Function = TypeVar("Function", bound=Callable[..., Any])
Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

# Editors that use Jedi know no ParamSpec. They pass over quoted aliases, and find a twin's
# parameters by following its `*arguments`, as long as that has no annotation.
Blocking: TypeAlias = "Callable[Arguments, Returned]"
Twin: TypeAlias = "Callable[Arguments, Coroutine[Any, Any, Returned]]"


def takes_options(function: Function) -> Function:
    """Spell out `**options: Unpack[Group]` for `help()` and notebooks, and refuse other names."""
    signature = inspect.signature(function)
    *parameters, options = signature.parameters.values()
    [group] = get_args(options.annotation)
    defaults = inspect.signature(Options).parameters
    parameters += (
        defaults[name].replace(annotation=hint) for name, hint in get_type_hints(group).items()
    )
    hints = {each.name: each.annotation for each in parameters}

    @functools.wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        for name in keywords:
            if name not in hints:
                raise TypeError(
                    f"{function.__name__}() got an unexpected keyword argument {name!r}. "
                    f"{suggest(name, hints)}"
                )
        return function(*arguments, **keywords)

    vars(checked)["__signature__"] = signature.replace(parameters=parameters)
    checked.__annotations__ = hints | {"return": signature.return_annotation}
    return cast(Function, checked)


def awaitable(function: "Blocking[Arguments, Returned]") -> "Twin[Arguments, Returned]":
    """The `async_` twin of a function that runs plans. A cancellation interrupts it."""

    @functools.wraps(function)
    async def twin(*arguments, **keywords) -> Returned:  # type: ignore[no-untyped-def]
        return await awaited(lambda: function(*arguments, **keywords))

    twin.__name__ = twin.__qualname__ = f"async_{function.__name__}"
    described = (inspect.getdoc(function) or "").partition(">>> ")[0]
    twin.__doc__ = f"`{function.__name__}`, on the running event loop.\n\n{described}"
    return twin


def as_keywords(scope: dict[str, Any]) -> dict[str, Any]:
    """A function's `locals()` on entry, with its `**options` among the rest."""
    keywords: dict[str, Any] = scope | scope["options"]
    del keywords["options"]
    return keywords
