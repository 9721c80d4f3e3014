"""What a live explorer can do with one kernel or graph: edit, reschedule, disassemble or export it."""
