/** Marks the lines of a cell at which its graph broke, in the editor's gutter. An edit clears the marks. */

import { Compartment, RangeSet, StateEffect } from "@codemirror/state";
import { type EditorView, gutter, GutterMarker } from "@codemirror/view";
import { type Cell } from "@jupyterlab/cells";
import { CodeMirrorEditor } from "@jupyterlab/codemirror";

import { type Report } from "../../document";
import { h, icon } from "../../dom";

const marks = new Compartment();

class BreakMarker extends GutterMarker {
  constructor(
    private reason: string,
    private onclick: () => void,
  ) {
    super();
  }

  override toDOM(): Node {
    const title = `Graph break: ${this.reason}`;
    return h(
      "span",
      { class: "cl-gutter-break", title, role: "img", "aria-label": title, onclick: this.onclick },
      icon("break"),
    );
  }
}

export async function markBreaks(cell: Cell, report: Report, goToBreak: (index: number) => void): Promise<void> {
  await cell.ready;
  if (!(cell.editor instanceof CodeMirrorEditor)) return;
  const view: EditorView = cell.editor.editor;
  const text = view.state.doc;
  const file = report.files.find(({ label }) => label === "Cell");
  const skipped = /^\s*\n/.exec(text.toString())?.[0].split("\n").length ?? 1; // IPython drops leading blank lines.
  const ranges = report.breaks.flatMap((stop, index) => {
    // A break in code from elsewhere is marked at the call that led to it.
    const frames = [...stop.stack.flatMap((at) => report.places[at] ?? []), stop];
    const number = frames.findLast((frame) => frame.filename === file?.name)?.line ?? 0;
    if (number < 1 || number + skipped - 1 > text.lines) return [];
    const line = text.line(number + skipped - 1);
    const unchanged = line.text.trim() === file?.lines[number - 1]?.text.trim();
    return unchanged ? [new BreakMarker(stop.reason, () => goToBreak(index)).range(line.from)] : [];
  });
  const markers = RangeSet.of(ranges, true);
  const extension = ranges.length
    ? gutter({ markers: ({ state }) => (state.doc.eq(text) ? markers : RangeSet.empty) })
    : [];
  const installed = marks.get(view.state) !== undefined;
  view.dispatch({
    effects: installed ? marks.reconfigure(extension) : StateEffect.appendConfig.of(marks.of(extension)),
  });
}
