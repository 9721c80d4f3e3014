// What build.mjs imports as text.

declare module "*.css" {
  const text: string;
  export default text;
}

declare module "layout-worker-source" {
  const text: string;
  export default text;
}
