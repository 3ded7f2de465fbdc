"""A function in a user's C library as a backend."""
