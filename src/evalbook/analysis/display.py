"""What every result can do. How it looks is up to its view: see `report/forms.py`."""

from types import ModuleType

from rich.console import RenderableType

from evalbook.values import Json, described, to_json


class Reported:
    """A result, which prints itself. A dataclass needs `repr=False` to inherit that.

    Its members with an underscore are hidden from users, not from evalbook's own views and pages.
    """

    def to_markdown(self) -> str:
        """The printed form, for a pull-request comment.

        >>> experiment = run_experiment([{"input": "a"}], str.upper, progress=False)
        >>> experiment.summary().to_markdown().startswith("**upper: completed")
        True
        """
        return str(_forms().as_markdown(self))

    def to_dict(self) -> dict[str, Json]:
        """Every field as strict JSON, and the opening sentence as `headline`.

        >>> run_experiment([{"input": "a"}], str.upper, progress=False).summary().to_dict()["runs"]
        1
        """
        fields = described(to_json(self._fields(), type(self).__name__))
        return {"headline": _forms().headline(self), **fields}

    def _fields(self) -> object:
        return self

    def __repr__(self) -> str:
        return str(_forms().as_text(self))

    def __rich__(self) -> RenderableType:
        shown: RenderableType = _forms().for_terminal(self)
        return shown

    def _repr_html_(self) -> str:
        return str(_forms().as_html(self, "notebook"))


def _forms() -> ModuleType:
    # The one import that points upwards. It waits, since report/ imports these results.
    from evalbook.report import forms

    return forms
