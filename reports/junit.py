"""JUnit XML: a suite for each backend and a case for each cell, laid out as pytest does."""

from __future__ import annotations

import math
from collections import defaultdict
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from parity.core.results import Result, Results

from . import digest, lists
from .text import printable

_TAGS = {"failed": "failure", "error": "error", "skipped": "skipped", "tolerated": "skipped"}
_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
_MOST_FINDINGS = 10


def render(results: Results) -> str:
    items: dict[object, list[lists.Item]] = defaultdict(list)
    for item in lists.attention(results, grouped=False):
        items[item.backend, item.cell].append(item)
    blamed = {
        (c.sides[m.side].backend, c.cell)
        for c in results.comparisons
        for m in c.mismatches
        if results.fails(m.finding, c.sides[m.side])
    }

    root = Element("testsuites", name="activation-parity")
    suites: dict[str, Element] = {}
    failing = dict.fromkeys((r.backend, r.cell) for r, f in results.found if results.fails(f, r))
    places = {key: place for place, key in enumerate(failing)}
    for result in sorted(results.results, key=lambda r: places.get((r.backend, r.cell), math.inf)):
        name, key = printable(result.backend), (result.backend, result.cell)
        if name not in suites:
            suites[name] = SubElement(root, "testsuite", name=name)
        cell = printable(str(result.cell))
        case = SubElement(suites[name], "testcase", classname=name, name=cell)
        outcome = "failed" if key in blamed else results.outcome(result)
        if outcome != "passed" and not (
            outcome == "tolerated" and digest.is_tolerated(results, result)
        ):
            _explain(SubElement(case, _TAGS[outcome]), outcome, result, items[key])
    if results.exit_status == 2 and root.find(".//error") is None:
        suite = SubElement(root, "testsuite", name="parity")
        case = SubElement(suite, "testcase", classname="parity", name="something was graded")
        SubElement(case, "error", message="nothing was graded")

    for element in (root, *root):
        for count, tag in _COUNTED.items():
            element.set(count, str(len(element.findall(f".//{tag}"))))
    del root.attrib["skipped"]  # Jenkins's junit-10.xsd has it on a suite only.
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode")


def _explain(element: Element, outcome: str, result: Result, items: list[lists.Item]) -> None:
    if outcome == "tolerated":
        kind, message = "xfail", result.findings[0].reason or result.findings[0].worst.remark
    elif items:
        kind, message = items[0].tag, items[0].text
    else:
        kind, message = result.status, result.reason
    element.set("type", kind)
    element.set("message", printable(message))
    if outcome == "failed":
        findings = digest.news_first(result)[:_MOST_FINDINGS]
        lines = [
            f"{f.standing or ''} {f.impact}: {digest.describe(f, result.cell)} {digest.why(f)}"
            for f in findings
        ]
        lines.append(f"ran {result.provenance}")
        element.text = "\n".join(printable(line.strip()) for line in lines)
