"""The data model. Workers import some of it, so this file imports nothing."""
