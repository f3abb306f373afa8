"""What the rules for all devices assume of costs. Every number here is a guess, and none was measured."""

# In simple operations, such as an addition. Affine addresses and loads are free.
DIVISION_OPERATIONS = 6  # or a square root
MATH_FUNCTION_OPERATIONS = 14
EXTERN_CALL_OPERATIONS = 20
GATHER_OPERATIONS = 4  # for each index that comes from data
CLAMP_OPERATIONS = 2  # of an index
STORING_OPERATIONS = 6  # to store an element, and load it again

TYPICAL_SIZE = 512  # elements, for a symbolic size that nothing is known of
TYPICAL_DATA_SIZE = 64  # elements, for an extent that depends on data
LEAST_REUSE = 2  # uses of each element of both operands, for a reduction to be a contraction
MAIN_READ_SHARE = 1 / 4  # a smaller read, beside the output or the largest read, does not decide the order of loops

# Redundancy is the points that overlapping tiles compute, over those of the unfused stages.
LEAST_REDUNDANCY_SAVED = 0.01  # by doubling a tile
FUSION_MARGIN = 2  # bytes that fusing a contraction must save, for each that it reads again

# By hand: dot instructions.
LEAST_WORD_REUSE = 8  # results that each element of a factor has a part in, for packing it at every call to pay
LEAST_WORD_FULLNESS = 0.6  # the share of an axis's words that is not padding
MAX_STORED_FACTOR = 2  # elements of a bfloat16 factor that is packed, for each of the inputs and outputs
LARGE_SIZE = 2**16  # elements, for a symbolic size in that comparison
COLUMN_SUMS_SLOWDOWN = 2  # summing a factor down its columns, beside along its rows

# By hand: streams.
LEAST_STREAMED_SCORES = 2**12  # fewer stay in the first cache anyway
LEAST_SKIPPED_TERMS = 256  # with fewer, the kernels that test masks and values cost more than skipping saves
MAX_STREAM_TERMS = 256  # in the largest tile
MAX_TILE_OPERAND_OPERATIONS = 2  # in a stage that every tile computes again, as it does a scaling or a cast

# By hand: short axes, and broadcasts that are reduced again.
MAX_SHORT_AXIS, MAX_SHORT_ROW = 27, 9  # positions that are unrolled; side by side, as many as are cheap to pick apart
MAX_COORDINATES = 4  # an axis that is too short for any vector, tile or matrix instruction
LEAST_LONG_AXIS = 64  # elements that are left for vectors and threads
MAX_WRITTEN_TERMS, MAX_MERGED = 128, 12  # of the results that share them; partial results in registers at once
LEAST_BROADCAST, LEAST_BROADCAST_ELEMENTS = 4, 2**12  # elements for each of its largest source, and in all
FAR_BYTE_OPERATIONS = 4  # to write a byte beyond a core's own cache, and read it again
LEAST_STORED_SCALAR = 40  # operations; compilers lift fewer out of loops themselves
LEAST_HUGE_ELEMENTS = 2**27  # of a product that is only reduced
ROW_PIECE, GPU_ROW_PIECE = 1024, 256  # of its rows, in one tile

# By hand: products that are computed again in tiles.
LEAST_RECOMPUTED_BYTES, LEAST_GROWTH = 2**25, 4  # of such a product; its elements, for each of its operands'
MAX_QUICK_DEPTH, LEAST_QUICK_SIDE = 128, 512  # a CPU makes such tiles again faster than it stores and reads them
CPU_TILE_ROWS, CPU_TILE_COLUMNS = 128, 128  # of a tile, which then stays in the second cache with its operands
