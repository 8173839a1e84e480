"""A check as JUnit XML, which CI services show as test results."""

import re
from xml.etree import ElementTree

from evalbook.analysis.gate import Checked
from evalbook.values import printable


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
