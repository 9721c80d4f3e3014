/** One kernel's schedule: its knobs, its tiles and its source. The kernel process generates, checks and times each. */

import { type Kernel, type Report } from "../document";
import { type Child, fill, h } from "../dom";
import { Listing } from "../listing";
import { type Model } from "../model";
import { list, object, table, text } from "../schema";
import { changedRows, readChangedLine, segmentTitle } from "../sheets";
import { type Candidate, outcome, plot, readCandidate } from "./candidates";
import { liveButton, type Pane, paragraph, section, statusArea } from "./pane";
import { readRule, RuleSwitches } from "./rules";
import { TilePicture } from "./tiles";

type Form = Map<string, string>;

const readKnob = object({ name: text(), choices: list(text()), about: text() });
const readSchedule = object({
  form: table(text()),
  label: text(),
  knobs: list(readKnob),
  lines: list(readChangedLine),
  candidates: list(readCandidate),
});

export function generatedKernels({ engine, segments }: Report): { segment: number; kernel: Kernel }[] {
  if (engine !== "lab") return [];
  return segments.flatMap(({ graph }, segment) => (graph?.kernels ?? []).map((kernel) => ({ segment, kernel })));
}

export class SchedulePane implements Pane {
  readonly body = h("div", "cl-stack");
  private typedInto = ""; // The knob whose text has not been entered yet.
  private chooser = h("select", { class: "cl-select", "aria-label": "Kernel", onchange: () => this.load() });
  private knobs = h("div", "cl-knobs");
  private status = statusArea();
  private tiles = new TilePicture();
  private candidates = h("div");
  private rules: RuleSwitches;
  private ruleList: ReturnType<typeof readRule>[] = [];
  private listing: Listing;
  private actions: HTMLElement[];
  private shown?: ReturnType<typeof readSchedule>;
  private measured = new Map<string, Map<string, Candidate>>(); // By kernel, then by label.
  private latest = 0; // Counts requests, so that an answer which has been overtaken is dropped.

  constructor(private model: Model) {
    this.listing = new Listing(model, "Source under this schedule", undefined, () => {});
    this.rules = new RuleSwitches(model, (lines) => this.showLines(lines ?? this.shown?.lines ?? []));
    if (!generatedKernels(model.report).length) {
      this.actions = [];
      this.body.append(
        paragraph("There is no schedule here. Only kernels that the engine `lab` generates have one.", "cl-padded"),
      );
      return;
    }
    const action = (label: string, title: string, act: () => Promise<Child[]>) =>
      Object.assign(liveButton(model, label, this.status, act), { title });
    this.actions = [
      action("Run", "Check this schedule against the generated one, and time both", () => this.trial(false)),
      action("Search", "Check and time the schedules that are one step from this one", () => this.trial(true)),
      action("Keep", "Run it in place of the generated kernel", () => this.keep("keep schedule", { form: this.form })),
    ];
    const revert = action("Revert", "Go back to the generated schedule", () => this.revert());
    const toolbar = h("div", "cl-actions", this.chooser, ...this.actions, revert);
    const left = h("div", "cl-page", this.tiles.element, this.rules.element, this.candidates);
    this.body.append(
      h("div", "cl-toolbar", toolbar, this.knobs, this.status),
      h("div", "cl-schedule", left, h("div", "cl-stack", this.listing.element)),
    );
    model.replaced.connect(() => this.listKernels());
    let connected = model.connected;
    model.updated.connect(() => {
      if (model.connected && !connected) this.load();
      connected = model.connected;
    });
    this.listKernels();
    this.goTo(this.likeliest());
  }

  goTo(index: number): void {
    if (index < 0 || (this.latest && index === this.chooser.selectedIndex)) return;
    this.chooser.selectedIndex = index;
    this.load();
  }

  /** The kernel of what is selected, or else the costliest. */
  private likeliest(): number {
    const { report, selection, times } = this.model;
    const marked = new Set([...selection.marked].map((row) => row.kernel));
    const weights = generatedKernels(report).map(
      ({ segment, kernel }) =>
        4 * Number(kernel === selection.row?.kernel) +
        2 * Number(marked.has(kernel)) +
        Number(kernel.runs && report.segments[segment]?.calls !== 0) / 2 +
        (times.ofGroups(segment, kernel.groups)?.share ?? 0),
    );
    return weights.indexOf(Math.max(...weights));
  }

  private listKernels(): void {
    const { report } = this.model;
    const several = report.segments.filter(({ graph }) => graph).length > 1;
    const chosen = this.chooser.value;
    const options = generatedKernels(report).map(({ segment, kernel: { name, language, target } }) => {
      const value = `${segment} ${language} ${name}`;
      const facts = [
        name,
        language === "cpp" ? "C++" : `Triton for ${target}`,
        several && segmentTitle(report, segment),
      ];
      return h("option", { value, selected: value === chosen }, facts.filter(Boolean).join(" · "));
    });
    fill(this.chooser, options);
  }

  private get current(): { segment: number; kernel: Kernel } | undefined {
    return generatedKernels(this.model.report)[this.chooser.selectedIndex];
  }

