/** The JupyterLab and Notebook 7 plugin: the renderer, the panel, the commands and the marks in the gutter. */

import { type JupyterFrontEnd, type JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette } from "@jupyterlab/apputils";
import { type CodeCell } from "@jupyterlab/cells";
import { INotebookTracker, type NotebookPanel } from "@jupyterlab/notebook";
import { IRenderMimeRegistry } from "@jupyterlab/rendermime";

import { registry } from "../../channel";
import { MIME_TYPE, type Output } from "../../document";
import { type Explorer } from "../../explorer";
import { ExplorerPanel } from "./panel";
import { outputsOf, renderersOf, ReportRenderer } from "./renderer";

const AHEAD_OF_WIDGETS = -20; // The output also holds a widget and plain HTML. The lowest rank is shown.

function activate(
  app: JupyterFrontEnd,
  renderers: IRenderMimeRegistry,
  notebooks: INotebookTracker | null,
  palette: ICommandPalette | null,
): void {
  let panel: ExplorerPanel | null = null;

  function openPanel(cell: CodeCell | null = null, index = -1): void {
    if (!notebooks) return;
    if (!panel || panel.isDisposed) {
      panel = new ExplorerPanel(notebooks, ({ id }) => app.shell.activateById(id));
      // Notebook 7's main area holds one document, and no more.
      const area = app.name === "Jupyter Notebook" ? "right" : "main";
      app.shell.add(panel, area, { mode: "split-right" });
    }
    if (cell) panel.follow(cell, index);
    app.shell.activateById(panel.id);
  }

  /** That which fills the window, else that which has the focus, else the panel's, else the active cell's last. */
  function withExplorer(act: (explorer: Explorer) => void): () => void {
    return () => {
      const inline = renderersOf(notebooks?.activeCell ?? null).map(({ viewer }) => viewer);
      const viewer =
        inline.find(({ fullWindow, explorer }) => fullWindow.on || explorer?.element.matches(":focus-within")) ??
        (panel?.isVisible ? panel.viewer : inline.at(-1));
      if (viewer?.explorer) act(viewer.explorer);
    };
  }

  const createRenderer = () => new ReportRenderer(notebooks ? openPanel : undefined);
  notebooks?.widgetAdded.connect((_, notebook) => watchKernel(notebook));

  // It is safe in an untrusted notebook, since it checks the report and makes only text of it.
  renderers.addFactory({ safe: true, mimeTypes: [MIME_TYPE], createRenderer }, AHEAD_OF_WIDGETS);

  const leaveFullWindow = () =>
    renderersOf(notebooks?.activeCell ?? null).forEach(({ viewer }) => viewer.fullWindow.leave());
  const commands: [string, string, () => void][] = [
    ["open-panel", "Open the Explorer in a Panel", () => (leaveFullWindow(), openPanel())],
    ["side-by-side", "Toggle Stages Side by Side", withExplorer((shown) => shown.setSideBySide(!shown.sideBySide))],
    ["next-break", "Go to the Next Graph Break", withExplorer((shown) => shown.skipToBreak(1))],
    ["previous-break", "Go to the Previous Graph Break", withExplorer((shown) => shown.skipToBreak(-1))],
  ];
  for (const [name, label, execute] of commands) {
    const command = `compiler-lab:${name}`;
    app.commands.addCommand(command, { label, execute });
    palette?.addItem({ command, category: "Compiler Lab" });
  }
}

/** A widget hears of a restart that was asked for, but not of a crash, a shutdown or a change of kernel. */
function watchKernel({ sessionContext, content }: NotebookPanel): void {
  function disconnect(): void {
    for (const output of content.widgets.flatMap(outputsOf)) {
      registry()
        .channels.get(String((output as Partial<Output>).channel))
        ?.disconnect();
    }
  }

  sessionContext.kernelChanged.connect((_, { oldValue }) => oldValue && disconnect());
  sessionContext.statusChanged.connect((_, status) => ["autorestarting", "dead"].includes(status) && disconnect());
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: "compiler-lab:explorer",
  description: "Shows the reports of the %%compile magic.",
  autoStart: true,
  requires: [IRenderMimeRegistry],
  optional: [INotebookTracker, ICommandPalette],
  activate,
};

export default plugin;
