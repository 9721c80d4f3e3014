/** What stands behind the verdict: faults, notes, where the time went, and the settings. */

import { type Report } from "../document";
import { button, type Child, download, h, patch } from "../dom";
import { duration, groupBy, size, sum } from "../format";
import { type Model } from "../model";
import { list, number, object, optional, text } from "../schema";
import { tally } from "../tally";
import { bar, facts, liveButton, type Pane, paragraph, section, statusArea } from "./pane";

export function detailsPane(model: Model): Pane {
  const [above, checks, below] = [h("div"), h("div"), h("div")];

  function draw(): void {
    const { report } = model;
    const hasGraphs = report.segments.some(({ graph }) => graph);
    patch(above, figures(report));
    if (!checks.firstChild && report.segments.some(({ graph }) => graph?.generated)) {
      checks.append(section("Agreement with eager", ...agreement(model)));
    }
    patch(below, [
      report.keep_with && hasGraphs && section("In your own code", h("div", "cl-code cl-wrapped", report.keep_with)),
      section("Settings", facts([["engine", report.engine], ...report.settings])),
    ]);
  }

  model.updated.connect(draw);
  draw();
  return { body: h("div", "cl-page", above, checks, below) };
}

function figures(report: Report): Child[] {
  const graphs = report.segments.flatMap((segment) => segment.graph ?? []);
  const general = graphs.flatMap(({ decisions }) =>
    decisions.flatMap(({ nodes, reason }) => (nodes.length ? [] : reason)),
  );
  const listed = (title: string, items: Child[]) => items.length > 0 && section(title, ...items);
  return [
    listed(
      "Faults of the compiler",
      report.errors.map((error) => h("div", "cl-code cl-wrapped cl-problem", error)),
    ),
    listed(
      "Notes",
      report.notes.map((note) => paragraph(note)),
    ),
    listed("Run eagerly, for want of a lowering", counted(graphs.flatMap((graph) => graph.fallbacks))),
    listed(
      "Decisions about whole graphs",
      [...new Set(general)].map((reason) => paragraph(reason)),
    ),
    listed("Library calls", counted(graphs.flatMap((graph) => graph.library_calls))),
    listed("The real run", shares(runTimes(report))),
    listed("Compile time by stage", shares(compileTimes(report))),
    listed("Bytes moved by kernels, in one call of each graph", bytesMoved(report)),
  ];
}

function counted(names: string[]): Child[] {
  const entries = tally(names).map(([name, count]) => `\`${name}\` ×${count}`);
  return entries.length ? [paragraph(entries.join(", "))] : [];
}

function runTimes({ run }: Report): [string, number][] {
  if (!run) return [];
  const other = run.seconds - run.compiling - run.compiled - run.waiting;
  return Object.entries({
    Compiling: run.compiling,
    "Compiled code": run.compiled,
    "Waiting for data": run.waiting,
    "Other Python": other,
  });
}

function compileTimes({ segments }: Report): [string, number][] {
  const stages = groupBy(
    segments.flatMap(({ graph }) => graph?.stages ?? []),
    (stage) => stage.title,
  );
  const later = [...stages].map(([title, all]): [string, number] => [title, sum(all.map((stage) => stage.seconds))]);
  return [["Capture", sum(segments.map((segment) => segment.seconds))], ...later];
}

function shares(times: [string, number][]): Child[] {
  const spent = times.filter(([, seconds]) => seconds > 0);
  const total = sum(spent.map(([, seconds]) => seconds));
  const entries = spent.map(([name, seconds]): [string, Child] => [
    name,
    h("span", "cl-share", bar(seconds / total), duration(seconds * 1e6)),
  ]);
  return entries.length ? [facts(entries)] : [];
}

function bytesMoved({ engine, timing }: Report): Child[] {
  const after = sum(timing.measurements.flatMap((step) => (step.kind === "kernel" ? step.bytes : [])));
  if (engine !== "lab" || !after || timing.measurements.length < timing.expected) return [];
  const before = sum(timing.measurements.map((step) => step.unfused_bytes)); // The first release did not work it out.
  const row = (bytes: number) => h("span", "cl-share", bar(bytes / Math.max(before, after)), size(bytes));
  const entries = Object.entries({ "Before fusion": before, "After fusion": after }).filter(([, bytes]) => bytes > 0);
  return [facts(entries.map(([name, bytes]) => [name, row(bytes)]))];
}

function agreement(model: Model): Child[] {
  const status = statusArea();
  const check = liveButton(model, "Check", status, async () => [paragraph(String(await model.ask("agreement")))]);
  const how = paragraph("Replays each graph, compiled and eagerly, on its recorded inputs.", "cl-muted");
  return [h("div", "cl-actions", check, how), status, ...(model.report.engine === "lab" ? firstFault(model) : [])];
}

const readFinding = object({ text: text(), segment: number, ids: list(text()), script: optional(text()) });

/** Marks the first operation that disagrees with the stage before it, or that makes a NaN. */
function firstFault(model: Model): Child[] {
  const status = statusArea();
  const find = liveButton(model, "Find the first fault", status, async () => {
    const { text, segment, ids, script } = readFinding(await model.ask("first fault"), "the answer");
    const row = ids.flatMap((id) => model.links.rowsOf(segment, id))[0];
    model.select(row);
    const save = script !== null && button("Download a script that reproduces it", () => download("fault.py", script));
    return [paragraph(text, row ? "cl-answer" : ""), save];
  });
  const how = paragraph("Runs each stage against the one before, and looks for the first NaN.", "cl-muted");
  return [h("div", "cl-actions", find, how), status];
}
