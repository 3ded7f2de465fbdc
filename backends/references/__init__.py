"""The worker's side of a check against a user's reference. It reads in this order:

    example     the user's call, as named tensors and plain values; `trees` is its form, `closures`
                finds its weights, and `task_file` reads one of KernelBench's
    opening     its sizes. For plain tensors `sizes` finds them, by `probing`, `resizing` and
                `broadcasts`; and `real_size` finds the few slices whose copies make a large one
    caller      calls a kernel or a reference, and watches all that the call does;
                `torch_caller` and `jax_caller` do so in their frameworks
    trace       the reference -> a tape of torch's operators. `decompositions`, `bags` and `scaled`
                split those of several steps; `outs`, `twins` and `items` follow `out=`,
                `view(dtype)` and `.item()`
    truth       the tape in float64, but for the `casts` that quantise; `integers` and
                `dependence` say what it does with its inputs
    precision   what the reference allows each step, by its types, `autocast` and `settings`
    noise       what each kind of step may lose; `sums`, `solves` and `softmax` add to it
    ties        what a near tie may change, by `exactness` and `packing`
    mistaken    the tape with one of the usual `mistakes`, which are found among its `sites`:
                `wrong_formulas`, `wrong_ranges` and `wrong_roundings`

`reference` and `kernel` host the two functions, and answer `parity.references.messages`.
"""
