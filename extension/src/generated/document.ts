// Generated from compiler_lab/report/document.py by extension/generate_document.py. Do not edit.

import { flag, list, numeric, object, optional, table, text } from "../schema";

export const FORMAT = "compiler-lab-report";
export const VERSION = 1;
export const MIME_TYPE = "application/vnd.compiler-lab.report+json";
export const MAX_BYTES = 268435456;

export const readAdvice = object({
  text: text(),
  evidence: text(),
  index: numeric(),
  cause: text(),
  filename: text(),
  line: numeric(),
  module: text(),
  saves: numeric(),
  measured: flag(),
  change: text(),
});
export type Advice = ReturnType<typeof readAdvice>;

export const readVerdict = object({
  headline: text(),
  detail: text(),
  tone: text("plain"),
  advice: list(readAdvice),
  noisy: flag(),
});
export type Verdict = ReturnType<typeof readVerdict>;

export const readSourceLine = object({
  number: numeric(),
  text: text(),
  plain: flag(),
  colours: text(),
});
export type SourceLine = ReturnType<typeof readSourceLine>;

export const readSourceFile = object({
  name: text(),
  label: text(),
  library: flag(),
  lines: list(readSourceLine),
  is_cell: flag(),
});
export type SourceFile = ReturnType<typeof readSourceFile>;

export const readPlace = object({
  filename: text(),
  line: numeric(),
  function: text(),
});
export type Place = ReturnType<typeof readPlace>;

export const readOrigin = object({
  stack: list(numeric()),
  module: text(),
  variable: text(),
  operation: text(),
  backward: flag(),
});
export type Origin = ReturnType<typeof readOrigin>;

export const readLine = object({
  text: text(),
  id: text(),
  inputs: list(text()),
  parents: list(text()),
  origins: list(numeric()),
  mark: text(),
  colours: text(),
  operator: text(),
  elements: numeric(),
});
export type Line = ReturnType<typeof readLine>;

export const readStage = object({
  name: text(),
  title: text(),
  summary: text(),
  language: text("text"),
  seconds: numeric(),
  lines: list(readLine),
  target: text(),
});
export type Stage = ReturnType<typeof readStage>;

export const readKernel = object({
  name: text(),
  language: text(),
  text: list(readLine),
  groups: list(text()),
  origins: list(numeric()),
  phase: text("forward"),
  runs: flag(true),
  target: text("cpu"),
  assembly: table(text()),
  launch: table(numeric()),
  structure: text(),
});
export type Kernel = ReturnType<typeof readKernel>;

export const readDecision = object({
  outcome: text(),
  rule: text(),
  reason: text(),
  nodes: list(text()),
  bytes_saved: numeric(),
});
export type Decision = ReturnType<typeof readDecision>;

export const readMemoryStep = object({
  id: text(),
  bytes: numeric(),
});
export type MemoryStep = ReturnType<typeof readMemoryStep>;

export const readGraph = object({
  stages: list(readStage),
  kernels: list(readKernel),
  user_kernels: list(readKernel),
  decisions: list(readDecision),
  library_calls: list(text()),
  fallbacks: list(text()),
  generated: flag(),
  memory: list(readMemoryStep),
});
export type Graph = ReturnType<typeof readGraph>;

export const readSegment = object({
  name: text(),
  filename: text(),
  line: numeric(),
  calls: numeric(),
  seconds: numeric(),
  guards: list(text()),
  bytecode: list(readLine),
  resumes: optional(numeric()),
  ends_in: optional(numeric()),
  graph: optional(readGraph),
  guard_origins: list(list(numeric())),
  backward_calls: optional(numeric()),
  backward_from: list(numeric()),
  shapes: text(),
});
export type Segment = ReturnType<typeof readSegment>;

export const readFix = object({
  line: numeric(),
  before: text(),
  after: text(),
  caveat: text(),
});
export type Fix = ReturnType<typeof readFix>;

export const readBreak = object({
  filename: text(),
  line: numeric(),
  reason: text(),
  hint: text(),
  stack: list(numeric()),
  instruction: text(),
  live: table(text()),
  count: numeric(),
  fix: optional(readFix),
  seconds: numeric(),
});
export type Break = ReturnType<typeof readBreak>;

export const readChange = object({
  kind: text(),
  reason: text(),
  cause: text(),
  remedy: text(),
});
export type Change = ReturnType<typeof readChange>;

export const readRecompile = object({
  function: text(),
  filename: text(),
  line: numeric(),
  reason: text(),
  cause: text(),
  remedy: text(),
  changes: list(readChange),
});
export type Recompile = ReturnType<typeof readRecompile>;

export const readRun = object({
  seconds: numeric(),
  compiling: numeric(),
  compiled: numeric(),
  waiting: numeric(),
  iterations: numeric(),
  outcome: text("finished"),
});
export type Run = ReturnType<typeof readRun>;

