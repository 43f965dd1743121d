"""What `numbasoftmax.lab` offers in a notebook.

variant, kernels, library    a user's callable, kernel or edit as a `Variant`; `lookup` finds one
checking, trials             `check`: which trials a variant gets, and one of them
comparing, tuning            `compare`, `sweep` and `race`; `tune`
inspecting, traffic          `inspect`, `diff` and `explain`; `traffic` and `accesses`
forking, snapshots           `source` and `fork`; following later edits of a notebook's code
mistakes, display            errors in the user's terms; tables and listings
"""
