import js from "@eslint/js";
import typescript from "typescript-eslint";

const writesMarkup = "/^(innerHTML|outerHTML|insertAdjacentHTML)$/";

export default [
  { ignores: ["lib"] },
  js.configs.recommended,
  ...typescript.configs.strict,
  {
    rules: {
      // A report may come from anyone, so its text only ever becomes text nodes.
      "no-restricted-syntax": [
        "error",
        { selector: `MemberExpression[property.name=${writesMarkup}]`, message: "Build elements with h()." },
      ],
    },
  },
];
