/** What stands behind the verdict: faults, notes, where the time went, and the settings. */

import { type Report } from "../document";
import { button, type Child, download, h } from "../dom";
import { duration, groupBy, size, sum } from "../format";
import { type Model } from "../model";
import { list, number, object, optional, text } from "../schema";
import { bar, facts, liveButton, type Pane, paragraph, section, statusArea } from "./pane";

export function detailsPane(model: Model): Pane {
  const { report } = model;
  const graphs = report.segments.flatMap((segment) => segment.graph ?? []);
  const general = graphs.flatMap(({ decisions }) =>
    decisions.flatMap(({ nodes, reason }) => (nodes.length ? [] : reason)),
  );
  const listed = (title: string, items: Child[]) => items.length > 0 && section(title, ...items);
  const body = h(
    "div",
    "cl-page",
    listed(
      "Faults of the compiler",
      report.errors.map((error) => h("div", "cl-code cl-wrapped cl-problem", error)),
    ),
    listed(
      "Notes",
      report.notes.map((note) => paragraph(note)),
    ),
    listed("Run eagerly, for want of a lowering", tally(graphs.flatMap((graph) => graph.fallbacks))),
    listed(
      "Decisions about whole graphs",
      [...new Set(general)].map((reason) => paragraph(reason)),
    ),
    listed("Library calls", tally(graphs.flatMap((graph) => graph.library_calls))),
    listed("The real run", shares(runTimes(report))),
    listed("Compile time by stage", shares(compileTimes(report))),
    listed("Bytes moved by kernels", bytesMoved(report)),
    listed("Agreement with eager", graphs.some((graph) => graph.generated) ? agreement(model) : []),
    report.keep_with && graphs.length > 0 && section("In your own code", h("div", "cl-code", report.keep_with)),
    section("Settings", facts([["engine", report.engine], ...report.settings])),
  );
  return { body };
}

function tally(names: string[]): Child[] {
  const counted = [...groupBy(names, (name) => name)].map(([name, { length }]) => `\`${name}\` ×${length}`);
  return counted.length ? [paragraph(counted.join(", "))] : [];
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

function bytesMoved({ engine, segments, timing }: Report): Child[] {
  const kernels = timing.measurements.filter((step) => step.kind === "kernel");
  if (engine !== "lab" || !kernels.length || timing.measurements.length < timing.expected) return [];
  const timed = [...new Set(kernels.map((step) => step.segment))].flatMap((index) => segments[index]?.graph ?? []);
  const after = sum(kernels.map((step) => step.bytes));
  const before = after + sum(timed.flatMap((graph) => graph.decisions.map((decision) => decision.bytes_saved)));
  const row = (bytes: number) => h("span", "cl-share", bar(bytes / before), size(bytes));
  return [facts(Object.entries({ "Before fusion": row(before), "After fusion": row(after) }))];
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
