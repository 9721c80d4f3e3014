/** Where the time goes: a table of kernels and library calls that fills as the measurements stream in. */

import { button, type Child, fill, h } from "../dom";
import { duration, groupBy, percent, size, sum } from "../format";
import { type Model } from "../model";
import { type Row, segmentTitle } from "../sheets";
import { type Cost } from "../times";
import { memoryChart, roofline } from "./charts";
import { bar, facts, type Pane, paragraph, section } from "./pane";

const COLUMNS = ["Kernel or library call", "Share", "Median", "Spread", "Calls", "Bandwidth", "Replaces"];

export class TimingPane implements Pane {
  readonly body: HTMLElement;
  private status = h("span", { class: "cl-muted", role: "status" });
  private progress = h("progress", { "aria-label": "Measurements made" });
  private control = button("", () => this.toggle());
  private results = h("div");

  constructor(private model: Model) {
    this.body = h("div", "cl-page", h("div", "cl-actions", this.status, this.progress, this.control), this.results);
    model.updated.connect(() => this.draw());
    this.draw();
  }

  goTo(index: number): void {
    const name = this.model.report.timing.measurements[index]?.name;
    const cost = this.model.times.costs.find((next) => next.name === name);
    if (cost) this.model.select(rowOfCost(this.model, cost));
  }

  private toggle(): void {
    this.model.ask(this.model.timingState === "running" ? "stop" : "measure").catch(() => this.draw());
  }

  private draw(): void {
    const { report, connected, timingState, times } = this.model;
    const { device, peak_bandwidth, expected, measurements } = report.timing;
    const unfinished = connected && timingState !== "finished";
    const status = [
      device,
      peak_bandwidth > 0 && `${size(peak_bandwidth)}/s measured peak`,
      measurements.length < expected && `${measurements.length} of ${expected} measured`,
      expected === 0 && "There is nothing to time: no generated code ran, or the report holds no inputs.",
      expected > 0 && !connected && "disconnected from the kernel",
    ];
    this.status.textContent = status.filter(Boolean).join(" · ");
    Object.assign(this.progress, { max: expected || 1, value: measurements.length, hidden: !unfinished });
    this.control.hidden = !unfinished;
    this.control.textContent = timingState === "running" ? "Stop" : measurements.length ? "Measure more" : "Measure";
    const charts = [roofline(this.model), memoryChart(this.model)];
    fill(this.results, [times.costs.length > 0 && this.table(), this.wholeGraphs(), h("div", "cl-charts", ...charts)]);
  }

  private table(): HTMLElement {
    const peak = this.model.report.timing.peak_bandwidth;
    const rows = this.model.times.costs.map((cost) => {
      const { name, steps, share } = cost;
      const microseconds = sum(steps.map((step) => step.median_us));
      const bandwidth = (sum(steps.map((step) => step.bytes)) / microseconds) * 1e6;
      const ofPeak = peak > 0 && h("span", "cl-muted", ` ${percent(bandwidth / peak)}`);
      const replaced = this.eagerOperations(cost);
      const cells: Child[][] = [
        [button(name, () => this.model.select(rowOfCost(this.model, cost)), { class: "cl-link", title: name })],
        [h("span", "cl-share", bar(share), percent(share))],
        [duration(microseconds / steps.length)],
        [`± ${duration(sum(steps.map((step) => step.spread_us)) / steps.length)}`],
        [`${steps.length}`],
        bandwidth > 0 ? [`${size(bandwidth)}/s`, ofPeak] : [],
        [h("span", { class: "cl-muted", title: replaced }, replaced)],
      ];
      return h("div", { role: "row" }, ...cells.map((cell) => h("span", { role: "cell" }, ...cell)));
    });
    const head = h("div", { role: "row" }, ...COLUMNS.map((title) => h("span", { role: "columnheader" }, title)));
    return h("div", { class: "cl-table", role: "table" }, head, ...rows);
  }

  /** The captured operations that one launch stands for, such as "add, layer_norm". */
  private eagerOperations({ steps: [step] }: Cost): string {
    const { links } = this.model;
    const captured = [...links.ancestors(step ? links.rowsOf(step.segment, step.id) : [])]
      .filter((row) => row.sheet === "fx" && row.inputs.length)
      .map((row) => row.id.replace(/^fx:|_\d+$/g, ""));
    const counted = [...groupBy(captured, (name) => name)];
    return counted.map(([name, { length }]) => (length > 1 ? `${name} ×${length}` : name)).join(", ");
  }

  private wholeGraphs(): Child {
    const { report, times } = this.model;
    const entries = report.segments.flatMap((_, index): [string, Child][] => {
      const [compiled, eager] = [times.of(index, "compiled"), times.of(index, "eager")];
      if (!compiled || !eager) return [];
      const text = `${duration(compiled.median_us)} compiled, ${duration(eager.median_us)} eager`;
      return [[segmentTitle(report, index), text]];
    });
    const caveat = paragraph("Graphs only: guards and the Python around them are left out.", "cl-muted");
    return entries.length > 0 && section("Whole graphs, replayed", facts(entries), caveat);
  }
}

/** The heading of the cost's kernel, or else its library call among the fusion groups. */
export function rowOfCost({ sheets, links }: Model, { steps: [step] }: Cost): Row | undefined {
  if (!step) return undefined;
  const launches = (row: Row) =>
    row.segment === step.segment && row.kernel?.runs && row.kernel.groups.includes(step.id);
  const rows = sheets.filter((sheet) => sheet.rows[0]?.kernel).flatMap((sheet) => sheet.rows);
  return rows.find(launches) ?? links.rowsOf(step.segment, step.id)[0];
}
