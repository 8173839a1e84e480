"""Find out whether a change made your LLM system better.

The public interface is the names below and `evalbook.evaluators`. Every other module is private.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evalbook._exports import *  # noqa: F403
else:

    def __getattr__(name):
        # Loading waits for the first use, which keeps `import evalbook` and `--help` quick.
        if name in ("evaluators", "words"):
            return importlib.import_module(f"evalbook.{name}")
        if name == "harness":  # In a worker, loading all the rest would pass for a task's latency.
            return importlib.import_module("evalbook.engine.harness").harness
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("evalbook")
        if name == "__all__" or not name.startswith("_"):
            exports = importlib.import_module("evalbook._exports")
            globals().update(
                {each: getattr(exports, each) for each in ("__all__", *exports.__all__)}
            )
        try:
            return globals()[name]
        except KeyError:
            raise AttributeError(f"module 'evalbook' has no attribute {name!r}") from None

    def __dir__():
        return __getattr__("__all__")
