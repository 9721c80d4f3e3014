"""What a live explorer can do with one kernel or graph: edit it, disassemble it, or export it as a script."""
