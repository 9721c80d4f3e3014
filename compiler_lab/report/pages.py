"""A report as HTML: a script-free summary, and a self-contained page with the whole explorer.

The summary is what GitHub and nbconvert show. The page starts out as that summary, so it still says
something where scripts are off or the viewer has not been built.
"""

from __future__ import annotations

from html import escape
from importlib import resources

from compiler_lab.report import text
from compiler_lab.report.document import Document
from compiler_lab.report.verdict import leading

_MOST_BREAKS = 20

_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:; \
script-src 'unsafe-inline' 'wasm-unsafe-eval'; worker-src blob:">
<title>{title} · Compiler Lab</title>
<style>html, body, main {{ height: 100%; margin: 0; font-family: system-ui, sans-serif }}</style>
</head>
<body>
<main>{summary}</main>
<script type="text/plain" id="report">{packed}</script>
<script type="text/plain" id="layout">{layout}</script>
<script>{viewer}</script>
</body>
</html>
"""


def bundle(name: str) -> str | None:
    """One of the scripts that the extension's build writes, if it has been run."""
    path = resources.files("compiler_lab.report") / "static" / name
    return path.read_text(encoding="utf-8") if path.is_file() else None


def page(document: Document, packed: str) -> str:
    """`packed` is base64, and the bundler escapes any closing script tag, so none of these can end its element."""
    return _PAGE.format(
        title=escape(document.title),
        summary=summary(document),
        packed=packed,
        layout=bundle("layout.js") or "",
        viewer=bundle("page.js") or "",
    )


def packed_in(page: bytes) -> bytes | None:
    """None unless it is a page. A JSON report may quote this very tag, but then its quotation marks are escaped."""
    _, tag, rest = page.partition(b'<script type="text/plain" id="report">')
    return rest.partition(b"</script>")[0] if tag else None


def summary(document: Document) -> str:
    verdict = document.verdict
    unfinished = document.run and document.run.outcome == "running"  # A summary is read long after it was written.
    detail = "This was saved before the run ended." if unfinished else verdict.detail
    parts = [f"<p><strong>Compiler Lab: {escape(verdict.headline)}</strong><br>{escape(detail)}</p>"]
    items = [f"<li>{escape(advice)}</li>" for advice in leading(document)[:3]]
    items += [f"<li><strong>Compiler fault:</strong> {escape(error)}</li>" for error in document.errors]
    for stop in document.breaks[:_MOST_BREAKS]:
        where = escape(document.label(stop.filename, stop.line))
        items.append(f"<li><strong>Graph break at {where}:</strong> {escape(stop.reason)} {escape(stop.hint)}</li>")
    items += (f"<li>{escape(note)}</li>" for note in document.notes)
    if items:
        parts.append(f"<ul>{''.join(items)}</ul>")
    if document.comparison and (document.comparison.kind == "engines" or "compare" in document.show):
        parts.append(f"<pre>{escape(text.printable(text.comparison(document.comparison)))}</pre>")
    for kernel in document.kernels[:1]:
        source = "\n".join(line.text for line in kernel.text)
        parts.append(f"<p>The first kernel:</p><pre><code>{escape(source)}</code></pre>")
    # The classes keep MathJax from reading the user's dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
