"""The public functions, and the one path from a call to its launches.

    dispatch    finds a call's launcher by its key. Only a miss goes through the rest:
    formula     finds the graph for the arguments, and records it if it is new
    arguments   checks each argument by itself
    apply       checks a graph's row values, and the options that all calls share
    indices     checks what indexes a row
    stages      for a graph of several widths, takes each of its stages through the next two
    describe    reduces the arrays to a job, and checks their shapes
    call        makes the outputs, and has the device add the job to the launcher

`backward` plans the launches of a gradient, `checking` is a formula's reference, `overlap` checks
`out`, and `njit` serves calls from compiled code. The other files hold the public functions.
"""
