"""The bytes of the attachments that pages show."""

import re

from fastapi import Response

from evalbook.errors import NotFoundError
from evalbook.report.html.values import served_type
from evalbook.server.pages.visits import Visiting, new_router

# An element of a page ignores the disposition. Opened on its own, a file is saved and never run.
_HEADERS = {
    "accept-ranges": "bytes",
    "cache-control": "private, max-age=31536000",
    "content-disposition": "attachment",
    "content-security-policy": "default-src 'none'; style-src 'unsafe-inline'; sandbox",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
}
_RANGE = re.compile(r"bytes=([0-9]{1,18})-([0-9]{0,18})")

router = new_router()


@router.get("/attachments/{digest}")
def attachment(visit: Visiting, digest: str) -> Response:
    if (data := visit.store.attachment(digest)) is None:
        raise NotFoundError("There is no such attachment. What used it may have been deleted.")
    media_type = served_type(visit.text("type") or "")
    # A player can seek only if it is given ranges.
    if asked := _RANGE.fullmatch(visit.request.headers.get("range", "")):
        first, last = int(asked[1]), min(int(asked[2] or len(data)), len(data) - 1)
        if first <= last:
            headers = _HEADERS | {"content-range": f"bytes {first}-{last}/{len(data)}"}
            return Response(data[first : last + 1], 206, headers, media_type)
    return Response(data, 200, _HEADERS, media_type)
