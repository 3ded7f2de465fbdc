"""The side of a check against a user's reference that grades. It reads in this order:

    reference   the reference's worker, and `cells`, which are what it is graded in
    example     which of the example's tensors may vary, and `values`, `integers` and `numbers`, how
    plan        every call that is made: `variations`, at the shapes that `sizes` picks, and at
                the real size, which is a `tiling`
    kernel      a kernel's answer to one call; `calling` makes the calls of a plan
    allowance   how far from the truth a sound kernel may be
    expected    the same as an `Expected`, which is all that grading knows

`coverage` and `blindness` say what a pass is worth, and `remedies` what would accept a failure.
`neighbours` serves a trigger's search. `causes` finds the usual mistake that each `witness` agrees
with, by `trials` and `constants`. `parity_backends.references` is the worker's side, and `messages`
passes between the two.
"""
