"""From a forward to a joint graph, and from that to a forward and a backward."""
