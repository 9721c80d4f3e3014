/** The JupyterLab and Notebook 7 plugin: the renderer, the panel, the commands and the marks in the gutter. */

import { type JupyterFrontEnd, type JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette } from "@jupyterlab/apputils";
import { INotebookTracker } from "@jupyterlab/notebook";
import { IRenderMimeRegistry } from "@jupyterlab/rendermime";

import { MIME_TYPE } from "../../document";
import { type Explorer } from "../../explorer";
import { markBreaks } from "./gutter";
import { ExplorerPanel } from "./panel";
import { layoutWorkerSource, ReportRenderer, viewerOf } from "./renderer";

const AHEAD_OF_WIDGETS = -20; // The output also holds a widget and plain HTML. The lowest rank is shown.

function activate(
  app: JupyterFrontEnd,
  renderers: IRenderMimeRegistry,
  notebooks: INotebookTracker | null,
  palette: ICommandPalette | null,
): void {
  let panel: ExplorerPanel | null = null;

  function openPanel(): void {
    if (!notebooks) return;
    if (!panel || panel.isDisposed) {
      panel = new ExplorerPanel(notebooks);
      // Notebook 7's main area holds one document, and no more.
      const area = app.name === "Jupyter Notebook" ? "right" : "main";
      app.shell.add(panel, area, { mode: "split-right" });
    }
    app.shell.activateById(panel.id);
  }

  function createRenderer(): ReportRenderer {
    const renderer = new ReportRenderer({ layoutWorkerSource, openInPanel: notebooks ? openPanel : undefined });
    renderer.viewer.shown.connect((explorer) => {
      const cell = renderer.cell;
      if (cell) void markBreaks(cell, explorer.model.report, (index) => explorer.reveal("breaks", index));
    });
    return renderer;
  }

  function withExplorer(act: (explorer: Explorer) => void): () => void {
    return () => {
      const viewer = panel?.isVisible ? panel.viewer : viewerOf(notebooks?.activeCell ?? null);
      if (viewer?.explorer) act(viewer.explorer);
    };
  }

  // It is safe in an untrusted notebook, since it checks the report and makes only text of it.
  renderers.addFactory({ safe: true, mimeTypes: [MIME_TYPE], createRenderer }, AHEAD_OF_WIDGETS);

  const commands: [string, string, () => void][] = [
    ["open-panel", "Open the Explorer in a Panel", openPanel],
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

const plugin: JupyterFrontEndPlugin<void> = {
  id: "compiler-lab:explorer",
  description: "Shows the reports of the %%compile magic.",
  autoStart: true,
  requires: [IRenderMimeRegistry],
  optional: [INotebookTracker, ICommandPalette],
  activate,
};

export default plugin;
