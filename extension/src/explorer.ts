/**
 * One report on the screen: the verdict, the strip of stages, and the board of panes.
 *
 * It opens with the source beside one stage, and the strip chooses which. In "Side by side" the strip
 * shows and hides panes instead.
 */

import { Board } from "./board";
import { button, type Child, fill, h, icon, iconButton, prose } from "./dom";
import { duration, sum } from "./format";
import { type Model } from "./model";
import { BreaksPane } from "./panes/breaks";
import { catalogue } from "./panes/catalogue";
import { rowOfCost } from "./panes/timing";

const MAIN_STAGES = ["source", "bytecode", "fx", "prims", "fuse"];
const IN_THE_STRIP = [...MAIN_STAGES, "partition"];
const TOOLS = ["recompiles", "why", "passes", "details"];

export class Explorer {
  readonly element: HTMLElement;
  readonly board: Board;
  sideBySide = false;
  private verdict = h("div", "cl-verdict");
  private strip = h("nav", { class: "cl-strip", "aria-label": "Stages" });
  private comparing = h("div", { class: "cl-comparing", hidden: true });
  private menu = h("div", { class: "cl-menu", hidden: true });
  private sideBySideButton = button("Side by side", () => this.setSideBySide(!this.sideBySide));
  private moreButton = button("More", () => this.setMenu(Boolean(this.menu.hidden)), { "aria-expanded": false });
  private kernelPanes: string[];
  touched = false; // The user has clicked or typed here, so we no longer choose for them.

  constructor(
    readonly model: Model,
    private switchEngine?: () => void,
  ) {
    this.board = new Board(catalogue(model));
    this.kernelPanes = model.sheets.filter((sheet) => sheet.rows[0]?.kernel).map((sheet) => sheet.name);
    this.sideBySideButton.prepend(icon("columns"));
    this.moreButton.append(icon("down"));
    const { segments, errors, notes, show } = model.report;
    const worthExploring = segments.some((segment) => segment.graph || segment.ends_in !== null);
    const actions = h(
      "div",
      "cl-header-actions",
      this.sideBySideButton,
      h("div", "cl-more", this.moreButton, this.menu),
      !model.host.fills && iconButton("expand", "Fill the window", () => this.toggleFullWindow()),
    );
    this.element = h(
      "div",
      {
        class: model.host.fills ? "cl-explorer cl-fills" : "cl-explorer",
        onkeydown: (event: KeyboardEvent) => this.onKey(event),
        onpointerdown: (event: PointerEvent) => this.onPointer(event),
      },
      h("header", "cl-header", worthExploring && actions, this.verdict),
      ...(worthExploring || errors.length || notes.length ? [this.comparing, this.strip, this.board.element] : []),
    );
    this.board.changed.connect(() => this.drawStrip());
    model.updated.connect(() => this.onUpdate());
    if (show.length) this.restore(show.join() !== "compare", show);
    else if (switchEngine) this.restore(false, ["compare"]);
    else this.setSideBySide(false);
    if (model.report.breaks.length && this.board.open.includes("breaks")) this.reveal("breaks", 0);
    this.onUpdate();
  }

  setSideBySide(on: boolean): void {
    const { breaks } = this.model.report;
    const stages = this.model.sheets.map((sheet) => sheet.name).filter((name) => name !== "guards");
    const first = breaks.length ? ["breaks"] : this.kernelPanes.length ? this.kernelPanes : stages.slice(-1);
    this.restore(on, on ? [...MAIN_STAGES, "kernels"] : ["source", ...first]);
  }

  restore(sideBySide: boolean, panes: string[]): void {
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
    else this.board.show([names[0] === "why" ? "fuse" : "", "source", ...names]);
  }

  private onUpdate(): void {
    this.drawVerdict();
    this.drawStrip();
    const costliest = this.model.times.costs.find((cost) => cost.steps[0]?.kind === "kernel");
    if (costliest && !this.touched && !this.model.report.breaks.length) {
      const heading = rowOfCost(this.model, costliest);
      for (const name of this.kernelPanes) this.board.pane(name)?.scrollTo?.(heading);
    }
  }

