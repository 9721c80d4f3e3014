/** Where the time goes: a table of kernels and library calls that fills as the measurements stream in. */

import { button, type Child, h, patch } from "../dom";
import { duration, percent, plural, size, sum } from "../format";
import { type Model } from "../model";
import { segmentTitle } from "../sheets";
import { tally } from "../tally";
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
    const step = this.model.report.timing.measurements[index];
    this.select((cost) => cost.steps.some((next) => next === step));
  }

  private select(isWanted: (cost: Cost) => boolean): void {
    const cost = this.model.times.costs.find(isWanted);
    if (cost) this.model.selectCost(cost);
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
    patch(this.results, [
      times.costs.length > 0 && this.table(),
      ...this.total(),
      this.wholeGraphs(),
      h("div", "cl-charts", ...charts),
    ]);
  }

  private table(): HTMLElement {
    const peak = this.model.report.timing.peak_bandwidth;
    const { times } = this.model;
    const rows = times.costs.map((cost) => {
      const { key, name, steps, calls, microseconds, share } = cost;
      const total = (field: "bytes" | "spread_us") => sum(steps.map((step) => step[field] * times.callsOf(step)));
      const bandwidth = (total("bytes") / microseconds) * 1e6;
      const select = () => this.select((next) => next.key === key);
      const ofPeak = peak > 0 && h("span", "cl-muted", ` ${percent(bandwidth / peak)}`);
      const replaced = this.eagerOperations(cost);
      const cells: Child[][] = [
        [button(name, select, { class: "cl-link", title: name, "data-cost": key })],
        [h("span", "cl-share", bar(share), percent(share))],
        [duration(microseconds / calls)],
        [`± ${duration(total("spread_us") / calls)}`],
        [calls.toLocaleString("en")],
        bandwidth > 0 ? [`${size(bandwidth)}/s`, ofPeak] : [],
        [h("span", { class: "cl-muted", title: replaced }, replaced)],
      ];
      return h("div", { role: "row" }, ...cells.map((cell) => h("span", { role: "cell" }, ...cell)));
    });
    const head = h("div", { role: "row" }, ...COLUMNS.map((title) => h("span", { role: "columnheader" }, title)));
    return h("div", { class: "cl-table", role: "table" }, head, ...rows);
  }

  /** What the shares are shares of, and what they leave out. */
  private total(): Child[] {
    const { report, times } = this.model;
    if (!times.costs.length) return [];
    const rest = 1 - sum(times.costs.map((cost) => cost.share));
    const unused = report.segments.some(
      ({ calls, graph }, index) =>
        calls > 0 &&
        times.of(index, "compiled") &&
        !this.hasBackward(index) &&
        graph?.stages.some((stage) => stage.name.startsWith("backward")),
    );
    const cause = report.verdict.noisy
      ? "may be noise, since the times vary so much"
      : "goes between these steps: the calling code, allocation and autograd";
    const sentences = [
      `Shares are of ${duration(times.total)}, which is what the run's calls of the graphs add up to.`,
      rest >= 0.005 && `The other ${percent(rest)} ${cause}.`,
      unused && "A backward that ran in pieces or never ran is not timed.",
    ];
    return [paragraph(sentences.filter(Boolean).join(" "), "cl-muted")];
  }

  private hasBackward(index: number): boolean {
    return this.model.report.timing.measurements.some(
      ({ segment, id }) => segment === index && id.startsWith("backward"),
    );
  }

  /** The captured operations that one launch stands for, such as "add, layer_norm". */
  private eagerOperations({ steps: [step] }: Cost): string {
    const { links, report } = this.model;
    const listed = () =>
      [...links.ancestors(step ? links.rowsOf(step.segment, step.id) : [])]
        .filter((row) => row.sheet === "fx" && row.inputs.length)
        .map((row) => row.id.replace(/^fx:|_\d+$/g, ""));
    const named = (step?.origins ?? []).flatMap((origin) => report.origins[origin]?.operation || []);
    const captured = step?.calls === null ? listed() : named; // The first release recorded neither.
    return tally(captured)
      .map(([name, count]) => (count > 1 ? `${name} ×${count}` : name))
      .join(", ");
  }

  private wholeGraphs(): Child {
    const { report, times } = this.model;
    const entries = report.segments.flatMap(({ calls, shapes }, index): [string, Child][] => {
      const [compiled, eager] = [times.of(index, "compiled"), times.of(index, "eager")];
      if (!compiled || !eager) return [];
      const text = `${duration(compiled.median_us)} compiled, ${duration(eager.median_us)} eager`;
      const about = [
        plural(calls, "call"),
        this.hasBackward(index) && "with its backward",
        shapes && `timed on ${shapes}`,
      ];
      const rest = h(
        "span",
        "cl-muted",
        ` · ${about
          .filter(Boolean)
          .join(" · ")
          .replace(/(?<=.{100}\]),.*/, ", …")}`,
      );
      return [[segmentTitle(report, index), h("span", {}, text, rest)]];
    });
    const caveat = paragraph("Graphs only: guards and the Python around them are left out.", "cl-muted");
    return entries.length > 0 && section("Whole graphs, replayed", facts(entries), caveat);
  }
}
