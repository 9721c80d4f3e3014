/**
 * Which rows are related. A row names its parents in an earlier stage, and its origins in the source.
 * Its relatives are its ancestors, its descendants, and the source and bytecode of those origins.
 *
 * A training step has some 50,000 rows, so each index is built when it is first needed.
 */

import { placesOf, type Report } from "./document";
import { groupBy } from "./format";
import { placeKey, type Row, type Sheet } from "./sheets";

const NONE: Row[] = [];

export class Links {
  private rows: Row[];
  private absent: Set<string>; // The sheets that are for a GPU which is not there.
  private byId = once(() => this.perSegment((row) => (row.id && !row.kernel ? row.id : [])));
  private byParent = once(() => this.perSegment((row) => row.parents));
  private byOrigin = once(() => groupBy(this.rows, (row) => row.origins));
  private originsAt = once(() =>
    groupBy(this.report.origins.keys(), (origin) => placesOf(this.report, [origin]).map(placeKey)),
  );
  private sourceAt = once(() => groupBy(this.rows, (row) => row.place ?? []));

  constructor(
    private report: Report,
    sheets: Sheet[],
  ) {
    this.rows = NONE.concat(...sheets.map((sheet) => sheet.rows));
    this.absent = new Set(sheets.filter((sheet) => sheet.absent).map((sheet) => sheet.name));
  }

  /** Build the indices between frames, so that the first click does not have to. */
  prepare(): void {
    for (const index of [this.byId, this.byParent, this.byOrigin, this.originsAt]) setTimeout(index, 50);
  }

  rowsOf(segment: number, id: string): Row[] {
    return this.byId().get(segment)?.get(id) ?? NONE;
  }

  sourceRow(place: { filename: string; line: number }): Row | undefined {
    return this.sourceAt().get(placeKey(place))?.[0];
  }

  parents = (row: Row): Row[] => row.parents.flatMap((id) => this.rowsOf(row.segment, id));
  children = (row: Row): Row[] => this.byParent().get(row.segment)?.get(row.id) ?? NONE;

  ancestors(rows: Row[]): Set<Row> {
    return closure(rows, this.parents);
  }

  /** A row's own origins. Failing that, those of the rest of its group, or of its nearest ancestors. */
  origins(row: Row): number[] {
    if (row.origins.length) return row.origins;
    const others = (next: Row) => (next.parents.length ? this.parents(next) : this.rowsOf(next.segment, next.id));
    const found = closure([row], (next) => (next.origins.length ? NONE : others(next)));
    return [...new Set([...found].flatMap((next) => next.origins))];
  }

  /** Several rows must be of one sheet. */
  relatives(...rows: Row[]): Set<Row> {
    const isWritten = rows[0]?.sheet === "source" || rows[0]?.sheet === "bytecode";
    const related = isWritten ? this.madeFrom(rows) : this.family(rows);
    // A fusion group's first line stands for the group, so it is marked along with any member.
    for (const next of related)
      if (next.sheet.endsWith("fuse")) related.add(this.rowsOf(next.segment, next.id)[0] ?? next);
    return related;
  }

  private madeFrom(rows: Row[]): Set<Row> {
    const places = new Set(rows.flatMap((row) => row.place ?? placesOf(this.report, row.origins).map(placeKey)));
    const backwards = this.report.segments.flatMap(({ backward_from }, segment) =>
      placesOf(this.report, backward_from).some((place) => places.has(placeKey(place))) ? this.backward(segment) : [],
    );
    return new Set([...closure([...rows, ...this.rowsAt(places)], this.children), ...backwards]);
  }

  /** A graph's backward in every stage: its own stages and kernels, and what they alone were made from. */
  private backward(segment: number): Row[] {
    const rows = this.rows.filter((row) => row.segment === segment);
    const forward = this.ancestors(rows.filter((row) => !isBackward(row) && /(fuse|plan|partition)$/.test(row.sheet)));
    return [...this.ancestors(rows.filter(isBackward))].filter((row) => !forward.has(row) && row.sheet !== "fx");
  }

  private family(rows: Row[]): Set<Row> {
    const whole = rows.flatMap((row) => {
      const node = this.rowsOf(row.segment, row.id);
      return row.mark === "heading" ? [row, ...this.parents(row)] : node[0] === row ? node : [row];
    });
    // Kernels and fusion groups are both made from prims, so each finds the other through their parents.
    const cousins = whole
      .flatMap((part) => this.parents(part).flatMap(this.children))
      .filter((cousin) => cousin.sheet !== rows[0]?.sheet || rows[0].mark === "heading");
    const callers = whole
      .filter(isBackward)
      .flatMap(({ segment }) => this.report.segments[segment]?.backward_from ?? []);
    const origins = new Set([...whole.flatMap((part) => this.origins(part)), ...callers]);
    const places = placesOf(this.report, [...origins]).map(placeKey);
    const written = this.rowsAt(new Set(places)).filter(({ sheet }) => sheet === "source" || sheet === "bytecode");
    const ancestors = this.ancestors(whole);
    const descendants = closure([...whole, ...cousins], this.children);
    return new Set([...ancestors, ...descendants, ...written, ...this.onTheOtherMachine(rows[0], ancestors)]);
  }

  /** An absent GPU has stages of its own. Its rows and those that ran are related through where the two part. */
  private onTheOtherMachine(row: Row | undefined, ancestors: Set<Row>): Row[] {
    const isAbsent = ({ sheet }: Row) => this.absent.has(sheet);
    const forks = [...ancestors].filter((next) => !isAbsent(next) && this.children(next).some(isAbsent));
    return [...closure(forks, this.children)].filter((next) => row && isAbsent(next) !== isAbsent(row));
  }

  private rowsAt(places: Set<string>): Row[] {
    const origins = new Set([...places].flatMap((place) => this.originsAt().get(place) ?? []));
    const rows = [...places].flatMap((place) => this.sourceAt().get(place) ?? NONE);
    for (const origin of origins) for (const row of this.byOrigin().get(origin) ?? NONE) rows.push(row);
    return rows;
  }

  /** Ids are unique only within a segment. */
  private perSegment(idsOf: (row: Row) => string | string[]): Map<number, Map<string, Row[]>> {
    const segments = groupBy(this.rows, (row) => row.segment);
    return new Map([...segments].map(([segment, rows]) => [segment, groupBy(rows, idsOf)]));
  }
}

function isBackward({ sheet, kernel }: Row): boolean {
  return sheet.startsWith("backward_") || kernel?.phase === "backward";
}

function closure(rows: Row[], next: (row: Row) => Row[]): Set<Row> {
  const found = new Set(rows);
  for (const row of found) for (const other of next(row)) found.add(other); // A set's iterator sees what is added.
  return found;
}

function once<T>(make: () => T): () => T {
  let value: T | undefined;
  return () => (value ??= make());
}
