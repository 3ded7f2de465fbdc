"""The built-in backends: one module each, saying which kernel serves which activation."""
