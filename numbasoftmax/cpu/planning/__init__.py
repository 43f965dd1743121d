"""From a job and a processor to a strategy and the sizes of its tiles. It is pure."""