  private drawVerdict(): void {
    const { headline, detail, tone, advice } = this.model.report.verdict;
    const known = tone === "good" || tone === "warning" ? tone : "plain";
    const items = advice.slice(0, 3).map(({ text, evidence, index }) => {
      const onclick = () => this.reveal(evidence, index);
      return h(
        "button",
        { type: "button", class: "cl-advice", title: text, onclick },
        icon("right"),
        h("span", {}, ...prose(text)),
      );
    });
    fill(this.verdict, [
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
    const breaks = report.breaks.length > 0 && [
      iconButton("left", "Previous break", () => this.skipToBreak(-1)),
      this.chip("Breaks", report.breaks.length, ["breaks"]),
      iconButton("right", "Next break", () => this.skipToBreak(1)),
    ];
    for (const [index, control] of (breaks || []).entries()) control.dataset.chip ??= `break ${index}`;
    fill(this.strip, [
      h("div", "cl-stages", ...stages, kernels && this.chip("Kernels", kernels.count, this.kernelPanes)),
      h("div", "cl-extras", kernels && this.chip("Timing", time, ["timing"]), ...(breaks || [])),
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
    this.comparing.hidden = !comparison;
    if (!comparison) return;
    const label = comparison.kind === "engines" ? "Compare the engines" : "Compare with the previous run";
    const attributes = { class: "cl-switch", role: "switch", "aria-checked": on, "data-chip": "compare" };
    const toggle = button(label, () => this.choose(["compare"]), attributes);
    toggle.prepend(h("span", "cl-track"));
    const engines = comparison.labels.slice(0, 2).map((name, index) => {
      const shown = Boolean(index) === isOther;
      const choose = () => (shown ? on && this.choose(["compare"]) : this.switchEngine?.());
      return button(name, choose, { "aria-pressed": shown, "data-chip": `engine ${index}` });
    });
    fill(this.comparing, [
      toggle,
      this.switchEngine
        ? h(
            "div",
            { class: "cl-engines", role: "group", "aria-label": "Engine" },
            h("span", "cl-muted", "Stages of"),
            ...engines,
          )
        : !on && h("span", { class: "cl-muted cl-brief", title: comparison.headline }, comparison.headline),
    ]);
  }

  private drawMenu(): void {
    const { sheets, report } = this.model;
    const stages = sheets
      .filter(({ name }) => ![...IN_THE_STRIP, ...this.kernelPanes].includes(name))
      .map(({ name, title, count }) => this.chip(title, count, [name]));
    const tools = this.board.kinds
      .filter(({ name }) => TOOLS.includes(name))
      .map(({ name, title }) => this.chip(title, name === "recompiles" ? report.recompiles.length : "", [name]));
    const items: Child[] = [...stages, h("hr"), ...tools];
    const { openInPanel } = this.model.host;
    fill(this.menu, [...items, openInPanel && button("Open in a panel", openInPanel, { class: "cl-chip" })]);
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

  /** A popover is drawn above the whole page, whatever the notebook does to contain its cells. */
  private toggleFullWindow(): void {
    const full = this.element.hasAttribute("popover");
    this.element.popover = full ? null : "manual";
    if (!full) this.element.showPopover();
    if (!full && !this.sideBySide) this.setSideBySide(true);
  }

  private onPointer(event: PointerEvent): void {
    this.touched = true;
    if (!(event.target as Element).closest(".cl-more")) this.setMenu(false);
  }

  private onKey(event: KeyboardEvent): void {
    this.touched = true;
    if ((event.target as Element).matches("textarea, input[type=search], select")) return;
    if (event.key === "[" || event.key === "]") this.skipToBreak(event.key === "[" ? -1 : 1);
    else if (event.key !== "Escape") return;
    else if (!this.menu.hidden) this.setMenu(false);
    else if (this.element.hasAttribute("popover")) this.toggleFullWindow();
    else this.model.select(null);
  }
}
