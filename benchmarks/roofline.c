/* What a CPU can do at best. Each function keeps every core busy, and gives the operations or bytes that it got through.
   The compiler is told BYTES, the width of a vector register. */

#include <omp.h>
#include <stddef.h>
#include <string.h>

typedef float vector __attribute__((vector_size(BYTES), aligned(4)));

/* Enough independent sums to cover an instruction's latency, and few enough to stay in 16 registers. */
enum { CHAINS = 12, LANES = BYTES / sizeof(float) };

static volatile float sink;

static void keep(const vector *sums, int count) {
    vector total = {0};
    for (int k = 0; k < count; k++) total += sums[k];
    for (int lane = 0; lane < LANES; lane++) sink = total[lane];
}

double multiply_add(size_t repeats) {
    double operations = 0;
#pragma omp parallel reduction(+ : operations)
    {
        vector sums[CHAINS], half = (vector){0} + 0.5f;
        for (int k = 0; k < CHAINS; k++) sums[k] = half + (float)(k + repeats);
        for (size_t repeat = 0; repeat < repeats; repeat++) {
#pragma GCC unroll 16
            for (int k = 0; k < CHAINS; k++) sums[k] = sums[k] * half + half;
        }
        keep(sums, CHAINS);
        operations += 2.0 * LANES * CHAINS * repeats;
    }
    return operations;
}

/* Several streams at once hide more of memory's latency than one does. */
static inline void read_streams(const vector *from, size_t count, size_t streams, vector *sums) {
    const size_t length = count / streams, step = 8 / streams;
    for (size_t i = 0; i < length; i += step) {
#pragma GCC unroll 8
        for (size_t k = 0; k < 8; k++) sums[k] += from[k / step * length + i + k % step];
    }
}

enum way { READ, READ_STREAMS, COPY, LIBRARY_COPY };

/* Each core has its own part of the data. A copy goes from the first half of that to the second. */
double stream(char *data, size_t bytes, size_t repeats, enum way way) {
    double moved = 0;
#pragma omp parallel reduction(+ : moved)
    {
        const size_t count = bytes / omp_get_num_threads() / BYTES / 16 * 16, half = count / 2;
        vector *part = (vector *)data + omp_get_thread_num() * count, sums[8] = {0};
        for (size_t repeat = 0; repeat < repeats; repeat++) {
            if (way == READ) read_streams(part, count, 1, sums);
            if (way == READ_STREAMS) read_streams(part, count, 4, sums);
            /* The sum keeps the compiler from calling memcpy. */
            for (size_t i = 0; way == COPY && i < half; i++) part[half + i] = part[i] + 1.0f;
            if (way == LIBRARY_COPY) memcpy(part + half, part, half * BYTES);
            __asm__ volatile("" ::: "memory");
        }
        keep(sums, 8);
        moved += (double)count * BYTES * repeats;
    }
    return moved;
}
