"""What the CPU rules assume of a processor, grouped by where each number came from.

Most were set by hand while timing the benchmarks on two shared cores: first an AMD EPYC with AVX2, and then
Intel Xeons with AVX-512. They were judged together, so none is a measurement of the one thing that it names.
"""

from kernelgen._core.target.kinds import KIB

# Vendors' figures for recent x86 cores.
LINE_BYTES, PAGE_BYTES = 64, 4 * KIB
PRODUCTS_PER_CYCLE, LOADS_PER_CYCLE, PRODUCT_LATENCY_CYCLES = 2, 2, 4  # of whole vectors

# By hand: the count of cycles that chooses a contraction's register tile and its blocks.
COPY_CYCLES = 2.0  # to pack or store a vector whose lanes lie side by side
TRANSPOSE_CYCLES, TRANSPOSED_STORE_CYCLES = 4.0, 6.0  # to pack, and to store, one that is transposed in registers
STRIDED_CYCLES, GATHER_CYCLES = 12.0, 24.0  # to pack one from evenly spaced elements, and from anywhere
FAR_CYCLES = 16.0  # more for a vector that comes from beyond the second cache
ROW_PACKING_CYCLES = 3  # for each step of a tile whose rows are packed
PICK_CYCLES = 2.0  # more for each element of such rows, if they do not lie side by side
TILE_CYCLES = 30  # to enter and leave a tile
SLACK_CYCLES, LATE_LOAD_CYCLES = 0.4, 0.06  # more for each step that waits on the one before, and for each load
SECOND_CACHE_BYTES_PER_CYCLE = 25
UNEVEN_ROWS_SLOWDOWN = 1.03  # where each row needs a pointer of its own
ROW_FETCH_SHARE = 1 / 16  # fetching a task's rows, beside multiplying them by one vector of columns
# A guess at the latency of memory. Where packing from there is much of the work, each run starts with this wait.
RUN_START_CYCLES = 300

# By hand: contractions.
MAX_TILE_ROWS, MAX_TILE_VECTORS = 12, 4  # every usual height divides the first
LEAST_PACKED_ROWS = 9  # with fewer, packing the other operand takes longer than it saves
LEAST_STREAMED_RUN = 32  # elements side by side, for an operand to be read where it lies
LEAST_DOT_TERMS = 128  # with fewer side by side, adding up each result's lanes takes longer than packing
LEAP_BYTES = 256  # a step between terms from which rows are packed
STREAMED_CACHES = 4  # an operand of this many second caches comes from memory
PANEL_CACHE_SHARE = 3 / 4  # a panel that takes more of the second cache is cut along the reduction
BLOCK_DEPTH, SHALLOW_DEPTH = 1024, 64  # terms in such a block, and in one where packing is much of the work
DEPTH_MULTIPLE, LEAST_ROUNDED_DEPTH = 4, 16  # terms
MAX_PANELS, MAX_ROW_BLOCK_DOUBLINGS = 16, 8  # in one task; beyond the fewest blocks that fit the cache
MAX_REPACKINGS = 4  # by blocks of rows, before a kernel of its own packs the panels once
LEAST_SYMBOLIC_BLOCK = 32  # tiles in a block of rows whose number is not known
MAX_UNROLLED_STEPS, MAX_UNROLLED_PRODUCTS, UNROLL_FACTORS = 9, 47, (4, 2)

# By hand: sharing work among cores. Work is counted in points, such as one addition of one element.
SERIAL_POINTS = 16 * KIB  # so few are done before another core could be told of them
OPERATIONS_PER_POINT = 4  # more arithmetic than this counts as another point
PRODUCTS_PER_POINT, FUSED_POINT_WEIGHT = 4, 4  # in a contraction or a split sum; of a point of fused stages
TASKS_PER_CORE, LEAST_TASKS_PER_CORE = 8, 4  # so that a core which falls behind does not hold up the rest
SPARE_TASKS_FACTOR, SPARE_BLOCKS_FACTOR = 2, 8  # with so many times the tasks wanted, iterations are grouped

