"""Grades every input of a type: shards, the lanes that run them, and the fast way to grade."""
