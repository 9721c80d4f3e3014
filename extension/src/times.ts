/** The measurements, added up by kernel and by source line. Each counts as often as it ran. */

import { type Measurement, placesOf, type Report } from "./document";
import { groupBy, sum } from "./format";
import { type Links } from "./links";
import { nodeKey, placeKey, type Row } from "./sheets";

/** Every launch of one kernel, or every call of one library operation. */
export interface Cost {
  key: string;
  name: string;
  steps: Measurement[];
  calls: number;
  microseconds: number; // Of all those calls.
  share: number;
}

export class Times {
  readonly costs: Cost[]; // The costliest first.
  readonly total: number; // Microseconds in all the run's calls of the graphs. Every share is of this.
  private steps: Measurement[];
  private byNode: Map<string, Measurement>;
  private heat?: Map<string, number>;

  constructor(
    private report: Report,
    private links: Links,
  ) {
    this.steps = report.timing.measurements.filter((step) => step.kind !== "graph");
    this.byNode = new Map(report.timing.measurements.map((step) => [nodeKey(step.segment, step.id), step]));
    this.total = report.timing.total_us || sum(this.steps.map(this.weighted)) || 1;
    // Kernels of two graphs may have one name and different code.
    this.costs = [
      ...groupBy(this.steps, ({ kind, name, segment }) => (kind === "kernel" ? nodeKey(segment, name) : name)),
    ]
      .map(([key, steps]) => {
        const [calls, microseconds] = [sum(steps.map(this.callsOf)), sum(steps.map(this.weighted))];
        return { key, name: steps[0]?.name ?? key, steps, calls, microseconds, share: microseconds / this.total };
      })
      .sort((a, b) => b.share - a.share);
  }

  of(segment: number, id: string): Measurement | undefined {
    return this.byNode.get(nodeKey(segment, id));
  }

  /** The time of one call of the graph, and the share of the whole, for some of its fusion groups. */
  ofGroups(segment: number, ids: string[]): { microseconds: number; share: number } | null {
    const steps = ids.flatMap((id) => this.of(segment, id) ?? []);
    if (!steps.length || steps.length < ids.length) return null;
    return {
      microseconds: sum(steps.map((step) => step.median_us)),
      share: sum(steps.map(this.weighted)) / this.total,
    };
  }

  /** A kernel's time is shared evenly among the origins of its operations. */
  shareOfSource(row: Row): number {
    if (!this.heat) {
      const heat = (this.heat = new Map<string, number>());
      for (const step of this.steps) {
        const origins = this.originsOf(step);
        for (const origin of origins) {
          for (const place of new Set(placesOf(this.report, [origin]).map(placeKey))) {
            heat.set(place, (heat.get(place) ?? 0) + this.weighted(step) / origins.length / this.total);
          }
        }
      }
    }
    return this.heat.get(row.place ?? "") ?? 0;
  }

  /** Of the operations that a step does work for. Failing that, as in the first release, of all that is listed in it. */
  originsOf({ origins, segment, id }: Measurement): number[] {
    const listed = () => this.links.rowsOf(segment, id).flatMap((row) => this.links.origins(row));
    return origins.length ? origins : [...new Set(listed())];
  }

  callsOf = (step: Measurement): number => step.calls ?? (this.report.segments[step.segment]?.calls || 1);

  private weighted = (step: Measurement): number => step.median_us * this.callsOf(step);
}
