"""CPython's bytecode: reading it, and writing the code that runs in the program's place."""
