"""A judge's prompt: its variables, such as `{output}`, its media, and the ready-made ones."""

import base64
import itertools
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, TypeAlias

from evalbook.attachments import Attachment, replaced
from evalbook.errors import DataError, UsageError, suggest
from evalbook.evaluators.fields import Fields, as_text, parsed_if_json, quoted, unwrapped
from evalbook.evaluators.prose import without_reasoning_blocks
from evalbook.records import Example
from evalbook.tracing.task_trace import NOTHING_TRACED, READINGS, TaskTrace
from evalbook.values import Json, to_json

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

OUTPUT_NAMES = ("output", "experiment_output")
EXPECTED_NAMES = ("expected", "reference", "dataset_output")
EXAMPLE_NAMES = ("input", *EXPECTED_NAMES, "metadata", "example", "dataset_row")

_REPLY_NAMES = (*OUTPUT_NAMES, "first", "second", "response")
_KEY = re.compile(r"\[([^\[\]{}]+)\]|\.(\w+)")
_BRACES = re.compile(rf"\{{\{{|\}}\}}|\{{(?P<name>\w+)(?P<keys>(?:{_KEY.pattern})*)\}}|[{{}}]")
_ESCAPE_HINT = "For a brace that is just text, write {{ or }}."

_CORRECTNESS = """\
Is the response a correct answer to the request? Take the reference as true.

<request>
{input}
</request>
<reference>
{expected}
</reference>
<response>
{output}
</response>

Say "yes" if the response gives the reference's answer, in any words, and nothing in it
contradicts the reference. Say "no" if it gives another answer, leaves out a part that the
request asks for, hedges between answers or does not answer. Style and length do not count."""

_FAITHFULNESS = """\
Is every claim in the response supported by the context?

<context>
{input[context]}
</context>
<response>
{output}
</response>

Say "yes" if each claim is stated in the context or follows directly from it. A response that
claims nothing, such as one that says it does not know, is a "yes". Say "no" if any claim
contradicts the context or goes beyond it, even a claim that you know to be true."""

_RELEVANCE = """\
Does the response address the request?

<request>
{input}
</request>
<response>
{output}
</response>

Say "yes" if it deals with what was asked and stays on that subject. Say "no" if it answers
another question, evades this one or is mostly about something else. Whether it is true does
not count."""

PROMPTS: Mapping[str, str] = MappingProxyType(
    {"correctness": _CORRECTNESS, "faithfulness": _FAITHFULNESS, "relevance": _RELEVANCE}
)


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
            parts += (_media_part(re.sub(_LINE_BREAK, "", piece)) for piece in pieces)
        elif (text := "".join(pieces)).strip():  # Anthropic refuses a blank part.
            parts.append({"type": "text", "text": text})
    return parts


def _media_part(url: str) -> dict[str, Any]:
    media_type, _, data = url.removeprefix("data:").partition(";base64,")
    if media_type in _SOUNDS:
        return {"type": "input_audio", "input_audio": {"data": data, "format": _SOUNDS[media_type]}}
    if media_type == _PDF:
        return {"type": "file", "file": {"filename": "document.pdf", "file_data": url}}
    return {"type": "image_url", "image_url": {"url": url}}