# By hand: element-wise stages.
SHORT_STRIDE = 4  # elements; up to this step, whole vectors are loaded and their lanes picked
LEAST_VECTOR_RUN = 4  # elements side by side that are worth a vector
LONG_ROW_BYTES, LONG_ROW_VECTORS = KIB, 4  # for a prefetcher to follow it; for a loop over it to fill the pipelines
PIECE_VECTORS = 8  # a task's piece of a row is a multiple of this
MAX_TRANSPOSED_LANES = 16  # the side of a block in registers; a larger one would be gathered, and slow to compile
BLOCK_ROW_LINES, BLOCK_COLUMN_LINES = 16, 4  # the sides of a transposed block, in cache lines

# By hand: reductions.
STRIP_BYTES = 16 * KIB  # long enough to stream, and a row of partial results that stays in the first cache
STREAMS, LEAST_STREAMED_TERMS = 8, 256  # rows or pieces that are read at once, and the length from which that pays
LEAST_PIECE_TERMS, PIECE_MULTIPLE, SYMBOLIC_PIECE_POINTS = 32, 256, 64 * KIB  # where cores share one reduction
LIGHT_OPERATIONS = 8  # with fewer in a term, many terms can be in flight without spilling
LIGHT_CHAINS, HEAVY_CHAINS, WINDOW_CHAINS = 4, 2, 6  # vectors of partial results that do not wait for each other
PAIRWISE_VECTORS = (2, 4)  # of results of a reduced broadcast, where they leave no tail
SHARING_ROWS = 4  # results that share each load
STRIP_TILE_ROWS, LEAST_STRIP_TILE_COLUMNS = 4, 8  # register tiles down and across a strip
SWEEP_TERMS, SHARED_SWEEP_TERMS = 8, 16  # added in each sweep over a strip, and where rows share loads
MAX_UNROLLED_OPERATIONS, MAX_UNROLLED_TERMS = 200, 16  # of a window, and along one of its axes

# Measured on a Zen 5: rows of 8- and 16-bit elements, which take several instructions for each load.
NARROW_STREAMS, MAX_LINE_STEPS = 4, 4  # rows that are read at once; steps along them that are unrolled
LEAST_UNPACKED_ROWS = 48  # with fewer, 8-bit weights are best converted again for each tile
LEAST_STREAMED_BYTES = 256 * KIB  # from which each of those rows is in a part of the matrix of its own

# By hand: the tiles of fused stages.
TILE_COLUMNS, LEAST_TILE_COLUMNS, COLUMN_MULTIPLE = 1024, 32, 16
WHOLE_ROW_COLUMNS = 4096  # where rows are best left uncut
LEAST_TILE_POINTS = 2048  # short rows go several at a time, so that their chains of operations overlap
HALO_TILE_KIB, HALO_ROW_CACHE_SHARE = 192, 1 / 16  # where tiles overlap; of the second cache, for one row of those
NARROW_COLUMNS, CHEAP_REDUNDANCY = 128, 1.2  # stencils over long rows get the smallest tile that overlaps no more
MAX_BAND_ROWS, BAND_START_ROWS = 96, 2  # in a tile with contractions; what starting one costs, as rows

# Found by the tuner.
STENCIL_ROWS, MAX_STENCIL_OPERATIONS = 4, 32  # advance together, for 1.1 to 1.2 times the speed
SMALL_WINDOW_TERMS, SMALL_WINDOW_ROWS, SMALL_WINDOW_VECTORS = 9, 2, 4  # a depthwise convolution gains a quarter

# Measured on a Zen 5: streams.
STREAM_TERMS = 64  # in a tile, whose scores and weights then stay in the first cache beside the queries and the sums
STREAM_TILE_ROWS, MAX_STREAM_TILE_ROWS = 4, 8  # of a register tile; they divide the usual numbers of features
NARROW_BLOCK_VECTORS = 0.5  # what a block of rows costs besides its own vectors
MAX_SHARING_ROWS = 32  # in a task whose lanes run along the terms
MAX_QUEUED_CORES = 8  # that a queue of unequal tasks keeps evenly busy; a guess
LEAST_PIECE_TILES = 4  # where cores share the terms
MAX_OPERAND_STEP_BYTES = 512  # between the terms of an operand that is read where it lies
