/**
 * Which boxes a picture has. An operation is a box of its own if every module around it is open.
 * Otherwise it is inside the box of its outermost closed module, and closed layers that repeat share one box.
 *
 * A box holds only operations that follow one another, so the picture has no cycle. A module that the graph
 * comes back to, in a second call or in the backward, gets a second box: "block (2)".
 */

import { groupBy } from "../format";
import { type Model } from "../model";
import { nodeKey, type Row, segmentTitle, type Sheet } from "../sheets";

const COMFORTABLE = 40; // Boxes in a picture as it first appears.
const LONGEST_RUN = 200; // More operations than this in one module are split into parts.

export interface Operation {
  rows: Row[];
  path: string[]; // The modules around it, outermost first, each by its full name.
  place?: number; // The innermost line of source that it came from.
}

export interface Box {
  label: string;
  operations: Operation[];
  inside: string[]; // The open modules around it.
  opens?: string; // What a click adds to the open set, if this is a module or a fold.
}

export function operationsOf({ report, links }: Model, sheet: Sheet): Operation[] {
  const several = new Set(sheet.rows.map((row) => row.segment)).size > 1;
  const operations = inOrderOfUse(sheet).map(({ rows, user }) => {
    const { module = "", stack = [] } = report.origins[links.origins(user)[0] ?? -1] ?? {};
    const names = [several ? segmentTitle(report, user.segment) : "", ...module.split(".")].filter(Boolean);
    return { rows, place: stack.at(-1), path: names.map((_, depth) => names.slice(0, depth + 1).join(".")) };
  });
  numberVisits(operations, 0, new Map());
  let parts = 0;
  for (const stretch of stretches(operations, ({ path }) => path.at(-1))) {
    if (stretch.length <= LONGEST_RUN) continue;
    for (const [index, { path }] of stretch.entries()) {
      if (index % LONGEST_RUN === 0) parts++;
      path.push(`${path.at(-1) ?? ""}.part ${parts}`);
    }
  }
  return operations;
}

/** Each node's rows. One that reads nothing, such as a weight, goes with the first node that reads it. */
function inOrderOfUse(sheet: Sheet): { rows: Row[]; user: Row }[] {
  const nodes = groupBy(sheet.rows, (row) => (row.id ? nodeKey(row.segment, row.id) : []));
  const inputsOf = (rows: Row[]) => rows.flatMap((row) => row.inputs.map((id) => nodeKey(row.segment, id)));
  const read = new Set(inputsOf(sheet.rows));
  const waiting = new Map([...nodes].filter(([key, rows]) => read.has(key) && !inputsOf(rows).length));
  const [placed, order] = [new Set(waiting.keys()), [] as { rows: Row[]; user: Row }[]];
  for (const [key, rows] of nodes) {
    const [user] = rows;
    if (!user || placed.has(key)) continue;
    for (const input of inputsOf(rows)) {
      const source = waiting.get(input);
      if (source && waiting.delete(input)) order.push({ rows: source, user });
    }
    order.push({ rows, user });
  }
  return order;
}

/** Gives each stretch of operations in one module a name of its own. */
function numberVisits(operations: Operation[], depth: number, visits: Map<string, number>): void {
  for (const stretch of stretches(operations, ({ path }) => path[depth])) {
    const module = stretch[0]?.path[depth];
    if (module === undefined) continue;
    const inner = stretch[0]?.path[depth + 1];
    // A list of layers is entered once for each, if other work comes between them. Then it needs no box.
    if (inner !== undefined && /\.\d+$/.test(inner) && stretch.every(({ path }) => path[depth + 1] === inner)) {
      for (const { path } of stretch) path.splice(depth, 1);
      numberVisits(stretch, depth, visits);
      continue;
    }
    const visit = (visits.get(module) ?? 0) + 1;
    visits.set(module, visit);
    if (visit > 1) for (const { path } of stretch) path[depth] = `${module} (${visit})`;
    numberVisits(stretch, depth + 1, visits);
  }
}

/** Neighbours with the same key. */
function stretches<T>(items: T[], keyOf: (item: T) => string | undefined): T[][] {
  const result: T[][] = [];
  for (const [index, item] of items.entries()) {
    if (index > 0 && keyOf(item) === keyOf(items[index - 1] as T)) result.at(-1)?.push(item);
    else result.push([item]);
  }
  return result;
}

/** Open modules from the outside in, for as long as the picture stays small. */
export function initiallyOpen(operations: Operation[]): Set<string> {
  const open = new Set<string>();
  const families = new Set<string>(); // Of layers that repeat, only the first is opened.
  for (let grew = true; grew;) {
    grew = false;
    for (const box of boxesOf(operations, open).slice(0, COMFORTABLE)) {
      const { opens } = box;
      if (!opens || opens.startsWith("fold ") || familyOf(box).some((family) => families.has(family))) continue;
      for (const family of familyOf(box)) families.add(family);
      open.add(opens);
      if (boxesOf(operations, open).length > COMFORTABLE) open.delete(opens);
      else grew = true;
    }
  }
  return open;
}

export function boxesOf(operations: Operation[], open: Set<string>): Box[] {
  const boxes: Box[] = [];
  const modules = new Map<string, Box>();
  for (const operation of operations) {
    const { rows, path } = operation;
    const depth = path.findIndex((module) => !open.has(module));
    const closed = path[depth];
    if (closed === undefined) boxes.push({ label: rows[0]?.text.trim() ?? "", operations: [operation], inside: path });
    else if (modules.has(closed)) modules.get(closed)?.operations.push(operation);
    else {
      const box = { label: shortName(closed), operations: [operation], inside: path.slice(0, depth), opens: closed };
      modules.set(closed, box);
      boxes.push(box);
    }
  }
  return foldRepeats(boxes, open);
}

/** "encoder.layer.3" is called "layer.3". */
export function shortName(module: string): string {
  return /[^.]*(\.\d+( \(\d+\))?)?$/.exec(module)?.[0] ?? module;
}

/** Numbered siblings of the same size, which run the same code, are taken to be the same layer again. */
function familyOf({ opens, operations }: Box): string[] {
  const number = /(?<=\.)\d+( \(\d+\))?$/;
  if (!opens || !number.test(opens)) return [];
  const work = operations.filter(({ rows }) => rows[0]?.inputs.length);
  return [`fold ${opens.replace(number, "")} ${work.length} ${[...new Set(work.map(({ place }) => place))].sort()}`];
}

/** Of a family's members that follow one another, the first stays on show. */
function foldRepeats(boxes: Box[], open: Set<string>): Box[] {
  return stretches(boxes, (box) => familyOf(box)[0]).flatMap((stretch) => {
    const [shown, ...repeats] = stretch as [Box, ...Box[]];
    const [[opens], first, last] = [familyOf(shown), repeats[0], repeats.at(-1)];
    if (!opens || !first || !last || first === last || open.has(opens)) return stretch;
    const label = `${first.label} … ${last.label} (${repeats.length} alike)`;
    return [shown, { ...first, label, opens, operations: repeats.flatMap((box) => box.operations) }];
  });
}
