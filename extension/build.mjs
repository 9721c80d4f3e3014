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
  entryPoints: ["src/hosts/widget.ts"],
  outfile: `${shipped}/widget.js`,
});
await cp(`${shipped}/layout.js`, "lib/layout.txt");
await build({
  ...common,
  format: "esm",
  splitting: true, // Graphviz is fetched when the first picture is drawn.
  external: ["@jupyterlab/*", "@lumino/*", "@codemirror/*"],
  alias: { "layout-worker-source": "./lib/layout.txt" },
  entryPoints: ["src/hosts/lab/index.ts"],
  outdir: "lib",
});
