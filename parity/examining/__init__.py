"""Takes running backends through one cell, from its inputs to a Result."""
