"""The operators that autograd's formulas call."""
