"""The state of the checkout that an experiment runs in."""

import subprocess

from evalbook.records import GitState

_STATUS = ("git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno")


def git_state() -> GitState | None:
    """`None` outside a checkout, or without git. Untracked files do not make it dirty."""
    try:
        status = subprocess.run(_STATUS, capture_output=True, check=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return None
    lines = status.stdout.decode(errors="replace").splitlines()
    headers = dict(line[2:].split(" ", 1) for line in lines if line.startswith("# "))
    commit, branch = headers["branch.oid"], headers["branch.head"]
    return GitState(
        commit=None if commit == "(initial)" else commit,
        branch=None if branch == "(detached)" else branch,
        dirty=len(lines) > len(headers),
    )
