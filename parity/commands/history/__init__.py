"""Sets Results beside those of other runs: an earlier night, another machine, a timing run."""
