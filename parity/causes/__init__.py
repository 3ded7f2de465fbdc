"""Names the cause of a finding, from the outputs alone."""
