"""From outputs and truth to grades, a summary over bins, findings and blame."""
