"""From prims to a schedule: which values are stored, in what layout, and which share a kernel."""
