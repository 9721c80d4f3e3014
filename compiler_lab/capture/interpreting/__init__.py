"""The machine that runs the program's bytecode, on real Python values and stand-ins for tensors."""
