"""From what a user asks for, on a command line or in a table, to a Plan and its Results."""
