"""The view of a check, and its JUnit XML, which CI services show as test results."""

import re
from collections.abc import Iterator
from xml.etree import ElementTree

from evalbook import words
from evalbook.analysis.explanation import Depth
from evalbook.analysis.gate import Checked, Condition, largest_loss
from evalbook.report import comparison
from evalbook.report.blocks import Block, Headline, Outcomes, Section, Toned, Warnings
from evalbook.report.comparison_words import amount
from evalbook.values import printable


def view(checked: Checked, compact: bool, depth: Depth = "quick") -> Iterator[Block]:
    yield Warnings(checked.warnings)
    yield Headline(headline(checked))
    failed_first = sorted(checked.conditions, key=lambda each: each.passed)
    yield Outcomes([Toned(each.message, _outcome(each)) for each in failed_first])
    if checked.comparison:
        yield Section(comparison.body(checked.comparison, compact, depth))


def headline(checked: Checked) -> str:
    name, conditions, found = words.name(checked.name), checked.conditions, checked.comparison
    if failed := len(checked.reasons):
        return f"Check failed: {name} misses {failed} of {len(conditions)} conditions."
    passed = f"Check passed: {name} meets all {len(conditions)} conditions"
    if not found or found.verdict != "inconclusive":
        return f"{passed}."
    losses = {metric: largest_loss(each) for metric, each in found.metrics.items()}
    sizes = [
        f"{'any size' if loss is None else f'up to {amount(metric, loss)}'} in {words.name(metric)}"
        for metric, loss in losses.items()
        if loss is None or loss > 0
    ]
    return (
        f"{passed}, but a loss of {' or '.join(sizes)} is not ruled out." if sizes else f"{passed}."
    )


def _outcome(condition: Condition) -> str:
    return "passed" if condition.passed else "broken" if condition.broken else "failed"


def junit_xml(checked: Checked, seconds: float) -> bytes:
    """A test case for each condition. A bad score is a failure, and a broken run an error.

    The conditions share the `seconds` that the check took, since they are worked out together.
    """
    name, conditions = _legal(checked.name), checked.conditions
    errors = sum(each.broken for each in conditions)
    totals = {
        "tests": str(len(conditions)),
        "failures": str(len(checked.reasons) - errors),
        "errors": str(errors),
        "time": f"{seconds:.3f}",
    }
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, name=name, skipped="0")
    for condition in conditions:
        case = ElementTree.SubElement(
            suite,
            "testcase",
            classname=f"evalbook.{name}",
            name=_legal(condition.name),
            time=f"{seconds / len(conditions):.3f}",
        )
        message = _legal(condition.message)
        if condition.passed:
            ElementTree.SubElement(case, "system-out").text = message
        else:
            tag = "error" if condition.broken else "failure"
            ElementTree.SubElement(case, tag, message=message).text = message
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return document


def _legal(text: str) -> str:
    """XML has no way to write control characters, nor these two."""
    return re.sub("[\ufffe\uffff]", "\ufffd", printable(text))
