"""`--parity-tolerances`: shows a suite which of its comparisons would pass a wrong kernel.

It reads in this order:

    watching    puts a stand-in for each comparison in its module, as soon as that is imported
    operands    finds the two sides of a comparison, and which of them is expected
    asking      asks a comparison that passed again, with wrong values that `arrays` makes
    sites       adds the answers up for each line of a test, and words the summary
    plugin      the hooks that join these to pytest
"""
