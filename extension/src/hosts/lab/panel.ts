/** The explorer in a panel of its own. It follows the active cell, and keeps the last report over other cells. */

import { type Cell, CodeCell } from "@jupyterlab/cells";
import { type INotebookTracker } from "@jupyterlab/notebook";
import { Widget } from "@lumino/widgets";

import { h } from "../../dom";
import { Viewer } from "../../viewer";
import { layoutWorkerSource, outputOf } from "./renderer";

export class ExplorerPanel extends Widget {
  readonly viewer = new Viewer(this.node, { fills: true, layoutWorkerSource });
  private cell: Cell | null = null;

  constructor(private notebooks: INotebookTracker) {
    super();
    this.id = "compiler-lab-panel";
    Object.assign(this.title, { label: "Compiler Lab", closable: true });
    const style = "padding: 24px; color: var(--jp-ui-font-color2); background: var(--jp-layout-color0); height: 100%";
    this.node.append(h("div", { style }, "Run or select a cell that begins with %%compile."));
    notebooks.activeCellChanged.connect(this.follow, this);
    this.follow();
  }

  override dispose(): void {
    this.viewer.dispose();
    super.dispose();
  }

  protected override onCloseRequest(): void {
    this.dispose();
  }

  private follow(): void {
    const cell = this.notebooks.activeCell;
    if (!(cell instanceof CodeCell) || !(outputOf(cell) || /^\s*%%compile/m.test(cell.model.sharedModel.source)))
      return;
    if (this.cell instanceof CodeCell && !this.cell.isDisposed)
      this.cell.model.outputs.changed.disconnect(this.refresh, this);
    this.cell = cell;
    cell.model.outputs.changed.connect(this.refresh, this);
    this.refresh();
  }

  private refresh(): void {
    const output = this.cell?.isDisposed ? undefined : outputOf(this.cell);
    if (output) void this.viewer.show(output);
  }
}
