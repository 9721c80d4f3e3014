"""What compiled code assumes of the values that it read, and the checks of that on each call."""
