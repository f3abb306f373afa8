/* Calls model_run(input, output). Its arguments are the dtype, the bytes in an element, and two shapes of rank 4.
 * It reads the input from stdin, and writes the output to stdout. */
#include <stdio.h>
#include <stdlib.h>

#include "libmodel.h"

int main(int count, char **words) {
    if (count != 11) return 64;
    int64_t shapes[2][4];
    size_t bytes[2];
    kg_array arrays[2];
    for (int i = 0; i < 2; i++) {
        bytes[i] = atoi(words[2]);
        for (int axis = 0; axis < 4; axis++) bytes[i] *= shapes[i][axis] = atoi(words[3 + 4 * i + axis]);
        arrays[i] = (kg_array){malloc(bytes[i]), atoi(words[1]), 4, shapes[i], false};
    }
    if (!fread(arrays[0].data, bytes[0], 1, stdin)) return 65;
    const int status = model_run(&arrays[0], &arrays[1]);
    if (status) fputs(model_error(), stderr);
    else fwrite(arrays[1].data, bytes[1], 1, stdout);
    return status;
}
