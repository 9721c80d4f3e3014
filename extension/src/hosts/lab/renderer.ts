/** The explorer in a cell's output, and where to find a cell's reports. */

import { type Cell, CodeCell } from "@jupyterlab/cells";
import { type IRenderMime } from "@jupyterlab/rendermime";
import { Widget } from "@lumino/widgets";

import { MIME_TYPE } from "../../document";
import { type Host } from "../../model";
import { Viewer } from "../../viewer";
import { applyFixes } from "./cells";
import { clearBreaks, markBreaks } from "./gutter";

export const LAB: Host = {
  layoutWorkerSource: async () => (await import("layout-worker-source")).default,
  loadEditor: () => import("../../editor"),
};

export class ReportRenderer extends Widget implements IRenderMime.IRenderer {
  readonly viewer: Viewer;
  private marked: Cell | null = null;

  /** `openInPanel` is given a cell, and which of its reports this is. */
  constructor(openInPanel?: (cell: CodeCell | null, index: number) => void) {
    super();
    this.addClass("cl-output");
    const toPanel = () => openInPanel?.(this.cell, renderersOf(this.cell).indexOf(this));
    const apply: Host["apply"] = (file, fixes) => applyFixes(this.cell, file, fixes);
    this.viewer = new Viewer(this.node, { ...LAB, apply, openInPanel: openInPanel && toPanel });
    this.viewer.shown.connect(() => this.markBreaks());
  }

  private get cell(): CodeCell | null {
    let ancestor = this.parent;
    while (ancestor && !(ancestor instanceof CodeCell)) ancestor = ancestor.parent;
    return ancestor;
  }

  renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    return this.viewer.show(model.data[MIME_TYPE]);
  }

  override dispose(): void {
    if (this.marked) void clearBreaks(this.marked);
    this.viewer.dispose();
    super.dispose();
  }

  /** In a notebook that is being opened, an output is drawn before it has a cell. */
  protected override onAfterAttach(): void {
    this.markBreaks();
  }

  private markBreaks(): void {
    const [cell, explorer] = [this.cell, this.viewer.explorer];
    if (!cell || !explorer) return;
    this.marked = cell;
    void markBreaks(cell, explorer.model.report, (index) => explorer.reveal("breaks", index));
  }
}

/** The reports among a cell's outputs. */
export function outputsOf(cell: Cell | null): unknown[] {
  if (!(cell instanceof CodeCell) || cell.isDisposed) return [];
  const { outputs } = cell.model;
  return Array.from({ length: outputs.length }, (_, index) => outputs.get(index).data[MIME_TYPE]).filter(Boolean);
}

export function renderersOf(cell: Cell | null): ReportRenderer[] {
  if (!(cell instanceof CodeCell)) return [];
  const parts = cell.outputArea.widgets.flatMap((output) => [...output.children()]);
  return parts.filter((part) => part instanceof ReportRenderer);
}
