"""The set of prims stays small and its page true."""

from pathlib import Path

from compiler_lab.prims import reference
from compiler_lab.prims.builder import PRIMS


def test_there_are_at_most_a_hundred():
    assert 50 < len(PRIMS) <= 100


def test_the_reference_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "prims.md"
    assert page.read_text() == reference.page(), "Run: python -m compiler_lab.prims.reference > docs/prims.md"
