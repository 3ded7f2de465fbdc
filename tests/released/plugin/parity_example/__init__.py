"""A plug-in. Workers import this file, so it imports nothing."""
