/** A change that can be tried: its button, what it measured, and the edit that makes it for good. */

import { type Trial } from "../document";
import { button, type Child, fill, h } from "../dom";
import { percent, size } from "../format";
import { type Model } from "../model";
import { applyButton, diffOf } from "./fix";
import { paragraph, statusArea } from "./pane";
import { time } from "./profile";

export class TrialCards {
  private answers = new Map<string, HTMLElement>(); // By the change. Each outlives the cards that hold it.

  constructor(private model: Model) {}

  card(trial: Trial): HTMLElement {
    const { model } = this;
    const { change, title, state, filename, fixes } = trial;
    const answer = this.answers.get(change) ?? statusArea();
    this.answers.set(change, answer);
    const ask = (request: string, parameters?: object) => () => {
      fill(answer, []);
      model.ask(request, parameters).catch((error: Error) => fill(answer, [paragraph(error.message, "cl-problem")]));
    };
    const control =
      state === "running" && model.connected
        ? button("Stop", ask("stop trying"))
        : button(state === "done" ? "Try again" : "Try it", ask("try change", { change }));
    const showsEdit = fixes.length > 0 && state === "done";
    return h(
      "div",
      { class: "cl-trial", "data-change": change },
      h("div", "cl-actions", control, showsEdit && applyButton(model, filename, fixes, answer), h("span", {}, title)),
      answer,
      outcome(trial, model.connected),
      ...(showsEdit ? fixes.map(diffOf) : []),
    );
  }
}

function outcome(trial: Trial, connected: boolean): Child {
  const { state, problem, before, after, measured, peak_before, peak_after, distance, change } = trial;
  if (state === "running") return connected && paragraph("Compiling and timing it, on copies…", "cl-muted");
  if (state !== "done") return problem && paragraph(problem, "cl-problem");
  const gain = before > 0 ? 1 - after / before : 0;
  const verdict = Math.abs(gain) < 0.03 ? "much the same" : `${percent(Math.abs(gain))} ${gain > 0 ? "less" : "more"}`;
  const apart = distance ? `Results move by up to ${distance.toExponential(1)} of their largest value.` : "";
  const sentences = [
    `The graphs take ${time(after)} in place of ${time(before)}, ${verdict}${change === "batch" ? ", for the same rows" : ""}.`,
    !measured && "The machine was busy, so that is an estimate.",
    peak_before > 0 && `At the peak they hold ${size(peak_after)} in place of ${size(peak_before)}.`,
    change !== "batch" && (apart || "Results are the same."),
  ];
  return paragraph(sentences.filter(Boolean).join(" "), "cl-outcome");
}
