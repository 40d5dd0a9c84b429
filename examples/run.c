/* Runs a model on zeros, in the shapes that it was exported with, and describes the outputs.
 *
 *     cc examples/run.c -Iinclude -Lbuild -ltaper -Wl,-rpath,"$PWD/build" -o run
 *     ./run model.pt2
 */
#include <taper.h>

#include <stdio.h>
#include <stdlib.h>

static void check(taper_status status) {
    if (status != TAPER_OK) {
        fprintf(stderr, "%s\n", taper_last_error());
        exit(1);
    }
}

static void *zeros(size_t count, size_t item_bytes) {
    void *memory = calloc(count ? count : 1, item_bytes);
    if (!memory) {
        perror("calloc");
        exit(1);
    }
    return memory;
}

static size_t element_count(const DLTensor *tensor) {
    size_t count = 1;
    for (int axis = 0; axis < tensor->ndim; axis++)
        count *= (size_t)tensor->shape[axis];
    return count;
}

static void allocate(DLTensor *tensors, int count) {
    for (int i = 0; i < count; i++)
        tensors[i].data = zeros(element_count(&tensors[i]), tensors[i].dtype.bits / 8);
}

static void release(DLTensor *tensors, int count) {
    for (int i = 0; i < count; i++)
        free(tensors[i].data);
    free(tensors);
}

static void print_output(int index, const DLTensor *tensor) {
    printf("output %d: [", index);
    for (int axis = 0; axis < tensor->ndim; axis++)
        printf("%s%lld", axis ? ", " : "", (long long)tensor->shape[axis]);
    printf("]");
    if (tensor->dtype.code == kDLFloat && tensor->dtype.bits == 32)
        for (size_t i = 0; i < element_count(tensor) && i < 4; i++)
            printf(" %g", ((const float *)tensor->data)[i]);
    printf("\n");
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: %s MODEL.pt2\n", argv[0]);
        return 2;
    }
    taper_model *model;
    taper_program *program;
    taper_instance *instance;
    check(taper_model_load(argv[1], &model));
    check(taper_program_create(model, NULL, &program));
    for (int i = 0; i < taper_program_note_count(program); i++)
        fprintf(stderr, "note: %s\n", taper_program_note(program, i));
    check(taper_instance_create(program, &instance));

    int input_count = taper_model_input_count(model),
        output_count = taper_model_output_count(model);
    DLTensor *inputs = (DLTensor *)zeros((size_t)input_count, sizeof(DLTensor));
    DLTensor *outputs = (DLTensor *)zeros((size_t)output_count, sizeof(DLTensor));
    for (int i = 0; i < input_count; i++) {
        const taper_port *port = taper_model_input(model, i);
        inputs[i].device.device_type = kDLCPU;
        inputs[i].dtype = port->dtype;
        inputs[i].ndim = port->ndim;
        inputs[i].shape = (int64_t *)port->example_shape;
    }
    check(taper_instance_bind(instance, inputs, input_count, outputs, output_count));
    allocate(inputs, input_count);
    allocate(outputs, output_count);
    check(taper_instance_run(instance, inputs, input_count, outputs, output_count));
    for (int i = 0; i < output_count; i++)
        print_output(i, &outputs[i]);

    release(inputs, input_count);
    release(outputs, output_count);
    taper_instance_free(instance);
    taper_program_free(program);
    taper_model_free(model);
    return 0;
}
