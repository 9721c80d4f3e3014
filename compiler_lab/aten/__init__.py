"""From a captured FX graph to functional ATen: the operators that would reach PyTorch's kernels, with no writes."""
