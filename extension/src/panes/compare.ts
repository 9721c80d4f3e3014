/** Two engines, or two runs: the totals, then each source line with what either side made of it. */

import { type Comparison } from "../document";
import { button, type Child, fill, h, icon } from "../dom";
import { duration, percent, size } from "../format";
import { type Model } from "../model";
import { type Pane, paragraph } from "./pane";

type Figure = Comparison["figures"][number];
type Side = Comparison["lines"][number]["sides"][number];

const SIGNS = new Map(Object.entries({ came: "+ ", went: "− " }));
const STYLES = new Map(Object.entries({ came: "cl-added", went: "cl-removed" }));

export function comparePane(model: Model): Pane {
  const body = h("div", { class: "cl-page", tabindex: 0 });
  const more = button("Measure more", () => void model.ask("measure").catch(draw));

  function draw(): void {
    const { comparison } = model.report;
    if (!comparison) return fill(body, [paragraph(whyNone(model))]);
    more.hidden = !model.connected || model.timingState !== "paused";
    fill(body, [
      h("div", "cl-actions", h("span", { class: "cl-card-title", role: "status" }, comparison.headline), more),
      figures(comparison),
      comparison.lines.length > 0 && lines(comparison),
      ...comparison.notes.map((note) => paragraph(note, "cl-muted")),
    ]);
  }

  model.updated.connect(draw);
  draw();
  return { body };
}

function whyNone({ report, connected }: Model): string {
  if (!report.has_previous) return "There is nothing to compare with yet. Run the cell again.";
  return connected ? "Waiting for the kernel…" : "The run before was not saved. `--show compare` saves it.";
}

function row(role: string, ...cells: (Child | Child[])[]): HTMLElement {
  return h("div", { role: "row" }, ...cells.map((cell) => h("div", { role }, ...[cell].flat())));
}

function figures({ kind, labels, figures }: Comparison): HTMLElement {
  const values = (side: "first" | "second") => figures.map((figure) => amount(figure, figure[side]));
  const changes = figures.map((figure) => h("span", "cl-muted", change(figure)));
  const last = kind === "engines" ? `${labels[1]} has` : "Change";
  return h(
    "div",
    { class: "cl-figures", role: "table", "aria-label": "Totals", style: `--cl-figures: ${figures.length}` },
    row("columnheader", "", ...figures.map(({ name }) => name)),
    row("cell", labels[0], ...values("first")),
    row("cell", labels[1], ...values("second")),
    row("cell", h("span", "cl-muted", last), ...changes),
  );
}

function amount({ unit }: Figure, value: number | null): string {
  if (value === null) return "not measured";
  return unit === "seconds" ? duration(value * 1e6) : unit === "bytes" ? size(value) : value.toLocaleString("en");
}

function change({ unit, first, second, change }: Figure): string {
  if (change === "noise") return "within the noise";
  if (change === "same") return "the same";
  if (first === null || second === null) return "";
  const by = Math.abs(second - first);
  if (unit === "count") return `${by.toLocaleString("en")} ${second > first ? "more" : "fewer"}`;
  if (first > 0 && second >= 2 * first) return `${(second / first).toFixed(1)}× as much`;
  return `${first > 0 ? percent(by / first) : ""} ${second > first ? "more" : "less"}`;
}

function lines({ labels, lines }: Comparison): HTMLElement {
  const rows = lines.map(({ label, text, was, removed, sides }) => {
    const source = h(
      "div",
      {},
      h("span", "cl-muted", `${label}${removed ? ", removed" : was ? ", edited" : ""}`),
      was && h("code", "cl-muted", h("del", {}, was)),
      h("code", {}, removed ? h("del", {}, text) : text),
    );
    return row("cell", source, side(sides[0]), side(sides[1]));
  });
  const head = row("columnheader", "Source", labels[0], labels[1]);
  return h("div", { class: "cl-compared", role: "table", "aria-label": "By source line" }, head, ...rows);
}

function side(side?: Side): Child[] {
  const items = (side?.items ?? []).map(({ kind, text, operations, count, change }) => {
    const about = [count > 1 && `×${count}`, kind === "library" ? "library call" : operations].filter(Boolean);
    const style = ["cl-item", STYLES.get(change)].filter(Boolean).join(" ");
    return h(
      "div",
      { class: style },
      SIGNS.get(change),
      kind === "break" && icon("break"),
      kind === "break" ? `Break: ${text}` : text,
      " ",
      h("span", "cl-muted", about.join(" · ")),
    );
  });
  const time = side && side.microseconds > 0 && h("span", "cl-muted", duration(side.microseconds));
  return [h("div", {}, ...items, !items.length && h("div", "cl-item cl-muted", "Nothing")), time];
}
