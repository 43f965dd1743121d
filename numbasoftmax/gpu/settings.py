"""The constants of one kernel, as template parameters are in C++.

Kernels import these names, and `specialise` rebinds them before each compile. Numba prunes
`if HAS_MASK:` before it types the branch, so an option that is off costs nothing. The values here
only show the types.
"""

from typing import Any

from .values import Format, Operand

# The operation
OP: Any = None  # its class, or that of its present round: see `language.py`
ROUND = 0  # how many rounds come before this one
ITERATES = False  # the round repeats until its row is done
SKIPS_CHUNKS = False  # the round visits only the chunks whose maximum is above its threshold
RESCALES = True  # the state has a maximum, to which its sums are relative
TOTALS = 0  # how many of the first maxima are sums, as those that give a variance its centre are
ARGMAXES = 0  # how many of the first sums merge by maximum, as the place of a row's maximum does
SCANS = False  # the round is a scan
REVERSE = False  # from the row's end
EXCLUSIVE = False  # in which an element gets the state before it
ROW_EPILOGUE = False  # the operation stores results that are one number a row
STATE = Format("float32")  # how a state is stored in shared or scratch memory
STATE_BYTES = 8  # of one stored state
FLOAT = Format("float32")  # the type of the arithmetic
LOWEST = -3.4028234663852886e38  # the lowest finite FLOAT
EPSILON = 2.0**-23  # from 1 to the next FLOAT

# The call's options
SCALED = False  # a temperature applies
ACCUMULATE = False  # the result is added to `out`
LIMITED = False  # `lengths` or `causal` cuts rows short, and the rest is never read
LIMIT_MASKS = False  # they act as a mask instead, since there is more to write than `out`
MASKED = False  # there is a mask or a bias, or LIMIT_MASKS
HAS_BIAS = False  # `params.bias` exists
HAS_CAUSAL = False  # `params.causal` gives each row's length
HAS_LENGTHS = False  # `params.lengths` does
HAS_MASK = False  # `params.mask` exists
HAS_OUT = False  # the operation writes a row, to `params.out`
HAS_TEMPERATURE = False  # `params.temperature` is an array, with one for each row
HAS_SEED = False  # `params.seed` is an array of random seeds
HAS_COUNTER = False  # `params.counter` is an array of offsets into their streams

# The launch. A block is ROWS_PER_BLOCK x THREADS_PER_ROW x ACROSS threads; ACROSS counts fastest.
BLOCK_SIZE = 128  # threads in a block
THREADS_PER_ROW = 32  # threads of one block that share a row
ROWS_PER_BLOCK = 4  # where rows lie side by side, each of these stands for ACROSS x PACK rows
ACROSS = 1  # neighbouring threads that hold neighbouring rows, when rows lie side by side in memory
CLUSTER_SIZE = 1  # blocks that share a row
COOPERATIVE = False  # they are no cluster, and meet in global memory: see `cooperative.py`
LANES = 32  # lanes of one warp that share a row
WARPS = 1  # warps of one block that share a row

# A thread's tile is VECTORS x WIDTH + EDGES columns of PACK rows.
VECTORS = 8  # loads for each tile
WIDTH = 4  # elements that one load moves along the row
PACK = 1  # and across neighbouring rows
VECTOR_BYTES = 16  # that one load moves
RUN = 32  # VECTORS x WIDTH
CHUNK = 1024  # columns that all the threads of a row hold at once
STRETCH = 0  # the contiguous columns that a warp holds at once, if any round is a scan
FILLED = 0  # the first vectors, which are inside the row in every thread and need no bounds test
HALVES = False  # rows that need only the first half of the vectors have a path of their own
EDGES = 0  # single elements, for the ends of a row that are not whole aligned vectors
EDGES_FROM = 0  # their first place, counted back from the tile's end
MARGIN = 0  # more columns at each end, so that shifted loads stay inside the row
SEAMS = False  # a block's warps store together, so that partial sectors meet in the cache
FOLDED = False  # the row runs over several axes
ALIGNED_INDEX = True  # a vector's random words start at a multiple of 4
SHARED_INDEX = False  # a whole row shares one random word

