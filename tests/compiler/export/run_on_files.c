/* Calls t_f(a, b, c) on three n x n matrices. Its arguments are their dtype, the bytes in an element, and n.
 * It reads a and b from stdin, and writes c to stdout. */
#include <stdio.h>
#include <stdlib.h>

#include "libt.h"

int main(int count, char **words) {
    if (count != 4) return 64;
    const int64_t n = atoi(words[3]), shape[] = {n, n};
    const size_t bytes = atoi(words[2]) * n * n;
    kg_array arrays[3];
    for (int i = 0; i < 3; i++) arrays[i] = (kg_array){malloc(bytes), atoi(words[1]), 2, shape, false};
    if (!fread(arrays[0].data, bytes, 1, stdin) || !fread(arrays[1].data, bytes, 1, stdin)) return 65;
    const int status = t_f(&arrays[0], &arrays[1], &arrays[2]);
    if (status) fputs(t_error(), stderr);
    else fwrite(arrays[2].data, bytes, 1, stdout);
    return status;
}
