/** What is alive when memory is at its peak, by line, and what recomputing more of it would save and cost. */

import { type Child, fill, h } from "../dom";
import { percent, size, sum } from "../format";
import { type Model } from "../model";
import { bar, type Pane, paragraph, section } from "./pane";
import { NO_PROFILE, sourceCell, table, whenChanged } from "./profile";
import { TrialCards } from "./trials";

const ROLES = new Map(
  Object.entries({
    weight: "weights",
    input: "inputs",
    saved: "saved for the backward",
    gradient: "gradients",
    result: "results",
    temporary: "temporary",
  }),
);

export function memoryPane(model: Model): Pane {
  const [body, cards] = [h("div", "cl-page"), new TrialCards(model)];

  function draw(): Child[] {
    const { profile, engine } = model.report;
    if (!profile) return [paragraph(NO_PROFILE)];
    const total = sum(profile.alive.map((each) => each.bytes));
    if (!total) return [paragraph(engine === "lab" ? "No generated code ran." : "Only our own plans are read.")];
    const rows = profile.alive.map((each): Child[][] => [
      each.line ? sourceCell(model, each) : ["Given to the graph"],
      [h("span", "cl-muted", ROLES.get(each.role) ?? each.role)],
      [size(each.bytes)],
      [h("span", "cl-share", bar(each.bytes / total), percent(each.bytes / total))],
    ]);
    const budgets = profile.trials.filter(({ change }) => change.startsWith("memory_budget"));
    const how = paragraph("These set `memory_budget`, which checkpoints as much as it must.", "cl-muted");
    return [
      section(
        "Alive at the peak",
        table("Memory by line", [`${size(total)}, made at`, "Holds", "Size", "Share"], rows),
      ),
      budgets.length > 0 && section("Trade time for memory", how, ...budgets.map((trial) => cards.card(trial))),
    ];
  }

  whenChanged(
    model,
    ({ alive, trials }) => [alive, trials],
    () => fill(body, draw()),
  );
  return { body };
}
