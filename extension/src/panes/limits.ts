/** How far the step, each module and each kernel are from the least time that their bytes and arithmetic need. */

import { type Limit, type ModuleCost } from "../document";
import { button, type Child, fill, h, icon } from "../dom";
import { percent, size } from "../format";
import { type Model } from "../model";
import { bar, type Pane, paragraph, section } from "./pane";
import { NO_PROFILE, placeLink, table, time, whenChanged } from "./profile";

const MOST_KERNELS = 25;

export class LimitsPane implements Pane {
  readonly body = h("div", "cl-page");
  private toggled = new Set<string>(); // The modules that the user has opened or closed.

  constructor(private model: Model) {
    whenChanged(
      model,
      ({ limit, kernels, modules }) => [limit, kernels, modules],
      () => this.draw(),
    );
  }

  private draw(): void {
    const { profile, timing } = this.model.report;
    if (!profile) return fill(this.body, [paragraph(NO_PROFILE)]);
    if (!profile.kernels.length || !timing.peak_bandwidth) {
      return fill(this.body, [paragraph("The limits are known once Timing has measured every kernel.")]);
    }
    const { limit, kernels, modules } = profile;
    const needs = `A step takes ${time(limit.seconds)}. Its kernels need at least ${time(least(limit))} here`;
    const sides = `${time(limit.for_arithmetic)} for those that arithmetic binds, and ${time(limit.for_memory)} for those that memory does`;
    const columns = ["Time", "At least", "Bound by", "Could save"];
    const kernelRows = kernels.slice(0, MOST_KERNELS).map((kernel) => this.kernelRow(kernel));
    const treeColumns = ["Module", "Forward", "Backward", "At least", "Bound by", "Arithmetic", "At the peak"];
    fill(this.body, [
      paragraph(`${needs}: ${sides}.`),
      section("By the time that could be saved", table("Kernels", ["Kernel or library call", ...columns], kernelRows)),
      modules.length > 0 && section("Modules", table("Modules", treeColumns, this.moduleRows(modules))),
    ]);
  }

  private kernelRow(kernel: Limit): Child[][] {
    const { model } = this;
    const step = model.report.timing.measurements[kernel.index];
    const select = () => model.select(step && model.links.rowsOf(step.segment, step.id)[0]);
    const name = button(kernel.name, select, { class: "cl-name", title: kernel.name });
    const spare = Math.max(kernel.seconds - least(kernel), 0);
    const share = spare / (model.report.profile?.limit.seconds || 1);
    return [
      [placeLink(model, kernel), " ", name, step?.id.startsWith("backward") && h("span", "cl-muted", " backward")],
      [time(kernel.seconds)],
      [time(least(kernel))],
      [bound(kernel)],
      [h("span", { class: "cl-share", title: time(spare) }, bar(share), percent(share))],
    ];
  }

  /** A module that has most of the time starts open. */
  private moduleRows(modules: ModuleCost[]): Child[][][] {
    const step = this.model.report.profile?.seconds ?? 0;
    const parents = new Set(modules.map(({ module }) => parentOf(module)));
    const open = new Set([""]);
    return modules.flatMap(({ module, forward, backward, operations, alive }) => {
      if (!open.has(parentOf(module))) return [];
      if (forward.seconds + backward.seconds > step / 2 !== this.toggled.has(module)) open.add(module);
      const both = { ...forward };
      for (const side of ["for_memory", "for_arithmetic", "flops"] as const) both[side] += backward[side];
      const path = module.split(".");
      const attributes = { class: "cl-link", title: `${module}: ${operations} operations` };
      const name = button(path.at(-1) ?? "", () => this.mark(module), attributes);
      const indent = h("span", { class: "cl-indent", style: `--cl-depth: ${path.length}` });
      if (parents.has(module)) indent.append(this.opener(module, open.has(module)));
      return [
        [
          [indent, name],
          [time(forward.seconds)],
          [backward.seconds > 0 && time(backward.seconds)],
          [time(least(both))],
          [bound(both)],
          [size(both.flops).replace("B", "FLOP").replace("k", "K")],
          [alive > 0 && size(alive)],
        ],
      ];
    });
  }

  private opener(module: string, isOpen: boolean): HTMLElement {
    const onclick = () => {
      if (!this.toggled.delete(module)) this.toggled.add(module);
      this.draw();
      [...this.body.querySelectorAll<HTMLElement>("[aria-expanded]")].find((x) => x.ariaLabel === module)?.focus();
    };
    const attributes = { type: "button", "aria-label": module, "aria-expanded": isOpen, onclick };
    return h("button", attributes, icon(isOpen ? "down" : "right"));
  }

  private mark(module: string): void {
    const { model } = this;
    const isInside = (origin: number) => `${model.report.origins[origin]?.module}.`.startsWith(`${module}.`);
    const rows = model.sheet("fx")?.rows.filter((row) => row.inputs.length && row.origins.some(isInside)) ?? [];
    model.mark(rows.length ? model.links.relatives(...rows) : new Set());
  }
}

function least(limit: Limit): number {
  return limit.for_memory + limit.for_arithmetic;
}

function bound(limit: Limit): string {
  return !least(limit) ? "" : limit.for_memory >= limit.for_arithmetic ? "memory" : "arithmetic";
}

function parentOf(module: string): string {
  return module.split(".").slice(0, -1).join(".");
}
