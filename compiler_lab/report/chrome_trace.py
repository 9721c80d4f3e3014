"""A report's timeline in the Trace Event format, which Perfetto and Chrome's tracing page open."""

from __future__ import annotations

import json

from compiler_lab.report.document import Document


def chrome_trace(document: Document) -> str:
    profile = document.profile
    if profile is None or not profile.host:
        raise ValueError("This report has no timeline. Reports from explain(), watch() and %%compile do.")
    kernels = "Device" if profile.is_traced else "Kernels, laid out from their replayed times"
    events: list[dict[str, object]] = []
    for thread, (title, lane) in enumerate((("Host", profile.host), (kernels, profile.device), ("Idle", profile.idle))):
        events.append({"name": "thread_name", "ph": "M", "pid": 0, "tid": thread, "args": {"name": title}})
        for each in lane:
            where = document.label(each.filename, each.line) if each.line else ""
            name = each.name or ", ".join(filter(None, (each.kind, where)))
            start, end = round(each.start * 1e6, 3), round(each.end * 1e6, 3)
            times = {"ts": start, "dur": round(end - start, 3)}
            events.append(
                {"name": name, "cat": each.kind, "ph": "X", "pid": 0, "tid": thread, **times, "args": {"source": where}}
            )
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
