/** One step of the real run, in three lanes, and a typical step's time by source line. */

import { type Interval, labelOf, type Profile } from "../document";
import { type Child, download, fill, h, iconButton } from "../dom";
import { groupBy, percent, plural, sum } from "../format";
import { type Model } from "../model";
import { placeKey } from "../sheets";
import { bar, type Pane, paragraph, section, statusArea } from "./pane";
import { NO_PROFILE, sourceCell, table, time, whenChanged } from "./profile";

const KINDS = new Map(
  Object.entries({
    graph: "graphs",
    backward: "backward",
    kernel: "kernels",
    eager: "eager operations",
    python: "Python",
    guards: "guards",
    break: "graph breaks",
    wait: "reading values",
    copy: "copies",
    data: "data loading",
    input: "random inputs",
    setup: "set-up",
    compiling: "compiling",
    explorer: "the explorer's own work",
  }),
);
const ONE_OFF = ["setup", "compiling", "explorer"];
const MOST_ZOOM = 64;
const MOST_LINES = 40;

export class TimelinePane implements Pane {
  readonly body = h("div", "cl-page");
  readonly tools = [
    iconButton("minus", "Zoom out", () => this.zoomBy(0.5)),
    iconButton("plus", "Zoom in", () => this.zoomBy(2)),
    iconButton("download", "Download a Chrome trace, for Perfetto", () => this.save()),
  ];
  private status = statusArea();
  private lanes = h("div", "cl-lanes");
  private scroller = h("div", "cl-lanes-window", this.lanes);
  private oneOff = h("input", { type: "checkbox", onchange: () => this.draw() });
  private zoom = 1;

  constructor(private model: Model) {
    whenChanged(
      model,
      ({ host, device, lines }) => [host, device, lines],
      () => this.draw(),
    );
  }

  private zoomBy(factor: number): void {
    const { scroller, lanes } = this;
    const middle = (scroller.scrollLeft + scroller.clientWidth / 2) / lanes.offsetWidth;
    this.zoom = Math.min(Math.max(this.zoom * factor, 1), MOST_ZOOM);
    lanes.style.width = `${this.zoom * 100}%`;
    scroller.scrollLeft = middle * lanes.offsetWidth - scroller.clientWidth / 2;
  }

  private save(): void {
    this.model.ask("trace").then(
      (trace) => download("trace.json", String(trace), "application/json"),
      (error: Error) => fill(this.status, [paragraph(error.message, "cl-problem")]),
    );
  }

  private draw(): void {
    const { profile } = this.model.report;
    if (!profile?.host.length) return fill(this.body, [paragraph(NO_PROFILE)]);
    const isShown = ({ kind }: Interval) => this.oneOff.checked || !ONE_OFF.includes(kind);
    const [shown, hidden] = [profile.host.filter(isShown), profile.host.filter((each) => !isShown(each))];
    const length = sum(shown.map((each) => each.seconds)) || 1;
    const at = (moment: number) =>
      (moment - sum(hidden.map(({ start, seconds }) => Math.min(Math.max(moment - start, 0), seconds)))) / length;
    const lanes = { Host: shown, [profile.is_traced ? "Device" : "Kernels"]: profile.device, Idle: profile.idle };
    fill(
      this.lanes,
      Object.entries(lanes).map(([name, intervals]) =>
        h("div", { class: "cl-lane", role: "group", "aria-label": name }, ...intervals.map((x) => this.block(x, at))),
      ),
    );
    const key = [...groupBy(shown, (each) => each.kind)]
      .map(([kind, intervals]) => ({ kind, seconds: sum(intervals.map((each) => each.seconds)) }))
      .sort((a, b) => b.seconds - a.seconds)
      .map(({ kind, seconds }) => h("span", {}, swatch(kind), `${nameOf(kind)} ${time(seconds)}`));
    const which = profile.steps ? `One of ${plural(profile.steps, "steady step")}` : "A first call";
    const { scrollLeft } = this.scroller;
    fill(this.body, [
      this.status,
      h(
        "div",
        "cl-actions cl-spread",
        `${which}: ${time(length)}`,
        h("label", "cl-muted", this.oneOff, "with set-up, compiling and the explorer"),
      ),
      h("div", "cl-chart-lanes", h("div", {}, ...Object.keys(lanes).map((name) => h("div", {}, name))), this.scroller),
      h("div", "cl-key", ...key),
      this.byLine(profile),
      !profile.is_traced && paragraph("Kernels are laid out in proportion to their replayed times.", "cl-muted"),
    ]);
    this.scroller.scrollLeft = scrollLeft;
  }

  private block(interval: Interval, at: (moment: number) => number): Child {
    const { kind, start, seconds, name, line, segment, id } = interval;
    const { links, report } = this.model;
    const [left, right] = [at(start), Math.min(at(start + seconds), 1)];
    const place = line > 0 && labelOf(report, interval);
    const title = [name || nameOf(kind), place, time(seconds)].filter(Boolean).join(" · ");
    const onclick = () => this.model.select(links.rowsOf(segment ?? -1, id)[0] ?? links.sourceRow(interval));
    const style = `left: ${left * 100}%; width: ${(right - left) * 100}%`;
    const label = h("span", {}, name || [nameOf(kind), place].filter(Boolean).join(", "));
    // The table below has the same lines, for the keyboard.
    return (
      right > left && h("button", { type: "button", "data-kind": kind, tabindex: -1, title, style, onclick }, label)
    );
  }

  private byLine({ lines, seconds: step, steps }: Profile): Child {
    const rows = [...groupBy(lines, placeKey).values()]
      .map((parts) => ({ parts, seconds: sum(parts.map((part) => part.seconds)) }))
      .sort((a, b) => b.seconds - a.seconds)
      .slice(0, MOST_LINES)
      .map(({ parts, seconds }): Child[][] => {
        const kinds = parts.filter((part) => part.seconds > seconds / 10).map(({ kind }) => nameOf(kind));
        const source = parts[0]?.line ? sourceCell(this.model, parts[0]) : ["Elsewhere"];
        const share = h("span", "cl-share", bar(seconds / step), percent(seconds / step));
        return [source, [h("span", "cl-muted", kinds.join(", "))], [time(seconds)], [share]];
      });
    const title = steps ? "A typical step, by line" : "A step with its graphs replayed, by line";
    return rows.length > 0 && section(title, table("Time by line", ["Line", "Spent on", "Time", "Share"], rows));
  }
}

function nameOf(kind: string): string {
  return KINDS.get(kind) ?? kind;
}

function swatch(kind: string): HTMLElement {
  return h("span", { class: "cl-swatch", "data-kind": kind });
}
