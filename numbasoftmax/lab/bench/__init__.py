"""`numbasoftmax bench` and `numbasoftmax figures`: suites of cases, run, stored and drawn."""
