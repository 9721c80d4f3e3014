/** What the panes of a step's profile share: the advice, the timeline, the limits and the memory. */

import { type Advice, labelOf, type Profile, type Report } from "../document";
import { button, type Child, h } from "../dom";
import { duration, percent } from "../format";
import { type Model } from "../model";

export const NO_PROFILE = "This report has no timeline. It is made when a run ends, and an older report has none.";

interface Place {
  filename: string;
  line: number;
}

export function time(seconds: number): string {
  return duration(seconds * 1e6);
}

/** Draws now, and again only if what is drawn from has changed. So a click or a selection is seldom disturbed. */
export function whenChanged(model: Model, part: (profile: Profile) => unknown, draw: () => void): void {
  let drawn: string | undefined;
  const update = () => {
    const { report, connected, timingState } = model;
    const state = JSON.stringify([report.profile && part(report.profile), connected, timingState]);
    if (state !== drawn) draw();
    drawn = state;
  };
  model.updated.connect(update);
  update();
}

export function placeLink(model: Model, place: Place): Child {
  const select = () => model.select(model.links.sourceRow(place));
  return place.line > 0 && button(labelOf(model.report, place), select, { class: "cl-link" });
}

/** The link, then the line's text if the report has it. */
export function sourceCell(model: Model, place: Place): Child[] {
  const text = model.links.sourceRow(place)?.text.trim();
  return [placeLink(model, place), text && " ", text && h("code", { title: text }, text)];
}

export function saving({ profile }: Report, { saves, measured, cause }: Advice): Child {
  if (!(saves > 0 && profile)) return null;
  const share = cause === "recompile" ? "" : ` · ${percent(Math.min(saves / profile.seconds, 1))}`;
  const title = measured ? "Saved in each step, as measured on copies" : "An estimate of what each step would save";
  return h("span", { class: "cl-saving", title }, `${measured ? "saves" : "saves about"} ${time(saves)}${share}`);
}

/** The first column takes the room that the others leave, and they hold figures. */
export function table(label: string, columns: string[], rows: Child[][][]): HTMLElement {
  const row = (role: string, cells: Child[][]) =>
    h("div", { role: "row" }, ...cells.map((cell) => h("span", { role }, ...cell)));
  return h(
    "div",
    { class: "cl-rows", role: "table", "aria-label": label, style: `--cl-figures: ${columns.length - 1}` },
    row(
      "columnheader",
      columns.map((title) => [title]),
    ),
    ...rows.map((cells) => row("cell", cells)),
  );
}
