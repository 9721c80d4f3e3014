/** What to change, ranked by what it saves, and every other change that can be tried on the graphs. */

import { type Advice, type Trial } from "../document";
import { type Child, fill, h } from "../dom";
import { type Model } from "../model";
import { type Pane, paragraph, section } from "./pane";
import { NO_PROFILE, placeLink, saving, whenChanged } from "./profile";
import { TrialCards } from "./trials";

export class AdvicePane implements Pane {
  readonly body = h("div", "cl-page");
  private cards: HTMLElement[] = [];
  private trials: TrialCards;

  constructor(private model: Model) {
    this.trials = new TrialCards(model);
    whenChanged(
      model,
      ({ advice, trials }) => [advice, trials],
      () => this.draw(),
    );
  }

  goTo(index: number): void {
    const advice = this.model.report.profile?.advice[index];
    if (advice) this.model.select(this.model.links.sourceRow(advice));
    this.body.scrollTop = index ? (this.cards[index]?.offsetTop ?? 0) : 0;
  }

  private draw(): void {
    const { profile } = this.model.report;
    if (!profile) return fill(this.body, [paragraph(NO_PROFILE)]);
    const untold = new Map(profile.trials.map((trial) => [trial.change, trial]));
    this.cards = profile.advice.map((advice) => {
      const trial = untold.get(advice.change);
      untold.delete(advice.change);
      return this.card(advice, trial);
    });
    const others = [...untold.values()].filter(({ change }) => !change.startsWith("memory_budget"));
    const none = this.model.timingState === "running" ? "Nothing so far. Measuring…" : "Nothing to gain was found.";
    fill(this.body, [
      ...(this.cards.length ? this.cards : [paragraph(none)]),
      others.length > 0 && section("Other changes to try", ...others.map((trial) => this.trials.card(trial))),
    ]);
  }

  private card(advice: Advice, trial?: Trial): HTMLElement {
    const module: Child = advice.module && h("span", "cl-muted cl-frame", `in ${advice.module}`);
    return h(
      "section",
      "cl-advice-card",
      h("div", "cl-actions", placeLink(this.model, advice), module, saving(this.model.report, advice)),
      paragraph(advice.text),
      trial && this.trials.card(trial),
    );
  }
}
