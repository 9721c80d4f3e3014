"""What every stage shares: graphs, symbolic sizes, origins and printed listings."""
