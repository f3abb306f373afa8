"""What the GPU rules assume of a device. None of it has been timed on one: `benchmarks/sweep.py` is for that."""

# NVIDIA's figures, for its recent GPUs.
WARP, MAX_THREADS = 32, 1024  # threads
VECTOR_BYTES, SECTOR_BYTES = 16, 32  # the widest access of a thread, and the least that memory delivers
WORD_BYTES, BANK_ROW_BYTES = 4, 128  # a register or a bank of shared memory, and one word in each bank
SCHEDULERS = 4  # in a core; each runs one warp at a time
PRODUCTS_PER_CYCLE = 128  # of one core, without tensor cores

# Layouts of shared memory, in elements. They follow from the banks, and the simulator counts their conflicts.
MATRIX_ALIGNMENT, MATRIX_PADDING = 16, 8  # any eight rows of 16-bit values start in different banks
QUARTER_WARP_VALUES = 64  # of 16 bits, which it moves at once
PLAIN_PADDING = 4
LEAST_TRANSPOSED_BYTES = 64  # in a row of a tile of bytes that is loaded transposed

# All the rest are guesses. First, the count of cycles that chooses a product's tiles.
MATRIX_PRODUCTS_PER_CYCLE = 1600  # of one core, on tensor cores, of 16-bit values; twice as many of bytes
CACHE_BYTES_PER_CYCLE = 24  # from the second-level cache to one core
SHARED_LOAD_CYCLES, MATRIX_LOAD_CYCLES = 6 / 128, 1 / 128  # for each row and column of a warp's tile, in a step
EXPOSED_LOAD_SHARE = 0.4  # of the time that loads from memory take, arithmetic does not hide this much
BARRIER_CYCLES, MEMORY_LATENCY_CYCLES, LAUNCH_CYCLES = 40, 700, 4000
PIECES_SLOWDOWN = 1.2  # a second kernel and a workspace must clearly pay
OTHER_REGISTERS = 80  # of a thread, beside its sums

# Products.
TILE_SIDES = (16, 32, 64, 128, 256)  # elements
LANE_GRID, RUN = (4, 8), 4  # without tensor cores: a warp's lanes, and the neighbouring elements that each takes
STEP_DEPTHS, LEAST_STEP_DEPTH = (8, 32), 4  # terms between barriers
MATRIX_STEP_BYTES, MATRIX_STAGES = (
    128,
    (3, 4),
)  # of a row between barriers; in a pipeline of those, and of shorter steps
BLOCK_ROWS_TOGETHER = 8  # blocks that start together take so many rows of tiles, and share them in the cache
STEP_PRODUCTS = 2**17  # so many outlast the latency of the next step's loads
MAX_SUMS, MAX_STAGED, MAX_TILE_REGISTERS = 128, 32, 160  # registers of a thread: sums, loads that wait, and both
REGISTERS_PER_SUM = 512  # a block's registers, for each that a thread may keep a sum in
SUMS_LOCAL_SHARE = 1 / 4  # of a thread's local memory
LEAST_RESULTS = 48  # a smaller product would leave most of the smallest tile empty
LEAST_REUSE_OF_A_COPY, LEAST_MATRIX_BYTES = 512, 8  # uses of each element; with shorter loads, tensor cores starve
PIECES = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256, 512)  # into which the depth may be cut
SHORTEST_PIECE, LONGEST_PIECE, MAX_PARTIAL_BYTES = 256, 2**15, 2**26  # terms, and room for their results
LEAST_RUN = 8  # elements side by side that are worth following, or transposing

# Threads, and shared memory.
THREADS, SMALL_THREADS, COLUMN_THREADS = 256, 128, 512  # in a block: usually, to add pieces, and to sum columns
BUSY_THREADS_PER_CORE = 1024  # enough to hide the latency of memory
SHARED_MEMORY_SHARE = 7 / 8  # the rest is for alignment, and for reductions across threads
ALIGNMENT_BYTES, REDUCTION_BYTES = 256, 1024  # what those take at most
PADDING_GROWTH = 1.1  # of a transposed tile
SYMBOLIC_MULTIPLE = 16  # a symbolic size is hoped to be a multiple of this

# Maps and reductions.
STRIP_ROWS, MAX_SLIDING_ROWS = 4, 8  # that a thread walks down, keeping what they share; of a window that it notices
LOADS_IN_FLIGHT, MAX_UNROLLED_LOADS, MAX_UNROLLED_TERMS = 4, 8, 256  # of one thread
LOADS, FUSED_LOADS, MANY_LOADS = 8, 4, 32  # of a thread, before its sum is worth combining with others', or a launch
LEAST_SHARERS, BUSY_SHARE = 8, 1 / 4  # threads along a row: a whole sector, and this much of a busy device
LEAST_SYMBOLIC_TERMS = 256  # a symbolic count may be much larger than its estimate
SMALL_WINDOW, LARGEST_WINDOW = 16, 64  # terms that one thread always adds, and may add
LONG_ROW_LOADS = 16  # for each of the most threads, from which a row gets the largest block

# Fused stages.
SERIAL_POINTS, MAX_POINTS_ALONE = 2**18, 2**22  # one block's work in a few launches' time; while other cores idle
MAX_STORED_PRODUCT = 2**29  # elements, if it is only reduced again
RESIDENT_BYTES = 2**20  # an operand that stays in the second-level cache
MAX_REDUNDANCY, MAX_RECOMPUTED = 1.6, 16  # how often overlapping tiles, and inlining, may repeat arithmetic
RECOMPUTED_SHARE, RECOMPUTED_ROW_BYTES = 1 / 8, 8  # a larger stage is inlined: of shared memory; beside products
HALO_TILES = ((128, 32), (64, 32), (64, 16), (32, 16), (32, 8), (32, 1))  # widths and heights, from the best down
FLAT_TILES = tuple((2**power, 1) for power in range(10, 4, -1))
SMALL_HALO_TILE, SMALL_FLAT_TILE = 1024, 128  # elements; no smaller one is tried to keep more cores busy
BAND_ROWS, BAND_WARPS, SHORT_BAND_ROWS = (64, 32, 16), 4, 32  # of a block that keeps whole rows of products
SHARED_TILE_SIDES, SHARED_TILE_THREADS = (64, 32, 16), 16  # of a product that several sums share; along each side

# Streams.
STREAM_WARPS, STREAM_TERMS = (4, 2, 1), (64, 32, 16)  # of a block; of a tile
STREAM_LANES, STREAM_ROWS = 16, (8, 4, 2, 1)  # without tensor cores: the threads that share a row; a thread's rows
STREAM_COLUMNS, STREAM_DEPTHS = (256, 128, 64, 32, 16), (64, 32, 16)  # of a block; between barriers, of a deep product
SCORE_CYCLES, ROW_CYCLES = 24 / 128, 60 / 128  # for a score and its weight; for each thread's row of a tile
LEAST_STREAM_PIECES, MAX_STREAM_PIECES = 4, 128  # fewer do not pay for the kernels that merge them
STREAM_SUMS_GROWTH, PLAIN_SUMS_SHARE = 9 / 8, 5 / 9  # beside a product's registers; of those, without tensor cores
GROWING_LENGTH = 8192  # what a cache may reach, whose length alone is symbolic
