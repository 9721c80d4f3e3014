/**
 * A report as sheets of rows: one sheet for the source, one for each stage, one for each kernel language.
 * A sheet holds every graph's rows in turn, under headings. The panes show sheets, and `links.ts` joins them.
 */

import { type Kernel, type Line, type Report, type Segment } from "./document";
import { groupBy, plural, sum } from "./format";
import { object, text } from "./schema";

export interface Row extends Omit<Line, "operator" | "elements"> {
  sheet: string;
  segment: number;
  gutter?: string;
  detail?: string; // Said in grey after a heading.
  place?: string; // In the source: which line this is.
  kernel?: Kernel;
  fold?: { open: boolean }; // Shared by some rows that can be out of sight, and the row that opens them.
  standsFor?: Row; // In a row that belongs to no sheet, such as a line of PTX: the row whose marks it takes.
}

export interface Sheet {
  name: string;
  title: string;
  summary: string;
  count: number;
  absent?: string; // The GPU that it is for, if that is not there.
  rows: Row[];
}

const SUMMARIES = {
  source:
    "Your code and the library code that was inlined; grey lines ran as plain Python. " +
    "Click a line to mark what came from it.",
  bytecode:
    "Python's instructions before (−) and after (+) capture. " +
    "The new code calls the graph and replays the side effects, and it is what really runs.",
  guards:
    "What capture assumed about everything that the code reads. " +
    "They are checked on every call, and if one fails the code is compiled again.",
  cpp:
    "One loop nest for each fusion group, vectorised and threaded for the CPU. " +
    "Values inside a kernel stay in registers.",
  triton:
    "One program for each fusion group, run by the GPU over blocks of elements. " +
    "Triton lowers it through TTIR and TTGIR to PTX.",
};
const GUTTERS = new Map(Object.entries({ added: "+", removed: "−", absorbed: "·" }));
const MOST_INPUTS_SHOWN = 8;
const NONE: never[] = [];

export function placeKey(place: { filename: string; line: number }): string {
  return `${place.line} ${place.filename}`;
}

/** Ids are unique only within a segment. */
export function nodeKey(segment: number, id: string): string {
  return `${segment}/${id}`;
}

/** Every row has the same fields in the same order, which is several times faster to make and to walk. */
export function makeRow(sheet: string, segment: number, fields: Partial<Row>): Row {
  const { text = "", id = "", mark = "", colours = "", inputs = NONE, parents = NONE, origins = NONE } = fields;
  const { gutter, detail, place, kernel, fold, standsFor } = fields;
  return {
    text,
    id,
    mark,
    colours,
    inputs,
    parents,
    origins,
    gutter,
    detail,
    place,
    kernel,
    fold,
    standsFor,
    sheet,
    segment,
  };
}

export const readChangedLine = object({ text: text(), mark: text(), colours: text() });

/** Source that the kernel has generated on request. It belongs to no sheet, and takes no marks. */
export function changedRows(lines: ReturnType<typeof readChangedLine>[]): Row[] {
  return lines.map((line) => makeRow("", -1, { ...line, gutter: GUTTERS.get(line.mark) ?? " " }));
}

/** The first line of a fusion group, which names it. Its members follow. */
export function opensGroup(row: Row): boolean {
  return row.sheet.endsWith("fuse") && row.id !== "" && !row.parents.length;
}

/** The heading of one kernel's loops or tiles. Its parents are the fusion groups that use it. */
export function opensNest(row: Row): boolean {
  return row.mark === "heading" && row.id !== "";
}

export function sourceOf(kernel: Kernel): string {
  return kernel.text.map((line) => line.text).join("\n");
}

export function isInput({ text }: { text: string }): boolean {
  return text.endsWith("= input()");
}

export function makeSheets(report: Report): Sheet[] {
  return [source(report), bytecode(report), guards(report), ...stages(report), ...kernels(report)];
}

/** Such as "Graph 2". A stretch of captured code with no tensor work has no number. */
export function segmentTitle(report: Report, index: number): string {
  if (!report.segments[index]?.graph) return "No tensor work";
  return `Graph ${report.segments.slice(0, index + 1).filter((segment) => segment.graph).length}`;
}

export function functionName(name: string): string {
  return name.replaceAll("<module>", "top level");
}

function source(report: Report): Sheet {
  const rows = report.files.flatMap((file, index) => {
    const detail = file.library ? "library" : "";
    const heading = makeRow("source", -1, { text: file.label, mark: "heading", detail });
    const lines = file.lines.flatMap(({ number, text, colours, plain }, at) => {
      const place = placeKey({ filename: file.name, line: number });
      const row = makeRow("source", -1, { text, colours, place, gutter: `${number}`, mark: plain ? "plain" : "" });
      const skips = at > 0 && file.lines[at - 1]?.number !== number - 1;
      return skips ? [makeRow("source", -1, { mark: "gap", gutter: "⋯" }), row] : [row];
    });
    if (!lines.length && index > 0) return [];
    if (!lines.length) heading.detail = "its source is not available";
    return index === 0 && lines.length && file.label === "Cell" ? lines : [heading, ...lines];
  });
  return { name: "source", title: "Source", summary: SUMMARIES.source, count: 0, rows };
}

