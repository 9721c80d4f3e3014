/**
 * One report on the screen: the verdict, the strip of stages, and the board of panes.
 *
 * It opens with the source beside one stage, and the strip chooses which. In "Side by side" the strip
 * shows and hides panes instead.
 */

import { Board } from "./board";
import { labelOf } from "./document";
import { button, type Child, h, icon, iconButton, patch, prose } from "./dom";
import { duration, groupBy, plural, sum } from "./format";
import { type FullWindow } from "./fullwindow";
import { isForText } from "./keys";
import { type Model } from "./model";
import { BreaksPane } from "./panes/breaks";
import { catalogue } from "./panes/catalogue";
import { saving } from "./panes/profile";

const MAIN_STAGES = ["source", "bytecode", "fx", "prims", "fuse"];
const IN_THE_STRIP = [...MAIN_STAGES, "partition", "loops", "tiles"];
const NOTICEABLE = 1e-3; // Seconds. Advice that saves less does not take the place of the kernels.
const TOOLS = ["limits", "memory", "schedule", "recompiles", "why", "passes", "details"];

function column(label: string, ...items: Child[]): HTMLElement {
  return h("div", { role: "group", "aria-label": label }, h("div", "cl-label", label), ...items);
}

export class Explorer {
  readonly element: HTMLElement;
  readonly board: Board;
  sideBySide = false;
  private verdict = h("div", "cl-verdict");
  private strip = h("nav", { class: "cl-strip", "aria-label": "Stages" });
  private comparing = h("div", { class: "cl-comparing", hidden: true });
  private body = h("div", "cl-body", this.comparing, this.strip);
  private opening = ""; // The panes that we last chose for the user.
  private menu = h("div", { class: "cl-menu", hidden: true });
  private sideBySideButton = button("Side by side", () => this.setSideBySide(!this.sideBySide));
  private moreButton = button("More", () => this.setMenu(Boolean(this.menu.hidden)), { "aria-expanded": false });
  private actions: HTMLElement;
  touched = false; // The user has clicked or typed here, so we no longer choose for them.

  constructor(
    readonly model: Model,
    private fullWindow: FullWindow,
    private switchEngine?: () => void,
  ) {
    this.board = new Board([]);
    this.body.append(this.board.element);
    this.sideBySideButton.prepend(icon("columns"));
    this.moreButton.append(icon("down"));
    this.actions = h(
      "div",
      "cl-header-actions",
      this.sideBySideButton,
      h("div", "cl-more", this.moreButton, this.menu),
      !model.host.fills && iconButton("expand", "Fill the window", () => fullWindow.toggle()),
    );
    this.element = h(
      "div",
      {
        class: model.host.fills ? "cl-explorer cl-fills" : "cl-explorer",
        tabindex: -1, // So that a click anywhere in it takes the keys from the notebook.
        onkeydown: (event: KeyboardEvent) => this.onKey(event),
        onpointerdown: (event: PointerEvent) => this.onPointer(event),
      },
      h("header", "cl-header", this.actions, this.verdict),
      this.body,
    );
    this.element.addEventListener("wheel", () => (this.touched = true), { passive: true });
    this.board.changed.connect(() => this.drawStrip());
    model.replaced.connect(() => this.takeReport());
    model.updated.connect(() => this.onUpdate());
    model.wanted.connect(([name, index]) => this.reveal(name, index));
    this.takeReport();
    this.onUpdate();
  }

  private get kernelPanes(): string[] {
    return this.model.sheets.filter((sheet) => sheet.rows[0]?.kernel).map((sheet) => sheet.name);
  }

  private takeReport(): void {
    const { segments, errors, notes } = this.model.report;
    const worthExploring = segments.some((segment) => segment.graph || segment.ends_in !== null);
    this.actions.hidden = !worthExploring;
    this.body.hidden = !worthExploring && !errors.length && !notes.length;
    this.board.kinds = catalogue(this.model);
    this.openFirstPanes();
  }

  private openFirstPanes(): void {
    const { breaks, show } = this.model.report;
    const opening = show.length ? show : this.switchEngine ? ["compare"] : this.firstPanes();
    if (this.touched || opening.join() === this.opening) return;
    this.opening = opening.join();
    this.restore(show.length > 0 && !["compare", "schedule"].includes(show.join()), opening);
    if (breaks.length && this.board.open.includes("breaks")) this.board.pane("breaks")?.goTo?.(0);
  }

  private firstPanes(): string[] {
    const stages = this.model.sheets.map((sheet) => sheet.name).filter((name) => name !== "guards");
    const [best] = this.model.report.profile?.advice ?? [];
    if (best && best.saves >= NOTICEABLE) return ["source", best.evidence];
    if (this.model.report.breaks.length) return ["source", "breaks"];
    return ["source", ...(this.kernelPanes.length ? this.kernelPanes : stages.slice(-1))];
  }

  setSideBySide(on: boolean): void {
    this.touched = true;
    this.restore(on, on ? [...MAIN_STAGES, "kernels"] : this.firstPanes());
  }

