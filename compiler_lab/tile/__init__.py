"""From loops and a schedule to tiles: what is computed, combined with how."""
