"""What the rules for loops assume. The numbers for a host were set by hand on two cores, and the rest are guesses."""

# In points of work, such as one addition of one element. So few are done before other threads could be told of them.
ONE_THREAD_POINTS = {"host": 2**16, "driver": 2**18, "gpu": 2**8}
UNEVEN_PASSES_FACTOR = 4  # the longest pass may have so many times that
OPERATIONS_PER_POINT = 4  # more arithmetic than this counts as another point
PRODUCTS_PER_POINT = 16  # in a contraction, whose operands stay in registers
TYPICAL_PASSES = 64  # of a loop that data ends
MAX_REPEATED_OPERATIONS = 2  # for each element, of a stage that is computed again in each pass

PASSES_PER_CORE = {False: 2, True: 256}  # that keep a processor's core busy, and a GPU's
PASSES_PER_BLOCK = 128
MASKED_VECTORS = 2  # of float64, whose lanes go round a `while` together; they hide each other's latency
TASKS_OF_PASSES = 64  # for a CPU's driver, which hands them out as cores come free
