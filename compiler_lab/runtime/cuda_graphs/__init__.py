"""Recording a graph's launches once, and replaying them."""
