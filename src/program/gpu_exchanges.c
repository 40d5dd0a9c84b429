/* A training step's exchanges with the other ranks, through NCCL or else through the host and MPI.
 *
 * The host starts one only when it has seen that the kernels before it met no fault, and launches
 * what follows a wait only when the exchange has ended. So no rank ever takes a step on what a
 * failed one gave, and the instance's queue never waits for another process. To keep the GPU busy,
 * an exchange is first only offered, and starts after the next kernels have been launched. */
#include "program/gpu_instance.h"

#include "device/nccl.h"
#include "graph/signature.h"

struct GpuExchange {
    GpuInstance *instance;
    const Buffer *given, *result;
    Reduction reduction;
    Tensor values;  /* that it gives, on the host; under NCCL only an idle rank has any */
    void *combined; /* on the host, unless NCCL carries it */
    GpuFault *fault;
    Event *fence; /* after the offer, and then after NCCL's work; or NULL */
};

static Ranks *ranks_of(const GpuInstance *instance) {
    return instance->program->build->options.ranks;
}

static GpuExchange *exchange_create(GpuInstance *instance, const Kernel *kernel, GpuFault *fault) {
    const Driver *driver = instance->driver;
    Arena *arena = instance->arena;
    const Node *node = kernel->subject;
    GpuExchange *exchange = NEW(arena, GpuExchange);
    *exchange = (GpuExchange){instance,
                              kernel->buffers.items[0],
                              kernel->buffers.items[1],
                              node->at->exchange == COMBINE_ADD ? REDUCE_SUM : REDUCE_MAX,
                              type_resolve(&node->type, NULL),
                              .fault = fault,
                              driver->calls->fence ? driver->calls->fence(driver, arena) : NULL};
    if (!ranks_carrier(ranks_of(instance))) {
        int64_t bytes = tensor_bytes(&exchange->values);
        exchange->values.data = driver->calls->allocate_host(driver, arena, 2 * bytes);
        exchange->combined = (char *)exchange->values.data + bytes;
    }
    return exchange;
}

void gpu_list_exchanges(GpuInstance *instance) {
    const Driver *driver = instance->driver;
    const Steps *steps = &instance->plan->run;
    instance->exchanges = NEW_ARRAY(instance->arena, GpuExchange *, steps->count);
    GpuFault *faults = driver->calls->allocate_host(driver, instance->arena,
                                                    steps->count * (int64_t)sizeof *faults);
    for (int i = 0; i < steps->count; i++) {
        const Kernel *kernel = steps->items[i].kernel;
        if (kernel->kind == KERNEL_EXCHANGE)
            instance->exchanges[i] = exchange_create(instance, kernel, &faults[i]);
        for (int j = i; kernel->kind == KERNEL_AWAIT && !instance->exchanges[i]; j--)
            if (instance->exchanges[j] && instance->exchanges[j]->given == kernel->buffers.items[0])
                instance->exchanges[i] = instance->exchanges[j];
    }
}

static DeviceAddress address_of(const GpuExchange *exchange, const Buffer *buffer) {
    return exchange->instance->binding->addresses[buffer->id];
}

static void offer(GpuExchange *exchange) {
    GpuInstance *instance = exchange->instance;
    const Driver *driver = instance->driver;
    driver->calls->download(driver, instance->queue, exchange->fault,
                            (DeviceAddress){instance->room.block, 0}, sizeof(GpuFault));
    if (exchange->combined)
        driver->calls->download(driver, instance->queue, exchange->values.data,
                                address_of(exchange, exchange->given),
                                tensor_bytes(&exchange->values));
    if (exchange->fence)
        driver->calls->mark(driver, instance->queue, exchange->fence);
    else
        driver->calls->finish(driver, instance->queue);
    PUSH(instance->arena, instance->offered, exchange);
}

static bool has_passed_fence(void *argument) {
    const GpuExchange *exchange = argument;
    const Driver *driver = exchange->instance->driver;
    const Nccl *nccl = ranks_carrier(ranks_of(exchange->instance));
    bool has_passed = !exchange->fence || driver->calls->has_passed(driver, exchange->fence);
    if (nccl) /* afterwards, since an error can also end its kernels early */
        nccl_check(nccl);
    return has_passed;
}

static void start_in_nccl(GpuExchange *exchange, const Nccl *nccl) {
    GpuInstance *instance = exchange->instance;
    const Driver *driver = instance->driver;
    Tensor *values = &exchange->values;
    DeviceAddress given = address_of(exchange, exchange->given);
    if (ranks_is_idle(ranks_of(instance))) {
        if (!values->data)
            *values = tensor_create(instance->arena, values->dtype, values->rank, values->shape);
        fill_with_identity(values, exchange->reduction);
        driver->calls->upload(driver, nccl_queue(nccl), given, values->data, tensor_bytes(values));
    }
    ranks_start_carried(ranks_of(instance));
    nccl_all_reduce(nccl, values, exchange->reduction == REDUCE_SUM, given,
                    address_of(exchange, exchange->result));
    driver->calls->mark(driver, nccl_queue(nccl), exchange->fence);
}

void gpu_start_exchanges(GpuInstance *instance) {
    Ranks *ranks = ranks_of(instance);
    FOR_EACH (item, instance->offered) {
        GpuExchange *exchange = *item;
        ranks_wait_until(ranks, has_passed_fence, exchange);
        gpu_check_fault(exchange->fault, &instance->plan->run);
        if (exchange->combined)
            ranks_start(ranks, exchange->reduction, &exchange->values, exchange->combined);
        else
            start_in_nccl(exchange, ranks_carrier(ranks));
    }
    instance->offered.count = 0;
}

static void await(GpuExchange *exchange) {
    GpuInstance *instance = exchange->instance;
    const Driver *driver = instance->driver;
    Ranks *ranks = ranks_of(instance);
    gpu_start_exchanges(instance);
    if (!exchange->combined) {
        ranks_wait_until(ranks, has_passed_fence, exchange);
        ranks_end_carried(ranks);
        return;
    }
    ranks_wait(ranks, exchange->combined);
    driver->calls->upload(driver, instance->queue, address_of(exchange, exchange->result),
                          exchange->combined, tensor_bytes(&exchange->values));
}

void gpu_call_ranks(GpuInstance *instance, int step) {
    bool starts = instance->plan->run.items[step].kernel->kind == KERNEL_EXCHANGE;
    (starts ? offer : await)(instance->exchanges[step]);
}
