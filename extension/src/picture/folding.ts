/**
 * Which boxes a picture has. An operation is a box of its own if every module around it is open.
 * Otherwise it is inside the box of its outermost closed module, and closed layers that repeat share one box.
 */

import { groupBy } from "../format";
import { type Model } from "../model";
import { nodeKey, type Row, segmentTitle, type Sheet } from "../sheets";

const COMFORTABLE = 40; // Boxes in a picture as it first appears.
const LONGEST_RUN = 200; // More operations than this in one module are split into parts.

export interface Operation {
  rows: Row[];
  path: string[]; // The modules around it, outermost first, each by its full name.
}

export interface Box {
  label: string;
  operations: Operation[];
  inside: string[]; // The open modules around it.
  opens?: string; // What a click adds to the open set, if this is a module or a fold.
}

export function operationsOf({ report, links }: Model, sheet: Sheet): Operation[] {
  const nodes = [...groupBy(sheet.rows, (row) => (row.id ? nodeKey(row.segment, row.id) : [])).values()];
  const users = groupBy(sheet.rows, (row) => row.inputs.map((id) => nodeKey(row.segment, id)));
  const several = new Set(sheet.rows.map((row) => row.segment)).size > 1;
  const operations = nodes.map((rows) => {
    const [first] = rows as [Row];
    const user = first.inputs.length ? undefined : users.get(nodeKey(first.segment, first.id))?.[0]; // A weight belongs with the layer that reads it.
    const module = report.origins[links.origins(user ?? first)[0] ?? -1]?.module ?? "";
    const names = [several ? segmentTitle(report, first.segment) : "", ...module.split(".")].filter(Boolean);
    return { rows, path: names.map((_, depth) => names.slice(0, depth + 1).join(".")) };
  });
  for (const [module, all] of groupBy(operations, ({ path }) => path.at(-1) ?? "")) {
    if (all.length <= LONGEST_RUN) continue;
    all.forEach(({ path }, index) => path.push(`${module}.part ${Math.floor(index / LONGEST_RUN) + 1}`));
  }
  return operations;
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
  return /[^.]*(\.\d+)?$/.exec(module)?.[0] ?? module;
}

/** Numbered siblings of the same size are taken to be the same layer again. */
function familyOf({ opens, operations }: Box): string[] {
  if (!opens || !/\.\d+$/.test(opens)) return [];
  return [`fold ${opens.replace(/\d+$/, "")} ${operations.filter(({ rows }) => rows[0]?.inputs.length).length}`];
}

/** The first of a family stays on show. */
function foldRepeats(boxes: Box[], open: Set<string>): Box[] {
  const folded = new Map<Box, Box | null>();
  for (const [opens, [, ...repeats]] of groupBy(boxes, familyOf)) {
    const [first, last] = [repeats[0], repeats.at(-1)];
    if (!first || !last || first === last || open.has(opens)) continue;
    const label = `${first.label} … ${last.label} (${repeats.length} alike)`;
    for (const box of repeats) folded.set(box, null);
    folded.set(first, { ...first, label, opens, operations: repeats.flatMap((box) => box.operations) });
  }
  return boxes.flatMap((box) => (folded.has(box) ? (folded.get(box) ?? []) : box));
}