@dataclass(frozen=True, slots=True)
class Variable:
    written: str
    name: str
    keys: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Template:
    """Filled in one pass, so that braces in users' data stay text."""

    parts: tuple[str | Variable, ...]
    fields: Fields

    @classmethod
    def parse(cls, prompt: object, offered: Sequence[str], fields: Fields) -> "Template":
        if not isinstance(prompt, str) or not prompt.strip():
            raise UsageError(f"prompt must be text that is not empty, not {prompt!r}.")
        parts: list[str | Variable] = []
        end = 0
        for found in _BRACES.finditer(prompt):
            parts += [prompt[end : found.start()], _part(found, offered)]
            end = found.end()
        return cls((*parts, prompt[end:]), fields)

    @property
    def variables(self) -> list[Variable]:
        return [part for part in self.parts if isinstance(part, Variable)]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(variable.name for variable in self.variables))

    @property
    def shown_apart(self) -> list[tuple[str, ...]]:
        """The parts of the output that `{output}` leaves out, since they have their own place."""
        paths = [each.keys for each in self.variables if each.name in OUTPUT_NAMES]
        return [path for path in paths if path] if () in paths else []

    def fill(self, value_of: Callable[[str], Any]) -> Prompt:
        prompt: Prompt = []
        for part in self.parts:
            if isinstance(part, str):
                prompt.append(part)
            else:
                prompt += prompt_of(self._value(part, value_of(part.name)), part.written)
        return prompt

    def require_supplied(self, examples: Iterable[Example]) -> None:
        """Refuse a variable that no example supplies. One that only some lack fails there."""
        waiting = [each for each in self.variables if each.name in EXAMPLE_NAMES]
        problems: dict[Variable, DataError] = {}
        for example in examples:
            for variable in list(waiting):
                try:
                    self._value(variable, example_value(example, variable.name))
                    waiting.remove(variable)
                except DataError as error:
                    problems.setdefault(variable, error)
            if not waiting:
                return
        if problems:
            raise UsageError(
                f"No example supplies the prompt's {waiting[0].written}. {problems[waiting[0]]}"
            )

    def _value(self, variable: Variable, value: Any) -> Json:
        if variable.name == "trace" and variable.keys and variable.keys[0] in READINGS:
            value = {
                variable.keys[0]: to_json(getattr(TaskTrace(value), variable.keys[0]), "trace")
            }
            if value == {"transcript": ""}:
                raise DataError(f"{variable.written} is empty. {NOTHING_TRACED}")
        elif variable.name in ("example", "trace"):
            value = to_json(value, variable.name)
        elif variable.name in EXPECTED_NAMES:
            value = _holder(variable, value, self.fields.expected(value))
        elif variable.name in OUTPUT_NAMES:
            value = _holder(variable, value, self.fields.output(value))
            if not variable.keys:
                value = _without(value, self.shown_apart) or value
        place = variable.name
        for key in variable.keys:
            value, place = _member(value, key, place), f"{place}[{key}]"
        if not variable.keys and variable.name not in ("metadata", "dataset_row", "example"):
            value = unwrapped(value)
        if variable.name in _REPLY_NAMES:
            value = without_reasoning_blocks(value)
        is_expected = variable.name in EXPECTED_NAMES or place.startswith("example[output]")
        empty = _is_blank(value) if is_expected else value is None
        if empty and variable.name not in (*OUTPUT_NAMES, "first", "second"):
            raise DataError(f"{variable.written} is empty, and a judge is never shown a blank.")
        return value


def example_value(example: Example, name: str) -> Any:
    if name == "example":
        return example
    return example.output if name in EXPECTED_NAMES else example[name]


def _holder(variable: Variable, whole: Json, picked: Json) -> Json:
    """A key is looked up in the field that `output_key` or `expected_key` picks, then beside it."""
    if not variable.keys or (isinstance(picked, dict) and variable.keys[0] in picked):
        return picked
    return whole if isinstance(whole, dict) and variable.keys[0] in whole else picked


def _without(value: Json, paths: Sequence[tuple[str, ...]]) -> Json:
    if not paths or not isinstance(value, dict | list):
        return value
    kept = {}
    for key, member in value.items() if isinstance(value, dict) else enumerate(value):
        names = (key,) if isinstance(value, dict) else (str(key), str(key - len(value)))
        below = [path[1:] for path in paths if path[0] in names]
        if () not in below and ((rest := _without(member, below)) or not below):
            kept[key] = rest
    return kept if isinstance(value, dict) else list(kept.values())


def _is_blank(value: Json) -> bool:
    cells = value.values() if isinstance(value, dict) else [value]
    return all(cell is None or (isinstance(cell, str) and not cell.strip()) for cell in cells)


def _part(found: re.Match[str], offered: Sequence[str]) -> str | Variable:
    if found[0] in ("{{", "}}"):
        return found[0][0]
    if found["name"] is None:
        near = found.string[max(0, found.start() - 15) : found.end() + 25]
        raise UsageError(
            f"The prompt has a {found[0]} that belongs to no variable, in {near!r}. A variable "
            f"looks like {{input}} or {{input[question]}}. {_ESCAPE_HINT}"
        )
    if found["name"] not in offered:
        raise UsageError(
            f"The prompt's {found[0]} is unknown. {suggest(found['name'], offered)} "
            f"A field of the input is {{input[{found['name']}]}}. {_ESCAPE_HINT}"
        )
    keys = ((key or attribute).strip("'\"") for key, attribute in _KEY.findall(found["keys"]))
    variable = Variable(found[0], found["name"], tuple(keys))
    first = variable.keys[0] if variable.name == "trace" and variable.keys else "0"
    if first not in READINGS and not re.fullmatch(r"-?\d+", first):
        raise UsageError(f"The prompt's {found[0]} is unknown. {suggest(first, READINGS)}")
    return variable


def _member(value: Json, key: str, place: str) -> Json:
    if isinstance(value, dict):
        if key not in value:
            raise DataError(f"{place} has no key {key!r}. {suggest(key, value)}")
        return value[key]
    is_index = isinstance(value, list) and re.fullmatch(r"-?\d+", key)
    if is_index and -len(value) <= int(key) < len(value):
        return value[int(key)]
    raise DataError(f"{place} has no [{key}]: it is {quoted(value)}.")
