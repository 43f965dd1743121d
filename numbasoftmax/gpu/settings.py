"""The constants of one kernel, as template parameters are in C++.

Kernels import these names, and `specialise` rebinds them before each compile. Numba prunes
`if HAS_MASK:` before it types the branch, so an option that is off costs nothing. The values here
only document the types.
"""

from typing import Any

from .values import Format

OP: Any = None  # the operation, or its present round: see `operations`
ROUND = 0  # how many rounds come before
REPEATS = False  # it runs until its row is done
SIFTS = False  # it visits only the chunks above its floor
FLOAT = Format("float32")  # the type of the arithmetic
SUMMARY = Format("float32")  # the shape of the operation's summary
SLOT = 8  # bytes in a stored summary
LOWEST = -3.4028234663852886e38  # the lowest finite FLOAT
EPSILON = 2.0**-23  # from 1 to the next FLOAT
PEAKED = True  # the summary has a maximum, to which its sums are relative
GREATEST = 0  # of those sums, so many keep the greatest, as a place under the peak does
REPORTS = False  # the operation writes values that are one a row

# A block is GROUPS x THREADS x ACROSS threads, and ACROSS counts fastest.
THREADS = 32  # of a block, that share one row
ACROSS = 1  # neighbouring threads hold neighbouring rows, when those lie together in memory
GROUPS = 4  # independent sets of rows in a block
BLOCKS = 1  # in a cluster, that share one row
LANES = 32  # of a warp, that share one row
WARPS = 1  # of a block, that share one row
WARP_READS = 1  # summaries that a thread reads when warps meet
BLOCK_READS = 1  # and when blocks do
SCRATCH_READS = 8  # and has in flight from scratch memory
BLOCK_LANES = 1  # of a warp, that read the summaries of different blocks
WARP_SLOTS = 8  # bytes of shared memory for each meeting
WARP_BOX = 500  # the number of that mailbox; the blocks' has the round's
MAILBOX_BYTES = 24
MAILBOX_ROOM = 24  # for all of a round's
SEGMENT_SLOTS = 8

# A thread's tile is VECTORS x WIDTH + EDGES columns of PACK rows.
VECTORS = 8
FILLED = 0  # of those, so many are inside the row in every thread, and need no test
HALVES = False  # rows that need only the first half of them have a path of their own
WIDTH = 4  # elements that one instruction moves along the row
RUN = 32  # VECTORS x WIDTH
CHUNK = 1024  # columns that all the threads of a row hold at once
PACK = 1  # and across neighbouring rows
EDGES = 0  # single elements, for the ends of a row that are not whole aligned vectors
EDGES_FROM = 0  # their first place, counted back from the tile's end
MARGIN = 0  # more columns at each end, so that shifted loads stay inside the row
SEAMS = False  # a block's warps store together: see `planning/seams.py`
HALO = 0  # rows that a block shares with the next, so that each stores only whole sectors
FOLDED = False  # the row runs over several axes
ALIGNED_INDEX = True  # a vector's dropout indices start at a multiple of 4
SHARED_INDEX = False  # a whole row shares one

TWO_INPUTS = False  # the strategy fetches two ahead, and not one
CEILINGS = 0  # that a thread remembers, one for each of its chunks
CEILING_BYTES = 0  # of a block
PARKED = False  # those wait in shared memory
VECTOR_BYTES = 16
LOT = 16384  # bytes that a block parks for each chunk
COPIES = 4  # vectors that a thread stages in shared memory
STAGE_BYTES = 8192
LINE = 16  # vectors in one column of the rows that a block stages side by side
INTERLEAVED = 0  # rows that take turns in one stretch of memory
LOADERS = 0  # threads of a team that load vectors of it
TABLE_BYTES = 0  # of the tables that sort their summaries
TABLE_READS = 0  # entries that a thread merges from there
SEGMENTED = False  # a thread holds RUN consecutive elements, of several sequences
NEAR = 16  # stretches of a sequence, up to which those who mend it merge the summaries too
LONG = False  # the launch takes the sequences that are too long for a team
TALLY_VECTORS = 0  # that a thread has, of the outputs that are added up over the rows
TALLY_BYTES = 16  # in each
TALLY_STEP = 2048  # bytes from one to the next
BLOCK_SIZE = 128

SCALED = False
ACCUMULATE = False
LIMITED = False  # lengths or causal
MASKED = False  # mask or bias

# Which operands the job has: see `job.py`.
HAS_BIAS = HAS_CAUSAL = HAS_COUNTER = HAS_LENGTHS = HAS_MASK = False
HAS_OUT = HAS_SEED = HAS_TEMPERATURE = False
