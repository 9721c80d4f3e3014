/** The explorer in a cell's output, and where to find a cell's report. */

import { type Cell, CodeCell } from "@jupyterlab/cells";
import { type IRenderMime } from "@jupyterlab/rendermime";
import { Widget } from "@lumino/widgets";

import { MIME_TYPE } from "../../document";
import { type Host } from "../../model";
import { Viewer } from "../../viewer";

export const layoutWorkerSource = async () => (await import("layout-worker-source")).default;

export class ReportRenderer extends Widget implements IRenderMime.IRenderer {
  readonly viewer: Viewer;

  constructor(host: Host) {
    super();
    this.addClass("cl-output");
    this.viewer = new Viewer(this.node, host);
  }

  get cell(): Cell | null {
    let ancestor = this.parent;
    while (ancestor && !(ancestor instanceof CodeCell)) ancestor = ancestor.parent;
    return ancestor;
  }

  renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    return this.viewer.show(model.data[MIME_TYPE]);
  }

  override dispose(): void {
    this.viewer.dispose();
    super.dispose();
  }
}

/** The last report among a cell's outputs. */
export function outputOf(cell: Cell | null): unknown {
  if (!(cell instanceof CodeCell)) return undefined;
  const { outputs } = cell.model;
  return Array.from({ length: outputs.length }, (_, index) => outputs.get(index).data[MIME_TYPE]).findLast(Boolean);
}

export function viewerOf(cell: Cell | null): Viewer | undefined {
  if (!(cell instanceof CodeCell)) return undefined;
  const parts = cell.outputArea.widgets.flatMap((output) => [...output.children()]);
  return parts.findLast((part) => part instanceof ReportRenderer)?.viewer;
}
