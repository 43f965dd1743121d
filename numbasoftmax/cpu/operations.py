"""How the strategies call the members of an operation, which `language.py` describes."""

from numba import types

from .compiling.frame import of_operation

# What the strategies call, with the round's number first.
logits = of_operation("logits", lambda job: job.vector)
maxima = of_operation("maxima", lambda job: job.bundle)
terms = of_operation("terms", lambda job: types.Tuple((job.vector, job.bundle)))
rescale = of_operation("rescale", lambda job: job.bundle)
row_epilogue = of_operation("row_epilogue", lambda job: types.none)
first_iterate = of_operation("first_iterate", lambda job: types.none)
next_iterate = of_operation("next_iterate", lambda job: job.vector.of(types.boolean))
threshold = of_operation("threshold", lambda job: job.vector)
settings = of_operation("settings", lambda job: job.bundle)
epilogue = of_operation("epilogue", lambda job: job.vector)
