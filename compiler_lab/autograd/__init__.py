"""From a captured FX graph to functional ATen."""