  /** As the knobs stand, which may be a schedule that was refused. */
  private get form(): object {
    const controls = [...this.knobs.querySelectorAll<HTMLInputElement>("[name]")];
    return Object.fromEntries([...(this.shown?.form ?? []), ...controls.map(({ name, value }) => [name, value])]);
  }

  /** Requests about the kernel that is chosen now. */
  private get ask(): (request: string, parameters: object) => Promise<unknown> {
    const { segment, kernel } = this.current ?? {};
    const which = { segment, name: kernel?.name, language: kernel?.language };
    return (request, parameters) => this.model.ask(request, { ...which, ...parameters });
  }

  private load(): void {
    this.shown = undefined;
    fill(this.knobs, []);
    this.tiles.rewind();
    for (const action of this.actions) action.hidden = !this.current?.kernel.runs;
    void this.turn(null);
  }

  /** With no form, it shows the schedule that runs. */
  private async turn(form: object | null, turned = "", keepsStatus = false): Promise<void> {
    const [request, ask, kernel] = [++this.latest, this.ask, this.current?.kernel];
    try {
      const shown = readSchedule(await ask("schedule", { form, turned }), "the schedule");
      if (!this.shown) this.ruleList = list(readRule)(await ask("rules", {}), "the rules");
      if (request !== this.latest) return;
      this.shown = shown;
      this.rules.show(this.ruleList, (off) => ask("try rules", { off }));
      this.drawKnobs(shown.knobs, shown.form);
      this.showLines(shown.lines);
      const settled = Object.fromEntries(shown.form);
      this.tiles.show((number) => ask("tiles", { form: settled, number }), kernel?.language === "cpp");
      const absent =
        !kernel?.runs && paragraph(`A preview: it is for ${kernel?.target}, and does not run here.`, "cl-muted");
      const isBusy = this.actions.some((action) => action.ariaDisabled === "true");
      if (!keepsStatus && !isBusy) fill(this.status, [absent]);
    } catch (error) {
      if (request !== this.latest) return;
      fill(this.status, [paragraph((error as Error).message, "cl-problem")]);
      if (!this.shown) this.listing.show([]);
    }
    this.tiles.element.hidden = this.rules.element.hidden = !this.shown;
    this.drawCandidates();
  }

  private showLines(lines: ReturnType<typeof readChangedLine>[]): void {
    this.listing.show(changedRows(lines));
    this.listing.scrollTo(lines.findIndex(({ mark }) => mark) - 3);
  }

  /** Controls that are there already stay, and so keep the focus and what is being typed into them. */
  private drawKnobs(knobs: ReturnType<typeof readKnob>[], form: Form): void {
    const old = new Map([...this.knobs.children].map((label) => [label.firstChild?.textContent, label]));
    const labels = knobs.map(({ name, choices, about }) => {
      const oninput = () => (this.typedInto = name);
      const onchange = () => {
        this.typedInto = "";
        void this.turn(this.form, name);
      };
      const attributes = { class: "cl-select", name, oninput, onchange };
      const options = choices.map((choice) => h("option", {}, choice));
      const made = options.length ? h("select", attributes, ...options) : h("input", attributes);
      const label = old.get(name) ?? h("label", { title: about }, name, made);
      const control = label.lastChild as HTMLInputElement;
      if (name !== this.typedInto || !control.matches(":focus")) control.value = form.get(name) ?? "";
      return label;
    });
    const isSame = labels.length === old.size && labels.every((label, at) => label === this.knobs.children[at]);
    if (!isSame) fill(this.knobs, labels);
  }

  private drawCandidates(): void {
    const known = this.shown?.candidates.map((candidate) => [candidate.label, candidate] as const) ?? [];
    const all = this.shown ? [...new Map([...known, ...(this.measured.get(this.chooser.value) ?? [])]).values()] : [];
    const drawn = plot(all, this.shown?.label ?? "", ({ form }) => void this.turn(Object.fromEntries(form)));
    const hint = this.shown && this.current?.kernel.runs && "Search times the schedules that are near this one.";
    const content = drawn.length ? drawn : hint ? [paragraph(hint, "cl-muted")] : [];
    fill(this.candidates, [content.length > 0 && section("Candidates", ...content)]);
  }

  private async trial(nearby: boolean): Promise<Child[]> {
    const key = this.chooser.value;
    const results = list(readCandidate)(await this.ask("try schedule", { form: this.form, nearby }), "the results");
    const measured = this.measured.get(key) ?? new Map<string, Candidate>();
    for (const result of results) measured.set(result.label, result);
    this.measured.set(key, measured);
    this.drawCandidates();
    const [best = results[0]] = results.filter(({ right }) => right).toSorted((a, b) => a.share - b.share);
    if (!best || key !== this.chooser.value) return [];
    return [outcome(best, nearby && best.right ? `The fastest of ${results.length}: ${best.label}.` : "")];
  }

  private async keep(request: string, parameters: object): Promise<Child[]> {
    return [paragraph(String(await this.ask(request, parameters)))];
  }

  private async revert(): Promise<Child[]> {
    const answer = this.current?.kernel.runs ? await this.keep("keep", { edit: null }) : [];
    await this.turn(null, "", true);
    return answer;
  }
}
