"""From a job and a card to a strategy, a launch shape and each kernel's constants. It is pure."""