# How warps and blocks exchange their states
WARP_READS = 1  # states that a thread reads when warps meet
WARP_SLOTS = 8  # bytes of shared memory for that meeting
WARP_BOX = 500  # the number of its mailbox; that of the blocks has the round's number
BLOCK_READS = 1  # states that a thread reads when the blocks of a cluster meet
BLOCK_LANES = 1  # lanes of a warp that read the states of different blocks
MAILBOX_BYTES = 24  # of a barrier, and a state from each block
MAILBOX_ROOM = 24  # bytes for all of a round's mailboxes
POSTS_AT = 0  # cooperative: where those lie in the row's scratch memory, at twice the size
SCRATCH_READS = 8  # states that a thread has in flight from scratch memory

# Selection: see `strategies/select.py`
SELECTS = False  # the round is a selection
NOTES_MAXES = False  # the round notes the maximum of each chunk, for a later selection
IS_HELD = False  # the row is in registers
FLOOR_MAXES = 0  # that each thread has, from which to find a floor
SPARE_BITS = 0  # at the end of each key that are 0, since it was stored in a narrower type
OWN_BINS = 4  # of a histogram, that each thread clears and adds up, in every kernel
BIN_BITS = 10  # a row has 2 ** BIN_BITS bins
BINS_AT = 48  # bytes into the row's shared memory
GLOBAL_BINS_AT = 0  # bytes into the global memory of the row's blocks, for this round
SELECT_ROW_BYTES = 8240  # of shared memory for a row
SELECT_BLOCK_BYTES = 8240  # and for a block
LAST_FIRST = False  # among equal keys, the higher column comes first
NAN_LEAST = False  # NaN ranks below -inf, and not above +inf
OWN_ENTRIES = 1  # of the list of top keys, that each thread sorts
LIST_ROOM = 256  # entries in that list
ENTRY = Operand(0, (), (4,), Format("float32"))  # how one is stored: two floats
ENTRY_BYTES = 8  # of one

# For one strategy or two
TWO_INPUTS = False  # two inputs are fetched ahead, and not one
LINES_AHEAD = 0  # block, cluster: cache lines of a later row that each thread brings into L2
CACHE_LINE = 128  # bytes
PARKED = False  # parked: the inputs wait in shared memory
PARKED_BYTES = 16384  # parked: what a block keeps there for each chunk
CHUNK_MAXES = 0  # streamed: chunks whose maximum a thread remembers
CHUNK_MAX_BYTES = 0  # streamed: the shared memory for those, in a block
CARRY_BYTES = 0  # streamed: the scratch memory for all scans' states before one stretch
CARRY_AT = 0  # streamed: where this round's lies in that
COPIES = 4  # staged: vectors that a thread copies at once
STAGE_BYTES = 8192  # staged: the shared memory for one input
LINE = 16  # staged: vectors in one column of rows that lie side by side
INTERLEAVED = 0  # interleaved: rows that take turns in one stretch of memory
LOADERS = 0  # interleaved: threads that load vectors of it
TABLE_BYTES = 0  # interleaved: the shared memory in which states are sorted by row
TABLE_READS = 0  # interleaved: entries that a thread merges from there
SEGMENTED = False  # segments: a thread holds RUN consecutive elements, of several sequences
SEGMENT_SLOTS = 8  # segments: bytes of shared memory for the sequences' states
LINK_EVERY = 16  # segments: a sequence of more stretches than this needs `link_kernel`
LONG = False  # ragged: the launch takes the sequences that need a whole block
COLUMN_SUM_VECTORS = 0  # tallied: vectors of column sums that a thread keeps
COLUMN_SUM_BYTES = 16  # tallied: in each of those
COLUMN_SUM_STEP = 2048  # tallied: bytes from one to the next
