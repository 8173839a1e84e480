"""Numbers and users' values as short phrases, the same in every medium."""

import itertools
import math
import re
from collections.abc import Iterable

from evalbook.records import Usage
from evalbook.values import Json, described, encode, printable

_NAME_WIDTH = 100
# Closer than this, two numbers differ only by floating point's rounding.
_ROUNDING = 1e-9


def brief(value: Json, width: int = 60) -> str:
    """A value on one line."""
    value = described(value)
    text = value if isinstance(value, str) else encode(value)
    line = printable(" ".join(text[: width * 4].split()))
    return line if len(line) <= width and len(text) <= width * 4 else f"{line[: width - 1]}…"


def name(value: Json) -> str:
    """Of a metric, a slice or a field. Long ones tend to differ at an end, so both ends stay."""
    value = described(value)
    text = value if isinstance(value, str) else encode(value)
    if text != " ".join(text.split()):
        text = encode(text)
    if len(text) > _NAME_WIDTH:
        text = f"{text[: _NAME_WIDTH // 2]}…{text[1 - _NAME_WIDTH // 2 :]}"
    return printable(text) or "(empty)"


def directed(metric: str, direction: str) -> str:
    return f"{name(metric)} (lower is better)" if direction == "minimize" else name(metric)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(phrases: Iterable[str], most: int = 5) -> str:
    """As "a, b and 3 more". For quotes, pass `map(repr, names)`."""
    phrases = list(phrases)
    shown = ", ".join(phrases[:most])
    return f"{shown} and {len(phrases) - most:,} more" if len(phrases) > most else shown


def first_few(phrases: Iterable[str], most: int = 5) -> str:
    """As "a, b, …", where the count is told elsewhere."""
    phrases = list(itertools.islice(phrases, most + 1))
    return ", ".join([*phrases[:most], "…"] if len(phrases) > most else phrases)


def tallies(counts: dict[str, int]) -> list[str]:
    """As "3 failed", for each count that is not 0."""
    return [f"{number:,} {what}" for what, number in counts.items() if number]


def number(value: float | None, more: int = 0) -> str:
    """With three decimals and `more`, or as many as show that it is not whole."""
    if value is None:
        return "–"
    if not abs(value) < 1000:
        return f"{value:,.{more}f}" if abs(value) < 1e15 else f"{value:.{3 + more}g}"
    if 0 < abs(value) < 0.001:
        return f"{value:.{2 + more}g}"
    decimals, gap = 3 + more, abs(value - round(value))
    if gap > _ROUNDING and round(value, decimals).is_integer():
        decimals = math.ceil(-math.log10(gap) + _ROUNDING)
    return f"{value + 0.0:.{decimals}f}"


def scores(*values: float) -> list[str]:
    """Each as short as can be, with enough digits to tell apart those that differ."""
    distinct = len({f"{each:.9g}" for each in values})
    for more in range(9):
        texts = [number(float(each), more) for each in values]
        if len(set(texts)) >= distinct:
            break
    return [re.sub(r"\.0+$|(\.\d+?)0+$", r"\1", each) for each in texts]


def duration(seconds: float) -> str:
    if seconds < 0.001:
        return f"{seconds * 1e6:.0f} µs"
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def age(seconds: float) -> str:
    return f"{seconds / 86400:.0f} days" if seconds >= 2 * 86400 else duration(seconds)


def dollars(cost: float | None, column: Iterable[float | None] = ()) -> str:
    """With its `column`, it has the same decimals as the others: two digits of the smallest."""
    if cost is None:
        return "cost unknown"
    if known := [each for each in column if each]:
        most = min(6, max(2, 1 - math.floor(math.log10(min(map(abs, known))))))
        needed = max(len(f"{each:.{most}f}".rstrip("0").partition(".")[2]) for each in known)
        return f"${cost:,.{max(2, needed) if round(min(known), most) else most}f}"
    return f"${cost:,.2f}" if cost == 0 or round(cost, 6) >= 0.1 else f"${cost:.6f}".rstrip("0")


def examples_needed(needed: int, present: int) -> str:
    """A rough count of examples to two digits, which stays above those that there are."""
    return f"{max(present + 1, int(float(f'{needed:.2g}'))):,}"


def confidence(alpha: float) -> str:
    return f"{100 * (1 - alpha):g}%"


def tail(text: str, start: int) -> str:
    """From `start` on, with a mark for what is left out."""
    return f"…{text[start:]}" if start else text


def usage(spent: Usage) -> str:
    cost = dollars(spent.cost) + paid(spent.cost, spent.paid)
    if not spent.input_tokens and not spent.output_tokens and spent.cost:
        return cost  # No call takes no tokens, so they are not known.
    return f"{spent.input_tokens:,} tokens in, {spent.output_tokens:,} out, {cost}"


def paid(cost: float | None, paid: float | None) -> str:
    """Follows a cost, if less was paid."""
    return "" if paid is None or paid == cost else f" (paid {dollars(paid)})"


def interval(ends: tuple[float, float] | None) -> str:
    return f"[{number(ends[0])}, {number(ends[1])}]" if ends else "–"


def p_value(value: float | None) -> str:
    return "<0.001" if value is not None and value < 0.001 else number(value)