  private restore(sideBySide: boolean, panes: string[]): void {
    this.sideBySide = sideBySide;
    this.sideBySideButton.setAttribute("aria-pressed", String(sideBySide));
    this.board.show(panes.flatMap((name) => (name === "kernels" ? this.kernelPanes : name)));
  }

  /** Go on from where the user was in the explorer that this one replaces. */
  takeOver(before: Explorer): void {
    const open = before.board.open.map((name) => (before.kernelPanes.includes(name) ? "kernels" : name));
    const leavesComparison = before.model.isOther !== this.model.isOther && open.join() === "compare";
    if (leavesComparison) this.setSideBySide(false);
    else this.restore(before.sideBySide, open);
    this.touched = true;
  }

  focusOnEngines(): void {
    this.element.querySelector<HTMLElement>(".cl-engines [aria-pressed=true]")?.focus({ preventScroll: true });
  }

  /** Open a pane, and go to one of its breaks or measurements. */
  reveal(name: string, index?: number): void {
    this.touched = true;
    if (!this.board.open.includes(name)) this.choose([name]);
    if (index !== undefined) this.board.pane(name)?.goTo?.(index);
  }

  skipToBreak(direction: 1 | -1): void {
    const pane = this.board.pane("breaks");
    if (!this.model.report.breaks.length) return;
    this.reveal("breaks", pane && this.board.open.includes("breaks") ? undefined : 0);
    if (pane instanceof BreaksPane) pane.skip(direction);
  }

  private choose(names: string[]): void {
    if (this.sideBySide || names[0] === "source") this.board.toggle(names);
    else if (names[0] === "compare" && this.board.open.includes("compare")) this.setSideBySide(false);
    else if (names[0] === "compare")
      this.board.show(names); // It has the source in it, and needs the width.
    else if (names[0] === "schedule") this.board.show(names);
    else this.board.show([names[0] === "why" ? "fuse" : "", "source", ...names]);
  }

  private onUpdate(): void {
    this.openFirstPanes();
    this.drawVerdict();
    this.drawStrip();
    if (this.touched || this.model.report.breaks.length) return;
    const [step] = this.model.times.costs.find((cost) => cost.steps[0]?.kind === "kernel")?.steps ?? [];
    if (step) for (const name of this.kernelPanes) this.board.pane(name)?.scrollTo?.(step);
  }

  private drawVerdict(): void {
    const { verdict, run } = this.model.report;
    const { headline, advice } = verdict;
    // Only the kernel could say that the run has ended, and it may have been restarted.
    const lost = run?.outcome === "running" && !this.model.connected;
    const tone = lost ? "warning" : verdict.tone;
    const detail = lost
      ? `Disconnected from the kernel before the run ended. This is how it stood after ${plural(run.iterations, "iteration")}.`
      : verdict.detail;
    const known = tone === "good" || tone === "warning" ? tone : "plain";
    const items = advice.slice(0, 3).map((each) => {
      const { text, evidence, index, filename, line, cause } = each;
      const { model } = this;
      const onclick = () => {
        this.reveal(evidence, index);
        if (cause) model.select(model.links.sourceRow({ filename, line }));
      };
      const place = [line > 0 && labelOf(model.report, each), each.module].filter(Boolean).join(", in ");
      return h(
        "button",
        { type: "button", class: "cl-advice", title: text, "data-evidence": `${evidence} ${index} ${line}`, onclick },
        icon("right"),
        h("span", {}, place && h("b", {}, `${place}: `), ...prose(text)),
        saving(model.report, each),
      );
    });
    patch(this.verdict, [
      h(
        "div",
        { class: `cl-headline cl-tone-${known}`, role: "heading", "aria-level": 2 },
        icon(known),
        h("span", {}, headline),
      ),
      detail && h("div", "cl-detail", ...prose(detail)),
      ...items,
    ]);
  }

  private drawStrip(): void {
    const focused = this.element.querySelector<HTMLElement>("[data-chip]:focus")?.dataset.chip;
    const { sheets, report, times, timingState, connected } = this.model;
    const { open } = this.board;
    const stages = sheets
      .filter(({ name }) => IN_THE_STRIP.includes(name) || (open.includes(name) && !this.kernelPanes.includes(name)))
      .map(({ name, title, count }) => this.chip(title, count || "", [name]));
    const kernels = this.model.sheet(this.kernelPanes[0] ?? "");
    const replayed = sum(report.segments.map((_, index) => times.of(index, "compiled")?.median_us ?? 0));
    const time = connected && timingState === "running" ? "measuring…" : replayed ? duration(replayed) : "";
    const profiled = report.profile && [
      this.chip("Advice", report.profile.advice.length || "", ["advice"]),
      this.chip("Timeline", "", ["timeline"]),
    ];
    const breaks = report.breaks.length > 0 && [
      iconButton("left", "Previous break", () => this.skipToBreak(-1)),
      this.chip("Breaks", report.breaks.length, ["breaks"]),
      iconButton("right", "Next break", () => this.skipToBreak(1)),
    ];
    for (const [index, control] of (breaks || []).entries()) control.dataset.chip ??= `break ${index}`;
    patch(this.strip, [
      h("div", "cl-stages", ...stages, kernels && this.chip("Kernels", kernels.count, this.kernelPanes)),
      h(
        "div",
        "cl-extras",
        open.includes("schedule") && this.chip("Schedule", "", ["schedule"]),
        ...(profiled || []),
        kernels && this.chip("Timing", time, ["timing"]),
        ...(breaks || []),
      ),
    ]);
    this.drawComparing();
    this.drawMenu();
    for (const chip of this.element.querySelectorAll<HTMLElement>("[data-chip]")) {
      if (chip.dataset.chip === focused) chip.focus({ preventScroll: true });
    }
  }