function bytecode(report: Report): Sheet {
  const rows = bySegment(report, "bytecode", (segment) =>
    segment.bytecode.map((line) => ({ ...line, gutter: GUTTERS.get(line.mark) ?? " " })),
  );
  const count = rows.filter((row) => row.mark === "added" || row.mark === "").length;
  return { name: "bytecode", title: "Bytecode", summary: SUMMARIES.bytecode, count, rows };
}

function guards(report: Report): Sheet {
  const rows = bySegment(report, "guards", (segment) =>
    segment.guards.map((text, index) => ({ text, origins: segment.guard_origins[index] })),
  );
  const count = sum(report.segments.map((segment) => segment.guards.length));
  return { name: "guards", title: "Guards", summary: SUMMARIES.guards, count, rows };
}

function stages(report: Report): Sheet[] {
  const all = report.segments.flatMap((segment) => segment.graph?.stages ?? []);
  return inPipelineOrder(report).map((name) => {
    const first = all.find((stage) => stage.name === name);
    const rows = bySegment(report, name, ({ graph }) =>
      withInputsFolded(graph?.stages.find((stage) => stage.name === name)?.lines ?? []).map(asNestHeading),
    );
    const nodes = rows.filter((row, index) => row.id && row.id !== rows[index - 1]?.id);
    const count = nodes.filter(opensNest).length || nodes.length;
    return { name, title: first?.title ?? name, summary: first?.summary ?? "", count, absent: first?.target, rows };
  });
}

/** A stage that only some graphs have goes after the one that it follows there. */
function inPipelineOrder({ segments }: Report): string[] {
  const order: string[] = [];
  for (const { graph } of segments) {
    let at = -1;
    for (const { name } of graph?.stages ?? []) {
      if (!order.includes(name)) order.splice(at + 1, 0, name);
      at = order.indexOf(name);
    }
  }
  return order;
}

/** In the loops and the tiles, a line such as "add_relu:  # blocks=(1024,)" opens what becomes one kernel. */
function asNestHeading(line: Partial<Row>): Partial<Row> {
  const [, text, detail] = (line.parents?.length && /^(\w+): {2}# (.*)$/.exec(line.text ?? "")) || [];
  return text ? { ...line, text, detail, mark: "heading", colours: "" } : line;
}

function kernels(report: Report): Sheet[] {
  const all = report.segments.flatMap((segment) => kernelsOf(segment));
  return [...groupBy(all, (kernel) => kernel.language)].map(([language, all]) => {
    const rows = report.segments.flatMap((segment, index) =>
      kernelsOf(segment)
        .filter((kernel) => kernel.language === language)
        .flatMap((kernel) =>
          [
            kernelHeading(kernel, segment.graph?.user_kernels.includes(kernel) ?? false),
            ...withPreambleFolded(kernel),
          ].map((line) => ({ ...line, kernel })),
        )
        .map((fields) => makeRow(language, index, fields)),
    );
    const [title, summary] = language === "cpp" ? ["C++", SUMMARIES.cpp] : ["Triton", SUMMARIES.triton];
    const absent = all.find(({ runs, target }) => !runs && target !== "cpu")?.target;
    return { name: language, title, summary, count: all.length, absent, rows };
  });
}

function kernelsOf({ graph }: Segment): Kernel[] {
  return graph ? [...graph.kernels, ...graph.user_kernels] : [];
}

function kernelHeading({ name, groups, origins, phase }: Kernel, isUsers: boolean): Partial<Row> {
  const facts = [groups.length > 1 && `×${groups.length}`, phase !== "forward" && phase, isUsers && "your own"];
  return { text: name, mark: "heading", detail: facts.filter(Boolean).join(" · "), parents: groups, origins };
}

function withPreambleFolded({ name, text }: Kernel): Partial<Row>[] {
  const own = text.findIndex((line) => line.text.includes(`${name}(`) || line.text.includes(" kernel("));
  const length = text[own - 1]?.text.startsWith("@") ? own - 1 : own;
  return length > 0 ? folded(text, length, `${plural(length, "line")} of imports and helpers`) : text;
}

/** A model's graph begins with a line for every weight. */
function withInputsFolded(lines: Line[]): Partial<Row>[] {
  const length = lines.findIndex((line) => !isInput(line));
  return length > MOST_INPUTS_SHOWN ? folded(lines, length, plural(length, "input")) : lines;
}

/** The first `length` lines stay out of sight, behind a row that opens them. */
function folded(lines: Line[], length: number, label: string): Partial<Row>[] {
  const fold = { open: false };
  const opener = { text: `⋯ ${label}`, mark: "fold", fold };
  return [opener, ...lines.map((line, index) => (index < length ? { ...line, fold } : line))];
}

function bySegment(report: Report, sheet: string, linesOf: (segment: Segment) => Partial<Row>[]): Row[] {
  return report.segments.flatMap((segment, index) => {
    const rows = linesOf(segment).map((fields) => makeRow(sheet, index, fields));
    if (!rows.length || report.segments.length === 1) return rows;
    const detail = `${functionName(segment.name)} · ${plural(segment.calls, "call")}`;
    return [makeRow(sheet, index, { text: segmentTitle(report, index), mark: "heading", detail }), ...rows];
  });
}
