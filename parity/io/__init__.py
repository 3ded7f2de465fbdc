"""Users' files, and progress on standard error."""
