"""Lets a result print itself. How it looks is decided in `report/forms.py`."""

from types import ModuleType

from rich.console import RenderableType

from evalbook.values import Json, described, to_json


class Displayed:
    """For `print`, rich and notebooks. A dataclass needs `repr=False` to inherit it."""

    def __repr__(self) -> str:
        return str(_forms().plain(self))

    def __rich__(self) -> RenderableType:
        shown: RenderableType = _forms().terminal(self)
        return shown

    def _repr_html_(self) -> str | None:
        shown: str | None = _forms().notebook(self)
        return shown


class Reported(Displayed):
    """A result that is also posted as a comment, or read by a script."""

    def to_markdown(self) -> str:
        """The printed form, for a pull-request comment."""
        return str(_forms().markdown(self))

    def to_dict(self) -> dict[str, Json]:
        """Every field as strict JSON, and the opening sentence as `headline`."""
        return {
            "headline": _forms().headline(self),
            **described(to_json(self, type(self).__name__)),
        }


def _forms() -> ModuleType:
    # The one import that points upwards. It waits, since report/ imports these results.
    from evalbook.report import forms

    return forms
