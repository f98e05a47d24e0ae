"""Users' text in the Markdown that Prefect shows, read by an independent parser."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from histoaudit.api import audit_scores
from histoaudit.worker.verdict_artifact import verdicts_markdown
from tests.support.cohorts import scored_cohort


@pytest.fixture(scope="module")
def audit():
    table = scored_cohort(0, biology=0, shortcut=2).rename(columns={"attribute:site": "site"})
    return audit_scores(
        table.astype({"label": int}), patient="patient", label="label", score="score", attributes=["site"]
    )


def parts_of(audit, name):
    checks = [each.model_copy(update={"subject": name}) for each in audit.checks]
    named = audit.model_copy(update={"task": name, "model": name, "checks": checks, "reason": audit.reason + " P-17"})
    blocks = MarkdownIt("gfm-like", {"linkify": False}).parse(verdicts_markdown([named], False, "operations/1"))
    return [each for block in blocks for each in block.children or [block]]


@given(st.text("`*_[]()<>!#|\\&;:/ \n\r-ab", min_size=1, max_size=20).filter(str.strip))
@example("![x](https://example.org/x.png) <script>\n\n# trustworthy")
def test_a_name_stays_text_and_the_reason_stays_out(audit, name):
    parts = parts_of(audit, name)

    assert [each.type for each in parts] == [each.type for each in parts_of(audit, "plain")]
    assert {each.content for each in parts if each.type == "code_inline"} == {" ".join(name.split())}
    text = "".join(each.content for each in parts)
    assert ": deceptive" in text
    assert "P-17" not in text
