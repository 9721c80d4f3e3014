/** Marks the lines of a cell at which its graph broke, in the editor's gutter. An edit clears the marks. */

import { Compartment, type Extension, RangeSet, StateEffect, type Text } from "@codemirror/state";
import { type EditorView, gutter, GutterMarker } from "@codemirror/view";
import { type Cell } from "@jupyterlab/cells";
import { CodeMirrorEditor } from "@jupyterlab/codemirror";

import { type Report } from "../../document";
import { h, icon } from "../../dom";
import { groupBy } from "../../format";
import { isAt, offsetOf } from "./cells";

const marks = new Compartment();

/** One for all the breaks of a line. Each click goes to the next of them. */
class BreakMarker extends GutterMarker {
  private clicks = 0;

  constructor(
    private breaks: { index: number; reason: string }[],
    private goToBreak: (index: number) => void,
  ) {
    super();
  }

  override toDOM(): Node {
    const { breaks } = this;
    const title = breaks.map(({ reason }) => `Graph break: ${reason}`).join("\n");
    const onclick = () => this.goToBreak(breaks[this.clicks++ % breaks.length]?.index ?? 0);
    const attributes = { class: "cl-gutter-break", title, role: "img", "aria-label": title, onclick };
    return h("span", attributes, icon("break"), breaks.length > 1 && `${breaks.length}`);
  }
}

export async function markBreaks(cell: Cell, report: Report, goToBreak: (index: number) => void): Promise<void> {
  const file = report.files.find(({ label }) => label === "Cell");
  if (!file) return;
  await configure(cell, (text) => {
    const lines = text.toJSON();
    const offset = offsetOf(file, lines);
    const breaks = report.breaks.map((stop, index) => {
      // A break in code from elsewhere is marked at the call that led to it.
      const frames = [...stop.stack.flatMap((at) => report.places[at] ?? []), stop];
      return { index, reason: stop.reason, line: frames.findLast(({ filename }) => filename === file.name)?.line };
    });
    const byLine = groupBy(breaks, ({ line }) => line ?? []);
    const ranges = file.lines.flatMap((line) => {
      const here = byLine.get(line.number);
      if (!here || !isAt(line, lines, offset)) return [];
      return new BreakMarker(here, goToBreak).range(text.line(line.number + offset).from);
    });
    const markers = RangeSet.of(ranges, true);
    return ranges.length ? gutter({ markers: ({ state }) => (state.doc.eq(text) ? markers : RangeSet.empty) }) : [];
  });
}

export function clearBreaks(cell: Cell): Promise<void> {
  return configure(cell, () => []);
}

async function configure(cell: Cell, extensionFor: (text: Text) => Extension): Promise<void> {
  await cell.ready;
  if (cell.isDisposed || !(cell.editor instanceof CodeMirrorEditor)) return;
  const view: EditorView = cell.editor.editor;
  const extension = extensionFor(view.state.doc);
  const installed = marks.get(view.state) !== undefined;
  view.dispatch({
    effects: installed ? marks.reconfigure(extension) : StateEffect.appendConfig.of(marks.of(extension)),
  });
}
