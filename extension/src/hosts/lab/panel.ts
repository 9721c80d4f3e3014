/** The explorer in a panel of its own. It follows the active cell, and stays with the last report over other cells. */

import { CodeCell } from "@jupyterlab/cells";
import { type INotebookTracker, type NotebookPanel } from "@jupyterlab/notebook";
import { Widget } from "@lumino/widgets";

import { button, h, patch } from "../../dom";
import style from "../../style.css";
import { Viewer } from "../../viewer";
import { applyFixes } from "./cells";
import { LAB, outputsOf } from "./renderer";

const IS_COMPILED = /^\s*%%compile/m;

export class ExplorerPanel extends Widget {
  private caption = h("div", "cl-panel-caption");
  private message = h("div", { class: "cl-panel-message", role: "status" });
  private stage = h("div", "cl-panel-stage");
  readonly viewer = new Viewer(this.stage, {
    ...LAB,
    fills: true,
    apply: (file, fixes) => applyFixes(this.cell, file, fixes),
  });
  private cell: CodeCell | null = null;
  private notebook: NotebookPanel | null = null;
  private index = -1; // Which of the cell's reports, as for `Array.at`.
  private count = 0; // Of the cell's reports.
  private tabbing = false;
  private listening = new AbortController();
  private unfollow = () => {};

  constructor(
    private notebooks: INotebookTracker,
    private reveal: (notebook: Widget) => void,
  ) {
    super();
    this.id = "compiler-lab-panel";
    this.addClass("cl-panel");
    this.node.tabIndex = -1;
    Object.assign(this.title, { label: "Compiler Lab", closable: true });
    this.node.append(h("style", {}, style), this.caption, this.message, this.stage);
    // The Tab key activates every cell on its way here, and that is no choice of the user's.
    const options = { capture: true, signal: this.listening.signal };
    document.addEventListener("keydown", ({ key }) => (this.tabbing = key === "Tab"), options);
    for (const name of ["keyup", "pointerdown"]) document.addEventListener(name, () => (this.tabbing = false), options);
    notebooks.activeCellChanged.connect(this.onActiveCell, this);
    this.onActiveCell();
    this.refresh();
  }

  /** Show one of a cell's reports. By default that is its last. */
  follow(cell: CodeCell, index = -1): void {
    if (cell === this.cell && index === this.index) return;
    this.unfollow();
    const notebook = this.notebooks.find(({ content }) => content.widgets.includes(cell)) ?? null;
    [this.cell, this.notebook, this.index] = [cell, notebook, index];
    const signals = [
      cell.model.outputs.changed,
      cell.model.stateChanged,
      cell.disposed,
      notebook?.model?.cells.changed,
    ];
    for (const signal of signals) signal?.connect(this.refresh, this);
    this.unfollow = () => signals.forEach((signal) => signal?.disconnect(this.refresh, this));
    this.viewer.forget();
    this.refresh();
  }

  override dispose(): void {
    this.listening.abort();
    this.viewer.dispose();
    super.dispose();
  }

  protected override onCloseRequest(): void {
    this.dispose();
  }

  protected override onActivateRequest(): void {
    if (!this.node.contains(document.activeElement)) (this.viewer.explorer?.element ?? this.node).focus();
  }

  private onActiveCell(): void {
    const cell = this.notebooks.activeCell;
    if (this.tabbing || cell === this.cell || !(cell instanceof CodeCell)) return;
    if (outputsOf(cell).length || IS_COMPILED.test(cell.model.sharedModel.source)) this.follow(cell);
  }

  private refresh(): void {
    const { cell, notebook } = this;
    const position = cell && !cell.isDisposed && !notebook?.isDisposed ? notebook?.content.widgets.indexOf(cell) : -1;
    const present = cell !== null && position !== undefined && position >= 0;
    const outputs = present ? outputsOf(cell) : [];
    const output = outputs.at(this.index) ?? outputs.at(-1);
    patch(this.caption, present ? this.describe(cell, position, outputs.length) : []);
    this.message.textContent = output ? "" : this.whyEmpty(present ? cell : null);
    if (!output && this.stage.contains(document.activeElement)) this.node.focus();
    this.stage.hidden = !output;
    const count = this.count;
    this.count = outputs.length;
    if (!output || (this.index < 0 && count !== this.count)) this.viewer.forget();
    if (output) void this.viewer.show(output);
  }

  private describe(cell: CodeCell, position: number, reports: number): Node[] {
    const { executionCount, sharedModel } = cell.model;
    const name = `${this.notebook?.title.label}, cell ${position + 1}${executionCount ? ` [${executionCount}]` : ""}`;
    const code = sharedModel.source.split("\n").findLast((line) => /^\s*[^\s%#]/.test(line));
    const chosen = this.index < 0 || this.index >= reports ? reports - 1 : this.index;
    const choices = Array.from({ length: reports > 1 ? reports : 0 }, (_, index) =>
      button(`Report ${index + 1}`, () => this.cell && this.follow(this.cell, index), {
        "aria-pressed": index === chosen,
      }),
    );
    const link = button(name, () => this.goToCell(), { class: "cl-panel-cell", title: "Go to this cell" });
    return [link, h("code", {}, code?.trim()), ...choices];
  }

  private whyEmpty(cell: CodeCell | null): string {
    if (!cell) return `${this.cell ? "That cell is gone. " : ""}Run or select a cell that begins with %%compile.`;
    if (cell.model.executionState === "running") return "This cell is running.";
    return hasFailed(cell) ? "This cell failed, and has no report." : "This cell has no report. Run it to make one.";
  }

  private goToCell(): void {
    const { cell, notebook } = this;
    if (!cell || !notebook) return;
    notebook.content.activeCellIndex = notebook.content.widgets.indexOf(cell);
    this.reveal(notebook);
    void notebook.content.scrollToCell(cell);
  }
}

function hasFailed({ model: { outputs } }: CodeCell): boolean {
  return Array.from({ length: outputs.length }, (_, index) => outputs.get(index).type).includes("error");
}
