/** The stepper: graph, break, resume, in the order that they ran. */

import { segmentKeys } from "../continuity";
import { type Break, labelOf, type Report, type Segment } from "../document";
import { button, type Child, fill, h, icon, iconButton, patch } from "../dom";
import { duration, plural } from "../format";
import { type Model } from "../model";
import { functionName, type Row, segmentTitle } from "../sheets";
import { applyButton, diffOf } from "./fix";
import { facts, liveButton, type Pane, paragraph, section, statusArea } from "./pane";

/** Its `key` is the same in a later state of the run, where its index may not be. */
type Stop = { key: string; index: number } & ({ kind: "segment"; segment: Segment } | { kind: "break"; stop: Break });

export class BreaksPane implements Pane {
  readonly body: HTMLElement;
  readonly tools = [
    iconButton("left", "Step back (Left arrow)", () => this.step(-1)),
    iconButton("right", "Step forward (Right arrow)", () => this.step(1)),
  ];
  private stops: Stop[];
  private position = 0;
  private timeline = h("div", "cl-timeline");
  private card = h("div", "cl-card");
  private fixes = new Map<string, HTMLElement>(); // By the break's key. Each holds its answer from Verify.

  constructor(private model: Model) {
    this.stops = stopsOf(model.report);
    this.body = h("div", { class: "cl-page", tabindex: 0 }, this.timeline, this.card);
    this.position = Math.max(this.positionOf(0), 0);
    this.draw();
    this.centre();
    model.replaced.connect(() => this.takeReport());
  }

  private takeReport(): void {
    const key = this.stops[this.position]?.key;
    this.stops = stopsOf(this.model.report);
    if (this.stops[this.position]?.key !== key) {
      this.position = Math.max(
        this.stops.findIndex((stop) => stop.key === key),
        0,
      );
    }
    this.draw();
  }

  goTo(index: number): void {
    this.moveTo(this.positionOf(index));
  }

  /** To the next or the previous break, going round at the ends. */
  skip(direction: 1 | -1): void {
    const breaks = this.stops.flatMap((stop, position) => (stop.kind === "break" ? [position] : []));
    if (direction === -1) breaks.reverse();
    this.moveTo(breaks.find((position) => (position - this.position) * direction > 0) ?? breaks[0] ?? -1);
  }

  step(direction: 1 | -1): void {
    this.moveTo(this.position + direction);
  }

  private positionOf(index: number): number {
    return this.stops.findIndex((stop) => stop.kind === "break" && stop.index === index);
  }

  private moveTo(position: number): void {
    const stop = this.stops[position];
    if (!stop) return;
    this.position = position;
    fill(this.card, []);
    this.draw();
    this.centre();
    if (stop.kind === "break") this.model.select(this.model.links.sourceRow(stop.stop));
    else this.markSegment(stop.index, stop.segment);
  }

  private markSegment(index: number, segment: Segment): void {
    const { sheets, links, report } = this.model;
    const rows = sheets.flatMap((sheet) => sheet.rows).filter((row) => row.segment === index);
    const origins = new Set(
      segment.graph?.stages[0]?.lines.flatMap((line) => (line.inputs.length ? line.origins : [])),
    );
    const places = [...origins].flatMap((origin) => report.origins[origin]?.stack ?? []).map((at) => report.places[at]);
    const source = places.flatMap((place): Row | [] => (place && links.sourceRow(place)) ?? []);
    this.model.mark(new Set([...rows, ...source]), null, source.at(-1));
  }

  private draw(): void {
    const chips = this.stops.map((stop, position) => {
      const chip = button(this.titleOf(stop), () => this.moveTo(position), {
        class: `cl-stop cl-stop-${stop.kind}`,
        "aria-current": position === this.position && "step",
      });
      if (stop.kind === "break") chip.prepend(icon("break"));
      return chip;
    });
    patch(this.timeline, chips);
    const stop = this.stops[this.position];
    if (!stop || !this.model.report.breaks.length) patch(this.card, [paragraph("There are no graph breaks.")]);
    else if (stop.kind === "break") patch(this.card, this.describeBreak(stop.key, stop.index, stop.stop));
    else patch(this.card, this.describeSegment(stop.index, stop.segment));
  }

  private centre(): void {
    const chip = this.timeline.querySelector<HTMLElement>("[aria-current=step]");
    this.timeline.scrollLeft = (chip?.offsetLeft ?? 0) - this.timeline.clientWidth / 2;
  }

  private titleOf(stop: Stop): string {
    if (stop.kind === "break") return `Break ${stop.index + 1}`;
    const title = segmentTitle(this.model.report, stop.index);
    if (stop.segment.resumes === null) return stop.segment.graph ? title : "Start";
    return stop.segment.graph ? `Resume: ${title.toLowerCase()}` : "Resume";
  }

