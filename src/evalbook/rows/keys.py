"""Named keys and their roles, as stored."""

import hashlib
import secrets
from typing import NamedTuple

ROLES = VIEWER, LABELLER, EDITOR, ADMIN = "viewer", "labeller", "editor", "admin"
"""Each may do all that those before it may."""
SENDER = "sender"
"""An application's role, apart from those: it sends traces and feedback, and reads nothing."""
ALL_ROLES = (SENDER, *ROLES)


class KeyRow(NamedTuple):
    name: str
    role: str
    digest: str
    created_at: int
    revoked_at: int | None = None
    """A revoked key is kept, so that revoking the last one does not open the server."""


class SessionRow(NamedTuple):
    """A browser that is signed in."""

    digest: str
    """Of its cookie."""
    key_digest: str
    expires_at: int


def new_secret() -> str:
    return f"eb_{secrets.token_hex(24)}"


def digest_of(secret: str) -> str:
    """A secret is 192 random bits, so it needs neither a salt nor a slow hash."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
