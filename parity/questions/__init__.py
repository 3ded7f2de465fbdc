"""The smaller things that are done with a Plan, beside checking and comparing."""