  private describeBreak(key: string, index: number, stop: Break): Child[] {
    const { report, links } = this.model;
    const frames = stop.stack.flatMap((at) => report.places[at] ?? []);
    const stack = frames.map((place) => {
      const row = links.sourceRow(place);
      const where = button(labelOf(report, place), () => this.model.select(row), { class: "cl-link" });
      return h("div", "cl-frame", where, ` in ${functionName(place.function)} `, h("code", {}, row?.text.trim()));
    });
    const fix = this.fixes.get(key) ?? section("Fix", paragraph(stop.hint), ...this.describeFix(key, stop));
    this.fixes.set(key, fix);
    return [
      h(
        "div",
        { class: "cl-card-title", "aria-live": "polite" },
        `Break ${index + 1} of ${report.breaks.length}, at ${labelOf(report, stop)}`,
      ),
      h("div", "cl-code", links.sourceRow(stop)?.text.trim()),
      paragraph(stop.reason),
      fix,
      section("Cost", paragraph(costOf(report, index, stop))),
      stop.live.size > 0 && section("Live values", facts([...stop.live].map(([name, v]) => [name, h("code", {}, v)]))),
      stop.instruction && section("Instruction", h("code", {}, stop.instruction)),
      stack.length > 0 && section("Call stack", ...stack),
    ];
  }

  private describeFix(key: string, { fix, filename }: Break): Child[] {
    if (!fix) return [];
    const status = statusArea();
    const verify = liveButton(this.model, "Verify", status, async () => {
      const index = this.stops.find((stop) => stop.key === key)?.index;
      return [paragraph(String(await this.model.ask("verify", { index })))];
    });
    const isOurs = this.model.report.engine === "lab";
    const caveat = paragraph(isOurs ? `${fix.caveat} Verify runs your code again, on copies.` : fix.caveat, "cl-muted");
    const apply = applyButton(this.model, filename, [fix], status);
    return [diffOf(fix), h("div", "cl-actions", isOurs && verify, apply, caveat), status];
  }

  private describeSegment(index: number, segment: Segment): Child[] {
    const { report, times } = this.model;
    const { graph, resumes, ends_in } = segment;
    const replayed = times.of(index, "compiled");
    const [before, after] = [-1, 1].map((step) => neighbour(report, index, step));
    const since = before?.ends_in === null ? "that step" : `break ${(resumes ?? 0) + 1}`;
    const start = resumes === null ? "Capture starts here" : `After ${since}, capture resumes`;
    const pause = "hands a step such as `backward()` to Python, which is no graph break";
    const goesOn = after !== undefined && after.resumes !== null;
    const end = ends_in !== null ? `stops at break ${ends_in + 1}` : goesOn ? pause : "runs to the end";
    const entries: [string, string | undefined][] = [
      ["Function", functionName(segment.name)],
      ["Calls", `${segment.calls}`],
      ["Guards", `${segment.guards.length}`],
      ["Kernels", graph ? [...new Set(graph.kernels.map(({ name }) => name))].join(", ") : ""],
      ["Time", replayed && `${duration(replayed.median_us)} a call, replayed`],
    ];
    return [
      h("div", { class: "cl-card-title", "aria-live": "polite" }, segmentTitle(report, index)),
      paragraph(`${start} and ${end}.`),
      facts(entries.filter(([, value]) => value)),
    ];
  }
}

/** Each way that the run took through the code, then whatever was compiled before and did not run this time. */
function stopsOf(report: Report): Stop[] {
  const stops: Stop[] = [];
  const placed = new Set<number>();
  const place = (index: number | null, again = false) => {
    const stop = index === null ? undefined : report.breaks[index];
    if (index === null || !stop || (placed.has(index) && !again)) return;
    placed.add(index);
    stops.push({ key: JSON.stringify([stop.filename, stop.line, stop.reason]), kind: "break", index, stop });
  };
  const [ran, keys] = [new Set(report.order), segmentKeys(report)];
  for (const index of [...report.order, ...[...report.segments.keys()].filter((at) => !ran.has(at))]) {
    const segment = report.segments[index];
    // torch.compile gives each caller of a function that breaks a frame of its own, which says nothing new.
    if (!segment || (report.engine === "torch" && !segment.graph)) continue;
    place(segment.resumes);
    stops.push({ key: keys[index] ?? "", kind: "segment", index, segment });
    place(segment.ends_in, ran.has(index));
  }
  report.breaks.forEach((_, index) => place(index));
  return stops;
}

/** The segment that ran just before or after this one, where that is known. */
function neighbour({ order, segments }: Report, index: number, step: number): Segment | undefined {
  return order.includes(index) ? segments[order[order.indexOf(index) + step] ?? -1] : undefined;
}

function costOf(report: Report, index: number, stop: Break): string {
  const follows = (at: number) => neighbour(report, at, -1)?.ends_in !== null;
  const after = report.segments.filter((segment, at) => segment.resumes === index && follows(at));
  const graphs = after.filter((segment) => segment.graph).length;
  const guards = after[0]?.guards.length ?? 0;
  const returns = `It was reached ${plural(stop.count, "time")}. Each time, Python takes over`;
  const checks = guards ? `, then checks ${plural(guards, "more guard")}` : "";
  const split = graphs ? ` It adds ${plural(graphs, "graph")}, and nothing is fused across it.` : "";
  const each = duration((stop.seconds * 1e6) / Math.max(stop.count, 1));
  const inAll = stop.count > 1 ? `, and ${duration(stop.seconds * 1e6)} in all` : "";
  const time = stop.seconds > 0 ? ` That took ${each}${stop.count > 1 ? " a time" : ""}${inAll}.` : "";
  return `${returns}${checks}.${time}${split}`;
}
