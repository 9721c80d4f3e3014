"""The closed set of primitive operations, and the lowering of ATen into it."""
