"""The command line as a process of its own: `evalbook` and `python -m evalbook`."""

import gc
import sys


def start() -> None:
    # A command's modules stay to the end, so the collector need not walk them as they load, nor
    # at exit. The user's code is loaded later, and collected as usual.
    gc.disable()
    try:
        from evalbook.cli import main

        if sys.argv[1:]:
            main.get_command(main.context_class(main), sys.argv[1])
    except KeyboardInterrupt:
        sys.exit(130)
    gc.freeze()
    gc.enable()
    main(prog_name="evalbook")


if __name__ == "__main__":
    start()
