/* Runs the model once, on inputs of the example's shapes. Build it with `make example`.
 *
 * Usage: ./example [FILE...]
 * Each file holds one input's elements, as NumPy's tofile writes them; without files the inputs are
 * zeros. It prints the first elements of each float32 output. */
#include "model.h"

#include <stdio.h>
#include <stdlib.h>

static size_t count_elements(const model_port *port, const int64_t *shape) {
    size_t count = 1;
    for (int axis = 0; axis < port->ndim; axis++)
        count *= (size_t)shape[axis];
    return count;
}

static void *allocate(const model_port *port) {
    void *array =
        calloc(count_elements(port, port->example_shape) + 1, (size_t)port->element_bytes);
    if (!array) {
        fprintf(stderr, "out of memory\n");
        exit(1);
    }
    return array;
}

static void read_array(const char *path, const model_port *port, void *array) {
    FILE *file = fopen(path, "rb");
    size_t count = count_elements(port, port->example_shape);
    if (!file || fread(array, (size_t)port->element_bytes, count + 1, file) != count) {
        fprintf(stderr, "%s: cannot read exactly %zu elements of %s\n", path, count, port->dtype);
        exit(1);
    }
    fclose(file);
}

static void print_array(const model_port *port, const int64_t *shape, const void *array) {
    size_t count = count_elements(port, shape);
    printf("%s: %zu elements of %s", port->name, count, port->dtype);
    int is_float32 = port->dtype[0] == 'f' && port->element_bytes == 4;
    for (size_t i = 0; is_float32 && i < count && i < 8; i++)
        printf("%s %g", i ? "" : ":", ((const float *)array)[i]);
    printf("\n");
}

static void check(model_status status) {
    if (status != MODEL_OK) {
        fprintf(stderr, "%s\n", model_last_error());
        exit(1);
    }
}

int main(int argc, char **argv) {
    if (argc != 1 && argc != 1 + MODEL_INPUT_COUNT) {
        fprintf(stderr, "give a file for each of the %d inputs, or none\n", MODEL_INPUT_COUNT);
        return 2;
    }
    model_program *program;
    model_instance *instance;
    check(model_program_create(NULL, &program));
    check(model_instance_create(program, &instance));

    /* For other sizes of dynamic dimensions, call model_instance_bind here, and size the outputs by
     * model_instance_output_shape. */
    void *inputs[MODEL_INPUT_COUNT + 1] = {NULL}, *outputs[MODEL_OUTPUT_COUNT + 1] = {NULL};
    for (int i = 0; model_input(i); i++) {
        inputs[i] = allocate(model_input(i));
        if (argc > 1)
            read_array(argv[1 + i], model_input(i), inputs[i]);
    }
    for (int i = 0; model_output(i); i++)
        outputs[i] = allocate(model_output(i));

    check(model_instance_run(instance, (const void *const *)inputs, outputs));

    printf("ran as %s\n", model_program_target(program));
    for (int i = 0; outputs[i]; i++) {
        print_array(model_output(i), model_instance_result_shape(instance, i), outputs[i]);
        free(outputs[i]);
    }
    for (int i = 0; inputs[i]; i++)
        free(inputs[i]);
    model_instance_free(instance);
    model_program_free(program);
    return 0;
}
