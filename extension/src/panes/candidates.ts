/** Schedules for one kernel as a plot of their times, the fastest first. A click takes one up. */

import { button, type Child, h } from "../dom";
import { duration, largest, percent } from "../format";
import { flag, number, object, table, text } from "../schema";
import { bar, paragraph } from "./pane";

export const readCandidate = object({
  label: text(),
  form: table(text()),
  share: number, // Of the generated schedule's time.
  median_us: number, // Zero for an estimate.
  original_us: number,
  right: flag(),
  busy: flag(),
  message: text(),
});
export type Candidate = ReturnType<typeof readCandidate>;

export function plot(candidates: Candidate[], current: string, choose: (candidate: Candidate) => void): Child[] {
  const isWrong = ({ message, right }: Candidate) => message !== "" && !right;
  const longest = largest(candidates.map(({ share }) => share));
  const rows = candidates
    .toSorted((a, b) => Number(isWrong(a)) - Number(isWrong(b)) || a.share - b.share)
    .map((candidate) => {
      const { label, share, median_us, message } = candidate;
      const figure = median_us ? `${percent(share)} · ${duration(median_us)}` : `about ${percent(share)}`;
      return h(
        "div",
        { class: median_us ? "" : "cl-estimate", role: "listitem" },
        button(label, () => choose(candidate), { class: "cl-link", "aria-current": label === current }),
        bar(isWrong(candidate) ? 0 : share / longest),
        isWrong(candidate) ? h("span", { class: "cl-problem", title: message }, "fails") : h("span", {}, figure),
      );
    });
  const key = [
    "Each time is a share of the generated schedule's.",
    candidates.some(({ median_us, message }) => !median_us && !message) && "Pale bars are the cost model's estimates.",
    candidates.some(({ busy }) => busy) && "The machine was busy, so these times are rough.",
  ];
  return rows.length
    ? [
        h("div", { class: "cl-candidates", role: "list" }, ...rows),
        paragraph(key.filter(Boolean).join(" "), "cl-muted"),
      ]
    : [];
}

/** What came of running one. */
export function outcome({ message, right, median_us, original_us, busy }: Candidate, opening = ""): HTMLElement {
  const times = median_us > 0 && `It takes ${duration(median_us)}, against ${duration(original_us)} before.`;
  const sentences = [opening, message, times, busy && "The machine was busy, so that is rough."];
  return paragraph(sentences.filter(Boolean).join(" "), right ? "cl-success" : "cl-problem");
}
