/** Source that a report suggests: its lines before and after, and the button that makes the edit in the notebook. */

import { type Fix } from "../document";
import { button, type Child, fill, h } from "../dom";
import { type Model } from "../model";
import { paragraph } from "./pane";

export function diffOf({ before, after }: Fix): HTMLElement {
  const indent = /^\s*/.exec(before)?.[0].length ?? 0;
  const side = (text: string, sign: string, style: string) =>
    text.split("\n").map((line) => h("div", style, `${sign} ${line.slice(indent)}`));
  return h("div", "cl-code cl-diff", ...side(before, "−", "cl-removed"), ...side(after, "+", "cl-added"));
}

/** The fixes must not overlap. There is no button where the file is not a cell, or the host has no editor. */
export function applyButton({ host, report }: Model, filename: string, fixes: Fix[], status: HTMLElement): Child {
  const file = report.files.find(({ name }) => name === filename);
  const { apply } = host;
  if (!apply || !file?.is_cell) return null;
  const onclick = () =>
    apply(file, fixes).then(
      (answer) => fill(status, [paragraph(answer, "cl-success")]),
      (error: Error) => fill(status, [paragraph(error.message, "cl-problem")]),
    );
  return button("Apply", onclick, { title: "Make this edit in the notebook" });
}
