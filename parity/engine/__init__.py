"""Plans a run, and takes each backend through each of its cells."""
