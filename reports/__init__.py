"""Reports: each turns Results into text of one format, and knows nothing else."""