  /** The row that chooses an engine, or that turns on the comparison with the run before. */
  private drawComparing(): void {
    const { report, isOther } = this.model;
    const [comparison, on] = [report.comparison, this.board.open.includes("compare")];
    this.comparing.hidden = !comparison && !(report.has_previous && (on || this.model.connected));
    if (this.comparing.hidden) return;
    const label = comparison?.kind === "engines" ? "Compare the engines" : "Compare with the previous run";
    const attributes = { class: "cl-switch", role: "switch", "aria-checked": on, "data-chip": "compare" };
    const toggle = button(label, () => this.choose(["compare"]), attributes);
    toggle.prepend(h("span", "cl-track"));
    const engines = (comparison?.labels ?? []).slice(0, 2).map((name, index) => {
      const shown = Boolean(index) === isOther;
      const choose = () =>
        shown ? this.board.open.includes("compare") && this.choose(["compare"]) : this.switchEngine?.();
      return button(name, choose, { "aria-pressed": shown, "data-chip": `engine ${index}` });
    });
    patch(this.comparing, [
      toggle,
      this.switchEngine
        ? h(
            "div",
            { class: "cl-engines", role: "group", "aria-label": "Engine" },
            h("span", "cl-muted", "Stages of"),
            ...engines,
          )
        : !on &&
          comparison &&
          h("span", { class: "cl-muted cl-brief", title: comparison.headline }, comparison.headline),
    ]);
  }

  private drawMenu(): void {
    const { sheets, report } = this.model;
    const rest = sheets.filter(({ name }) => ![...IN_THE_STRIP, ...this.kernelPanes].includes(name));
    const stages = [...groupBy(rest, ({ absent }) => (absent ? `For ${absent}` : "Stages"))].map(([label, sheets]) =>
      column(label, ...sheets.map(({ name, title, count }) => this.chip(title, count, [name]))),
    );
    const tools = this.board.kinds
      .filter(({ name }) => TOOLS.includes(name))
      .map(({ name, title }) => this.chip(title, name === "recompiles" ? report.recompiles.length : "", [name]));
    const { openInPanel } = this.model.host;
    const toPanel = () => (this.setMenu(false), this.fullWindow.leave(), openInPanel?.());
    const panel = openInPanel && button("Open in a panel", toPanel, { class: "cl-chip" });
    patch(this.menu, [column("Tools", ...tools, panel), ...stages]);
  }

  private chip(title: string, count: number | string, names: string[]): HTMLElement {
    const chip = button(title, () => (this.setMenu(false), this.choose(names)), {
      class: "cl-chip",
      "data-chip": names.join(),
      "aria-pressed": names.some((name) => this.board.open.includes(name)),
    });
    if (count !== "") chip.append(" ", h("span", "cl-count", count.toLocaleString("en")));
    return chip;
  }

  private setMenu(open: boolean): void {
    if (!open && this.menu.contains(document.activeElement)) this.moreButton.focus();
    this.menu.hidden = !open;
    this.moreButton.setAttribute("aria-expanded", String(open));
  }

  private onPointer(event: PointerEvent): void {
    this.touched = true;
    if (!(event.target as Element).closest(".cl-more")) this.setMenu(false);
  }

  private onKey(event: KeyboardEvent): void {
    this.touched = true;
    if (isForText(event) || event.defaultPrevented || event.ctrlKey || event.metaKey) return;
    if (event.key === "[" || event.key === "]") this.skipToBreak(event.key === "[" ? -1 : 1);
    else if (event.key === "ArrowLeft" || event.key === "ArrowRight") this.step(event);
    else if (event.key !== "Escape") return;
    else if (!this.menu.hidden) this.setMenu(false);
    else if (this.fullWindow.on) this.fullWindow.leave();
    else this.model.select(null);
  }

  /** The arrows work the stepper wherever the focus is, unless that is in a pane that has its own use for them. */
  private step(event: KeyboardEvent): void {
    const stepper = this.board.pane("breaks");
    const elsewhere = ".cl-divider, .cl-pane:not([data-pane=breaks], [data-pane=source])";
    if (!(stepper instanceof BreaksPane && stepper.body.isConnected) || (event.target as Element).closest(elsewhere))
      return;
    event.preventDefault();
    stepper.step(event.key === "ArrowLeft" ? -1 : 1);
  }
}
