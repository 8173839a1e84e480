"""Finds the media in what a judge is shown, so that they are not sent as text."""

import base64
import itertools
import re
import secrets
from typing import Any, TypeAlias

from evalbook.attachments.attachment import Attachment
from evalbook.attachments.nested import replaced
from evalbook.errors import DataError
from evalbook.evaluators.fields import as_text, parsed_if_json, quoted
from evalbook.jsonable import Json

_DATA_URL = re.compile(r"data:((?:image|audio|video)/[\w.+-]+|application/pdf)[^,\s]*;base64,")
_LINE_BREAK = r"\r?\n|(?:\\r)?\\n"  # As it is, or within JSON.
# Encoders for mail wrap their lines. A URL that trails off in dots is only a sample.
_IMAGE = re.compile(
    r"(data:image/(?!svg)[\w.+-]+(?:;[\w=.-]+)*;base64,"
    rf"(?=[\w+/])(?>(?:[\w+/]{{64,76}}(?:{_LINE_BREAK}))*[\w+/-]*=*))(?!\.\.\.|…)",
    re.ASCII,
)

# How PNG, JPEG, GIF, WebP or WAV, PDF and MP3 files begin in base64.
_ENCODED_FILE = re.compile(
    r"(iVBORw0KGg|[/_]9j[/_]|R0lGOD|UklGR|JVBERi0|SUQz)[\w+/\r\n-]{40,}=*", re.ASCII
)
_TYPE_KEYS, _DATA_KEYS = ("media_type", "mime_type", "mimeType"), ("data", "base64")
_SOUNDS = {"audio/wav": "wav", "audio/mpeg": "mp3"}
_PDF = "application/pdf"
_SENT = ("image/png", "image/jpeg", "image/gif", "image/webp", *_SOUNDS, _PDF)
_TEXT = re.compile(r"text/.+|application/(json|xml)|image/svg\+xml")


class Media(str):
    """A data URL."""


class Image(Media):
    """One that was found in text, as it was written."""


Prompt: TypeAlias = list[str]
"""Pieces of text and media, in order."""


def prompt_of(value: Json, variable: str) -> Prompt:
    """A value as text, with each attachment in its place."""
    token, media = secrets.token_hex(16), []

    def stand_in(attachment: Attachment) -> str:
        if _TEXT.fullmatch(attachment.media_type):
            return attachment.data.decode(errors="replace")
        if attachment.media_type not in _SENT:
            raise DataError(
                f"{variable} holds {attachment}, which a judge cannot be shown. Give it text, a "
                "PNG, JPEG, GIF or WebP image, a WAV or MP3 sound, or a PDF."
            )
        media.append(Media(attachment.data_url()))
        return token

    first, *rest = as_text(replaced(_with_attachments(value), stand_in)).split(token)
    prompt = pieces_of(first, variable)
    for each, text in zip(media, rest, strict=True):
        prompt += [each, *pieces_of(text, variable)]
    return prompt


def _with_attachments(value: Json) -> Json:
    """Providers other than OpenAI hold a file as bare base64, mostly beside its media type."""
    if isinstance(value, list):
        return list(map(_with_attachments, value))
    if isinstance(value, dict):
        kind = next((value[key] for key in _TYPE_KEYS if key in value), None)
        is_file = isinstance(kind, str) and "/" in kind and not _TEXT.fullmatch(kind)
        return {
            key: _decoded(each, kind)
            if is_file and key in _DATA_KEYS and isinstance(each, str)
            else _with_attachments(each)
            for key, each in value.items()
        }
    if not isinstance(value, str):
        return value
    if _ENCODED_FILE.fullmatch(value) or value.startswith(f"data:{_PDF};base64,"):
        return _decoded(value, None)
    if _ENCODED_FILE.search(value) and isinstance(parsed := parsed_if_json(value), list | dict):
        return _with_attachments(parsed)  # Messages in a table's cell.
    return value


def _decoded(text: str, media_type: str | None) -> Attachment:
    digits = "".join(text.rpartition(";base64,")[2].split()).rstrip("=")
    try:  # Gemini's SDK writes the alphabet for URLs.
        data = base64.b64decode(digits + "=" * (-len(digits) % 4), b"-_", validate=True)
    except ValueError:
        raise DataError(f"{quoted(text)} is not a whole file in base64. Give all of it.") from None
    return Attachment(data, media_type)


def pieces_of(text: str, variable: str) -> Prompt:
    if (whole := _DATA_URL.match(text)) and not _IMAGE.match(text):
        raise DataError(
            f"{variable} holds {whole[1]} data that a judge cannot be shown. "
            "Give it text, or a whole PNG, JPEG, GIF or WebP image."
        )
    return [Image(piece) if n % 2 else piece for n, piece in enumerate(_IMAGE.split(text))]


def content_of(prompt: Prompt) -> str | list[dict[str, Any]]:
    """A message's content. It is plain text where it can be, which every endpoint takes."""
    if not any(isinstance(piece, Media) for piece in prompt):
        return "".join(prompt)
    parts: list[dict[str, Any]] = []
    for are_media, pieces in itertools.groupby(prompt, lambda piece: isinstance(piece, Media)):
        if are_media:
            parts += (_part(re.sub(_LINE_BREAK, "", piece)) for piece in pieces)
        elif (text := "".join(pieces)).strip():  # Anthropic refuses a blank part.
            parts.append({"type": "text", "text": text})
    return parts


def _part(url: str) -> dict[str, Any]:
    media_type, _, data = url.removeprefix("data:").partition(";base64,")
    if media_type in _SOUNDS:
        return {"type": "input_audio", "input_audio": {"data": data, "format": _SOUNDS[media_type]}}
    if media_type == _PDF:
        return {"type": "file", "file": {"filename": "document.pdf", "file_data": url}}
    return {"type": "image_url", "image_url": {"url": url}}
