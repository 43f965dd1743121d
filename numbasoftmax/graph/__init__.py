"""From a formula to the source of a kernel. Nothing here knows a device.

The passes, in order. None recurses on a graph's depth, and each takes time in step with its size.

    tracing      runs the formula once on stand-ins, and records what it computes
    spelling     the table of NumPy's, SciPy's and PyTorch's names, in terms of the graph
    redirects    leads to it the calls that no library hands over, such as `math.sqrt(n)`
    ordering     scans, selection and the ends of a sort, for that table
    widths       works out which rows must be equally wide
    gradients    turns a graph into that of its gradient, or of its tangent
    indexing     rewrites selections, gathers and scatters as tasks of one width each
    stages       groups those into graphs of one width, which the later passes take one by one
    saving       cuts a gradient in two kernels, so that one can reuse the other's row statistics
    comparisons  finds the values that must have the same bits wherever they are computed
    lowering     spells a graph in what a kernel can do, with the next two
    online       spells the softmax family as maxima, and sums that are rescaled when those rise
    moments      does the same for a mean and the squares about it, which move to a merged centre
    padding      works out which reductions need no test for masked places or the row's end
    rounds       groups the reductions that can share one exchange, into an `Operation`
    source       writes nodes as lines of Python, for each device's `generate.py`

They share `nodes`, the graph itself, and `primitives`, the table of functions of single elements.
Inside a formula, `softmaxes` stands for the softmax family, and `inlining` for any other formula.
`ledger` is the state of one lowering. `builtin` is what only the library's own may use. `mistakes`
words what is refused. `evaluate` runs a graph in NumPy, and `stored` writes it as JSON.
"""
