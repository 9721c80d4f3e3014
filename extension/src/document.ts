/** The report format, as `compiler_lab/report/document.py` defines it, and how to open one. */

import { XzReadableStream } from "xz-decompress";

import { damaged, flag, list, number, object, optional, ReportError, table, text } from "./schema";

export const MIME_TYPE = "application/vnd.compiler-lab.report+json";
const FORMAT = "compiler-lab-report";
const VERSION = 1;
const MAX_BYTES = 256 * 2 ** 20;

const string = text();
const strings = list(string);
const indices = list(number);

const line = object({
  text: string,
  id: string,
  inputs: strings,
  parents: strings,
  origins: indices,
  mark: string,
  colours: string,
});
const stage = object({ name: string, title: string, summary: string, seconds: number, lines: list(line) });
const kernel = object({
  name: string,
  language: string,
  text: list(line),
  groups: strings,
  origins: indices,
  phase: text("forward"),
  runs: flag(true),
  target: text("cpu"),
  assembly: table(string),
  launch: table(number),
});
const decision = object({ outcome: string, rule: string, reason: string, nodes: strings, bytes_saved: number });
const graph = object({
  stages: list(stage),
  kernels: list(kernel),
  user_kernels: list(kernel),
  decisions: list(decision),
  library_calls: strings,
  fallbacks: strings,
  generated: flag(),
  memory: list(object({ id: string, bytes: number })),
});
const segment = object({
  name: string,
  filename: string,
  line: number,
  calls: number,
  seconds: number,
  guards: strings,
  bytecode: list(line),
  resumes: optional(number),
  ends_in: optional(number),
  graph: optional(graph),
  guard_origins: list(indices),
  backward_from: indices,
  backward_calls: optional(number),
  shapes: string,
});
const graphBreak = object({
  filename: string,
  line: number,
  reason: string,
  hint: string,
  stack: indices,
  instruction: string,
  live: table(string),
  count: number,
  fix: optional(object({ line: number, before: string, after: string, caveat: string })),
  seconds: number,
});
const measurement = object({
  segment: number,
  id: string,
  name: string,
  kind: string,
  median_us: number,
  spread_us: number,
  bytes: number,
  flops: number,
  calls: optional(number),
  unfused_bytes: number,
  origins: indices,
});
const timing = object({
  device: string,
  peak_bandwidth: number,
  peak_arithmetic: number,
  arithmetic_type: string,
  expected: number,
  measurements: list(measurement),
  total_us: number,
});
const verdict = object({
  headline: string,
  detail: string,
  tone: text("plain"),
  advice: list(object({ text: string, evidence: string, index: number })),
});
const sourceLine = object({ number, text: string, plain: flag(), colours: string });
const item = object({ kind: string, text: string, operations: string, count: optional(number), change: string });
const comparison = object({
  kind: text("runs"),
  labels: strings,
  headline: string,
  figures: list(
    object({
      name: string,
      unit: text("count"),
      first: optional(number),
      second: optional(number),
      change: text("same"),
    }),
  ),
  lines: list(
    object({
      filename: string,
      line: number,
      label: string,
      text: string,
      was: string,
      removed: flag(),
      sides: list(object({ items: list(item), microseconds: number })),
    }),
  ),
  notes: strings,
});
const change = { reason: string, cause: string, remedy: string };
const recompile = object({
  function: string,
  filename: string,
  line: number,
  ...change,
  changes: list(object(change)),
});
const run = object({
  seconds: number,
  compiling: number,
  compiled: number,
  waiting: number,
  iterations: number,
  outcome: text("finished"),
});
const ofOneEngine = {
  engine: text("lab"),
  title: string,
  settings: table(string),
  verdict,
  files: list(object({ name: string, label: string, library: flag(), lines: list(sourceLine) })),
  places: list(object({ filename: string, line: number, function: string })),
  origins: list(object({ stack: indices, module: string, variable: string, operation: string })),
  segments: list(segment),
  breaks: list(graphBreak),
  recompiles: list(recompile),
  notes: strings,
  errors: strings,
  run: optional(run),
  timing,
  show: strings,
  keep_with: string,
  order: indices,
  comparison: optional(comparison),
  has_previous: flag(),
};
const report = object({ ...ofOneEngine, other: optional(object(ofOneEngine)) });

/** What the kernel sends as times come in. */
export const readProgress = object({
  timing,
  verdict,
  comparison: optional(comparison),
  other: optional(object({ timing, verdict })),
  state: string,
});

export const readComparison = optional(comparison);

/** What a cell's output holds: the report compressed, its latest times, and the name of its live channel if it had one. */
export const readOutput = object({ version: number, packed: string, progress: string, channel: string });

export type Output = ReturnType<typeof readOutput>;
export type Report = ReturnType<typeof report>;
export type Line = ReturnType<typeof line>;
export type Kernel = ReturnType<typeof kernel>;
export type Segment = ReturnType<typeof segment>;
export type Break = ReturnType<typeof graphBreak>;
export type Measurement = ReturnType<typeof measurement>;
export type Comparison = ReturnType<typeof comparison>;
export type Place = Report["places"][number];

export async function openReport({ version, packed }: Output): Promise<Report> {
  checkVersion(version);
  let fields: unknown;
  try {
    fields = JSON.parse(await decompress(packed));
  } catch (error) {
    throw error instanceof ReportError ? error : damaged("its data cannot be read");
  }
  const header = object({ format: string, version: number })(fields, "the report");
  if (header.format !== FORMAT) throw new ReportError("This is not a Compiler Lab report.");
  checkVersion(header.version);
  return report(fields, "the report");
}

function checkVersion(version: number): void {
  if (version > VERSION) {
    throw new ReportError(
      `This report is in format version ${version}, and this viewer reads up to version ${VERSION}. ` +
        "Upgrade Compiler Lab to open it.",
    );
  }
}

async function decompress(base64: string): Promise<string> {
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length).map((_, index) => binary.charCodeAt(index));
  const packed = new ReadableStream({ start: (source) => (source.enqueue(bytes), source.close()) });
  const isGzip = binary.startsWith("\x1f\x8b");
  const reader = (
    isGzip ? packed.pipeThrough(new DecompressionStream("gzip")) : new XzReadableStream(packed)
  ).getReader();
  const decoder = new TextDecoder();
  let json = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    json += decoder.decode(chunk.value, { stream: true });
    if (json.length > MAX_BYTES) {
      await reader.cancel();
      throw new ReportError("This is larger than a report may be, which is 256 MiB.");
    }
  }
  return json;
}

/** The source lines behind some origins, each origin's outermost call first. */
export function placesOf(report: Report, origins: number[]): Place[] {
  return origins.flatMap((origin) => (report.origins[origin]?.stack ?? []).flatMap((at) => report.places[at] ?? []));
}

/** Such as "model.py:14", or "line 3" in the cell itself. */
export function labelOf(report: Report, place: { filename: string; line: number }): string {
  const label = report.files.find((file) => file.name === place.filename)?.label ?? place.filename;
  return label === "Cell" ? `line ${place.line}` : `${label}:${place.line}`;
}
