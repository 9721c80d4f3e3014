/**
 * A slider over the passes, with what each one did. Stages speak different languages, so a textual diff
 * would say nothing: each stretch of old rows is followed by the new rows that were made from it.
 */

import { h } from "../dom";
import { type Links } from "../links";
import { Listing } from "../listing";
import { type Model } from "../model";
import { isInput, opensNest, type Row, type Sheet } from "../sheets";
import { followMarks } from "./code";
import { type Pane } from "./pane";

const GUTTERS = { added: "+", removed: "−", same: " " };
type Change = keyof typeof GUTTERS;

export function passesPane(model: Model): Pane {
  const listing = new Listing(model, "What the pass did");
  const caption = h("span", "cl-card-title");
  const slider = h("input", { type: "range", min: 1, value: 1, "aria-label": "Pass" });

  function rows(): Row[] {
    const names = new Set(model.report.segments.flatMap(({ graph }) => graph?.stages.map(({ name }) => name) ?? []));
    const stages = model.sheets.filter((sheet) => names.has(sheet.name));
    slider.max = `${stages.length - 1}`;
    const after = stages[slider.valueAsNumber];
    // It is not always the stage just before: the backward's fusion starts again from the partition.
    const earlier = stages.slice(0, slider.valueAsNumber);
    const parents = new Set(after?.rows.flatMap(model.links.parents).map((row) => row.sheet));
    const hasNests = after?.rows.some(opensNest);
    const before = hasNests ? earlier.at(-1) : earlier.findLast((stage) => parents.has(stage.name));
    const changes = before && after ? (hasNests ? diffOfNests : diff)(model.links, before, after) : [];
    const idle = changes.every(([, change]) => change === "same") ? ": no change" : "";
    caption.textContent = before && after ? `${before.title} → ${after.title}${idle}` : "No pass ran after capture.";
    slider.setAttribute("aria-valuetext", caption.textContent);
    return changes.map(([row, mark]) =>
      row.mark === "heading" ? row : { ...row, mark, gutter: GUTTERS[mark], standsFor: row },
    );
  }

  slider.addEventListener("input", () => listing.show(rows()));
  model.replaced.connect(() => listing.update(rows()));
  listing.show(rows());
  const body = h("div", "cl-stack", h("div", "cl-actions cl-padded", slider, caption), listing.element);
  return { body, tools: [followMarks(model, listing)] };
}

/** Loops and tiles are rewritten a kernel at a time. Each follows its earlier nest, or else its first fusion group. */
function diffOfNests(links: Links, before: Sheet, after: Sheet): [Row, Change][] {
  const keyOf = ({ segment, parents }: Row) => `${segment} ${parents[0]}`;
  const nests = new Map([...sectionsOf(before)].flatMap(([row, body]) => (opensNest(row) ? [[keyOf(row), body]] : [])));
  return [...sectionsOf(after)].flatMap(([heading, body]): [Row, Change][] => {
    const old = nests.get(keyOf(heading)) ?? links.rowsOf(heading.segment, heading.parents[0] ?? "");
    const [was, is] = [new Set(old.map(codeOf)), new Set(body.map(codeOf))];
    return [
      [heading, "same"],
      ...old.filter((row) => !is.has(codeOf(row))).map((row): [Row, Change] => [row, "removed"]),
      ...body.map((row): [Row, Change] => [row, was.has(codeOf(row)) ? "same" : "added"]),
    ];
  });
}

/** The rows under each heading. */
function sectionsOf({ rows }: Sheet): Map<Row, Row[]> {
  const sections = new Map<Row, Row[]>();
  let body: Row[] = [];
  for (const row of rows) {
    if (row.mark === "heading") sections.set(row, (body = []));
    else body.push(row);
  }
  return sections;
}

function codeOf({ text }: Row): string {
  return text.trim().replace(/ {2}# .*/, "");
}

function diff(links: Links, before: Sheet, after: Sheet): [Row, Change][] {
  const position = new Map(before.rows.map((row, index) => [row, index]));
  const kept = unchanged(links, before, after);
  const keptBefore = new Set(kept.values());
  // A pass such as fusion makes no new graph. What it passes over, such as the inputs, it has not removed.
  const used = after.rows.some(isInput) ? null : new Set(after.rows.flatMap(links.parents));
  const result: [Row, Change][] = [];
  let shown = 0;
  const removeUpTo = (end: number) => {
    for (const row of before.rows.slice(shown, end)) {
      if (!row.mark && !keptBefore.has(row) && (used?.has(row) ?? true)) result.push([row, "removed"]);
    }
    shown = Math.max(shown, end);
  };
  for (const row of after.rows.filter(({ mark }) => mark !== "fold")) {
    if (row.mark === "heading") removeUpTo(before.rows.findIndex((old) => old.segment >= row.segment));
    const whole = row.id ? links.rowsOf(row.segment, row.id) : [row];
    const same = kept.get(row);
    for (const parent of same ? [same] : whole[0] === row ? whole.flatMap(links.parents) : []) {
      removeUpTo((position.get(parent) ?? -1) + 1);
    }
    result.push([row, same || row.mark === "heading" ? "same" : "added"]);
  }
  removeUpTo(before.rows.length);
  return result;
}

/** Each new row that says what an old one said. Each stage names its values afresh, and a new name or remark is no change. */
function unchanged(links: Links, before: Sheet, after: Sheet): Map<Row, Row> {
  const nameOf = ({ segment, id }: Row) => `${segment} ${id.slice(id.indexOf(":") + 1)}`;
  const [formerly, kept] = [new Map<string, string>(), new Map<Row, Row>()];
  const remarks = before.rows.filter((row) => !row.id && !row.mark); // Comments, and `return`.
  for (const row of after.rows.filter(({ mark }) => !mark)) {
    const parents = links.parents(row).filter((parent) => parent.sheet === before.name);
    if (parents[0]) formerly.set(nameOf(row), parents[0].id.slice(parents[0].id.indexOf(":") + 1));
    const text = codeOf(row);
    // A word before a bracket is an operation, though a value may have been named after it.
    const renamed = text.replace(
      /(?<![.\w'"])\w+\b(?![(.[])/g,
      (word) => formerly.get(`${row.segment} ${word}`) ?? word,
    );
    const old = (row.id ? parents : remarks).find(
      (other) => other.segment === row.segment && [text, renamed].includes(codeOf(other)),
    );
    if (old) kept.set(row, old);
  }
  return kept;
}
