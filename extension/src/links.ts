/**
 * Which rows are related. A row names its parents in the stage before, and its origins in the source.
 * Its relatives are its ancestors, its descendants, and the source and bytecode of those origins.
 */

import { placesOf, type Report } from "./document";
import { groupBy } from "./format";
import { nodeKey, placeKey, type Row, type Sheet } from "./sheets";

export class Links {
  private byId: Map<string, Row[]>;
  private byParent: Map<string, Row[]>;
  private byOrigin: Map<string, Row[]>;
  private originsAt: Map<string, number[]>;
  private sourceAt: Map<string, Row[]>;

  constructor(
    private report: Report,
    sheets: Sheet[],
  ) {
    const rows = sheets.flatMap((sheet) => sheet.rows);
    this.byId = groupBy(rows, (row) => (row.id && !row.kernel ? nodeKey(row.segment, row.id) : []));
    this.byParent = groupBy(rows, (row) => row.parents.map((id) => nodeKey(row.segment, id)));
    this.byOrigin = groupBy(rows, (row) => row.origins.map(String));
    this.originsAt = groupBy(report.origins.keys(), (origin) => placesOf(report, [origin]).map(placeKey));
    this.sourceAt = groupBy(rows, (row) => row.place ?? []);
  }

  rowsOf(segment: number, id: string): Row[] {
    return this.byId.get(nodeKey(segment, id)) ?? [];
  }

  sourceRow(place: { filename: string; line: number }): Row | undefined {
    return this.sourceAt.get(placeKey(place))?.[0];
  }

  parents = (row: Row): Row[] => row.parents.flatMap((id) => this.rowsOf(row.segment, id));
  children = (row: Row): Row[] => (row.id && this.byParent.get(nodeKey(row.segment, row.id))) || [];

  ancestors(rows: Row[]): Set<Row> {
    return closure(rows, this.parents);
  }

  /** A row's own origins. Failing that, those of the rest of its group, or of its nearest ancestors. */
  origins(row: Row): number[] {
    const others = (next: Row) => (next.parents.length ? this.parents(next) : this.rowsOf(next.segment, next.id));
    const found = closure([row], (next) => (next.origins.length ? [] : others(next)));
    return [...new Set([...found].flatMap((next) => next.origins))];
  }

  relatives(row: Row): Set<Row> {
    const related = row.sheet === "source" || row.sheet === "bytecode" ? this.madeFrom(row) : this.family(row);
    // A fusion group's first line stands for the group, so it is marked along with any member.
    for (const next of [...related]) related.add((next.id && this.rowsOf(next.segment, next.id)[0]) || next);
    return related;
  }

  private madeFrom(row: Row): Set<Row> {
    const places = row.place ? [row.place] : placesOf(this.report, row.origins).map(placeKey);
    return closure([row, ...this.rowsAt(new Set(places))], this.children);
  }

  private family(row: Row): Set<Row> {
    const node = row.id ? this.rowsOf(row.segment, row.id) : [];
    const whole = node[0] === row ? node : row.mark === "heading" ? [row, ...this.parents(row)] : [row];
    // Kernels and fusion groups are both made from prims, so each finds the other through their parents.
    const cousins = whole
      .flatMap((part) => this.parents(part).flatMap(this.children))
      .filter((cousin) => cousin.sheet !== row.sheet || row.mark === "heading");
    const places = placesOf(this.report, [...new Set(whole.flatMap((part) => this.origins(part)))]).map(placeKey);
    const written = this.rowsAt(new Set(places)).filter(({ sheet }) => sheet === "source" || sheet === "bytecode");
    return new Set([...this.ancestors(whole), ...closure([...whole, ...cousins], this.children), ...written]);
  }

  private rowsAt(places: Set<string>): Row[] {
    const origins = new Set([...places].flatMap((place) => this.originsAt.get(place) ?? []));
    const derived = [...origins].flatMap((origin) => this.byOrigin.get(String(origin)) ?? []);
    return [...[...places].flatMap((place) => this.sourceAt.get(place) ?? []), ...derived];
  }
}

function closure(rows: Row[], next: (row: Row) => Row[]): Set<Row> {
  const found = new Set(rows);
  for (const row of found) for (const other of next(row)) found.add(other); // A set's iterator sees what is added.
  return found;
}