export const readMeasurement = object({
  segment: numeric(),
  id: text(),
  name: text(),
  kind: text(),
  median_us: numeric(),
  spread_us: numeric(),
  bytes: numeric(),
  flops: numeric(),
  calls: optional(numeric()),
  unfused_bytes: numeric(),
  origins: list(numeric()),
});
export type Measurement = ReturnType<typeof readMeasurement>;

export const readTiming = object({
  device: text(),
  peak_bandwidth: numeric(),
  peak_arithmetic: numeric(),
  arithmetic_type: text(),
  busy: flag(),
  expected: numeric(),
  measurements: list(readMeasurement),
  total_us: numeric(),
});
export type Timing = ReturnType<typeof readTiming>;

export const readInterval = object({
  kind: text(),
  start: numeric(),
  seconds: numeric(),
  filename: text(),
  line: numeric(),
  name: text(),
  segment: optional(numeric()),
  id: text(),
});
export type Interval = ReturnType<typeof readInterval>;

export const readLineTime = object({
  kind: text(),
  seconds: numeric(),
  filename: text(),
  line: numeric(),
});
export type LineTime = ReturnType<typeof readLineTime>;

export const readLimit = object({
  name: text(),
  filename: text(),
  line: numeric(),
  seconds: numeric(),
  for_memory: numeric(),
  for_arithmetic: numeric(),
  bytes: numeric(),
  flops: numeric(),
  index: numeric(),
});
export type Limit = ReturnType<typeof readLimit>;

export const readModuleCost = object({
  module: text(),
  forward: readLimit,
  backward: readLimit,
  operations: numeric(),
  alive: numeric(),
});
export type ModuleCost = ReturnType<typeof readModuleCost>;

export const readAlive = object({
  role: text(),
  bytes: numeric(),
  filename: text(),
  line: numeric(),
});
export type Alive = ReturnType<typeof readAlive>;

export const readTrial = object({
  change: text(),
  title: text(),
  filename: text(),
  fixes: list(readFix),
  state: text(),
  problem: text(),
  before: numeric(),
  after: numeric(),
  measured: flag(),
  peak_before: numeric(),
  peak_after: numeric(),
  distance: numeric(),
});
export type Trial = ReturnType<typeof readTrial>;

export const readProfile = object({
  seconds: numeric(),
  steps: numeric(),
  host: list(readInterval),
  device: list(readInterval),
  idle: list(readInterval),
  is_traced: flag(),
  lines: list(readLineTime),
  limit: readLimit,
  kernels: list(readLimit),
  modules: list(readModuleCost),
  alive: list(readAlive),
  advice: list(readAdvice),
  trials: list(readTrial),
});
export type Profile = ReturnType<typeof readProfile>;

export const readFigure = object({
  name: text(),
  unit: text("count"),
  first: optional(numeric()),
  second: optional(numeric()),
  change: text("same"),
});
export type Figure = ReturnType<typeof readFigure>;

export const readItem = object({
  kind: text(),
  text: text(),
  operations: text(),
  count: numeric(1),
  change: text(),
});
export type Item = ReturnType<typeof readItem>;

export const readSide = object({
  items: list(readItem),
  microseconds: numeric(),
});
export type Side = ReturnType<typeof readSide>;

export const readComparedLine = object({
  filename: text(),
  line: numeric(),
  label: text(),
  text: text(),
  was: text(),
  removed: flag(),
  sides: list(readSide),
});
export type ComparedLine = ReturnType<typeof readComparedLine>;

export const readComparison = object({
  kind: text("runs"),
  labels: list(text()),
  headline: text(),
  figures: list(readFigure),
  lines: list(readComparedLine),
  notes: list(text()),
});
export type Comparison = ReturnType<typeof readComparison>;

const ofDocument = {
  engine: text("lab"),
  title: text(),
  settings: table(text()),
  verdict: readVerdict,
  files: list(readSourceFile),
  places: list(readPlace),
  origins: list(readOrigin),
  segments: list(readSegment),
  breaks: list(readBreak),
  recompiles: list(readRecompile),
  notes: list(text()),
  errors: list(text()),
  run: optional(readRun),
  timing: readTiming,
  profile: optional(readProfile),
  show: list(text()),
  nothing_compiled: text(),
  keep_with: text(),
  order: list(numeric()),
  comparison: optional(readComparison),
  has_previous: flag(),
};
export const readDocument = object({
  ...ofDocument,
  other: optional(object(ofDocument)),
});
export type Document = ReturnType<typeof readDocument>;

const ofProgress = {
  timing: readTiming,
  verdict: readVerdict,
  comparison: optional(readComparison),
  state: text(),
  profile: optional(readProfile),
};
export const readProgress = object({
  ...ofProgress,
  other: optional(object(ofProgress)),
});
export type Progress = ReturnType<typeof readProgress>;

export const readOutput = object({
  version: numeric(),
  packed: text(),
  progress: text(),
  channel: text(),
});
export type Output = ReturnType<typeof readOutput>;
