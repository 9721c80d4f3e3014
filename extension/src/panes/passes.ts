/**
 * A slider over the passes, with what each one did. Stages speak different languages, so a textual diff
 * would say nothing: each stretch of old rows is followed by the new rows that were made from it.
 */

import { h } from "../dom";
import { Listing } from "../listing";
import { type Model } from "../model";
import { type Row, type Sheet } from "../sheets";
import { type Pane } from "./pane";

export function passesPane(model: Model): Pane {
  const names = new Set(model.report.segments.flatMap(({ graph }) => graph?.stages.map(({ name }) => name) ?? []));
  const stages = model.sheets.filter((sheet) => names.has(sheet.name));
  const originals = new Map<Row, Row>();
  const listing = new Listing(model, "What the pass did", undefined, (row) => model.select(originals.get(row)));
  const caption = h("span", "cl-card-title");
  const slider = h("input", { type: "range", min: 1, max: stages.length - 1, value: 1, "aria-label": "Pass" });

  function draw(): void {
    const after = stages[slider.valueAsNumber];
    // It is not always the stage just before: the backward's fusion starts again from the partition.
    const parents = new Set(after?.rows.flatMap(model.links.parents).map((row) => row.sheet));
    const before = stages.slice(0, slider.valueAsNumber).findLast((stage) => parents.has(stage.name));
    caption.textContent = before && after ? `${before.title} → ${after.title}` : "No pass ran after capture.";
    slider.setAttribute("aria-valuetext", caption.textContent);
    originals.clear();
    const rows = (before && after ? diff(model, before, after) : []).map(([row, mark]) => {
      const copy = row.mark === "heading" ? row : { ...row, mark, gutter: mark === "added" ? "+" : "−" };
      originals.set(copy, row);
      return copy;
    });
    listing.show(rows);
  }

  slider.addEventListener("input", draw);
  draw();
  return { body: h("div", "cl-stack", h("div", "cl-actions cl-padded", slider, caption), listing.element) };
}

function diff(model: Model, before: Sheet, after: Sheet): [Row, string][] {
  const position = new Map(before.rows.map((row, index) => [row, index]));
  const result: [Row, string][] = [];
  let shown = 0;
  const removeUpTo = (end: number) => {
    for (const row of before.rows.slice(shown, end)) if (!row.mark) result.push([row, "removed"]);
    shown = Math.max(shown, end);
  };
  for (const row of after.rows.filter(({ mark }) => mark !== "fold")) {
    if (row.mark === "heading") removeUpTo(before.rows.findIndex((old) => old.segment >= row.segment));
    const whole = row.id ? model.links.rowsOf(row.segment, row.id) : [row];
    for (const parent of whole[0] === row ? whole.flatMap(model.links.parents) : []) {
      removeUpTo((position.get(parent) ?? -1) + 1);
    }
    result.push([row, "added"]);
  }
  removeUpTo(before.rows.length);
  return result;
}
