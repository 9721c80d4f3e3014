"""The FX graph that the interpreter's tensor work leaves: its inputs, sizes, modes and checks."""
