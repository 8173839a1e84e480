"""A check as JUnit XML, which CI services show as test results."""

import re
from collections.abc import Sequence
from xml.etree import ElementTree

from evalbook.analysis.gate import Finding
from evalbook.report.words import printable


def junit_xml(name: str, findings: Sequence[Finding]) -> bytes:
    """A test case for each condition. A bad score is a failure, and a broken run an error."""
    errors = sum(each.broken for each in findings)
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        name=_legal(name),
        tests=str(len(findings)),
        failures=str(sum(not each.passed for each in findings) - errors),
        errors=str(errors),
    )
    for finding in findings:
        case = ElementTree.SubElement(
            suite, "testcase", classname=_legal(f"evalbook.{name}"), name=_legal(finding.name)
        )
        message = _legal(finding.message)
        if finding.passed:
            ElementTree.SubElement(case, "system-out").text = message
        else:
            tag = "error" if finding.broken else "failure"
            ElementTree.SubElement(case, tag, message=message).text = message
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return document


def _legal(text: str) -> str:
    """XML has no way to write control characters, nor these two."""
    return re.sub("[\ufffe\uffff]", "\ufffd", printable(text))
