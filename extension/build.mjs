// One viewer, bundled for each place that shows it. `jupyter-builder` then packages lib/ for JupyterLab.
import { cp, rm } from "node:fs/promises";
import { build } from "esbuild";

const shipped = "../compiler_lab/report/static";
const common = { bundle: true, target: "es2022", loader: { ".css": "text" }, logLevel: "warning" };

await rm("lib", { recursive: true, force: true });
await build({ ...common, minify: true, entryPoints: ["src/picture/worker.ts"], outfile: `${shipped}/layout.js` });
await build({ ...common, minify: true, entryPoints: ["src/hosts/page.ts"], outfile: `${shipped}/page.js` });
await build({
  ...common,
  minify: true,
  format: "esm",
  entryPoints: { widget: "src/hosts/widget.ts", editor: "src/editor.ts" },
  outdir: shipped,
});
await cp(`${shipped}/layout.js`, "lib/layout.txt");
await build({
  ...common,
  format: "esm",
  splitting: true, // Graphviz is fetched for the first picture, and the editor for the first edit.
  external: ["@jupyterlab/*", "@lumino/*", "@codemirror/*", "@lezer/*"],
  alias: { "layout-worker-source": "./lib/layout.txt" },
  entryPoints: ["src/hosts/lab/index.ts"],
  outdir: "lib",
});
