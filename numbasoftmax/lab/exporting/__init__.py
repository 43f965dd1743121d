"""Any formula as one page of plain `numba.cuda`, in the manner of `ladder/warp.py`.

kernel   writes the kernel from the formula's graph
pieces   the device functions and the launch, of which a page copies those that it uses
page     puts them together, as a file or as a notebook's cell
"""
