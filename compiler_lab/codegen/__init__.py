"""From tiles to text: a Triton printer and a C++ printer, which decide nothing."""
