/* Takes inputs to where the kernels read them, and outputs back. Tensors in host memory share one
 * copy each way, and the fault comes back with them. */
#include "program/gpu_instance.h"

#include "base/integer.h"

#include <string.h>

/* What codegen/gpu/launch.h asks of a buffer. */
enum { KERNEL_ALIGNMENT = 16 };

static void add_ports(GpuInstance *instance, BufferKind kind) {
    const Graph *graph = instance->program->build->graph;
    bool is_input = kind == BUFFER_INPUT;
    FOR_EACH (buffer, instance->plan->lowered->buffers) {
        if ((*buffer)->kind != kind)
            continue;
        bool is_written = !is_input || graph_writes_input(graph, (*buffer)->port);
        /* After a fault the kernels go on, and would spoil such an input. */
        bool is_at_risk = is_input && is_written && instance->can_fault;
        PUSH(instance->arena, instance->ports,
             (GpuPort){*buffer, is_input, is_written,
                       .is_copied = is_at_risk || instance->is_cautious});
    }
}

void gpu_list_ports(GpuInstance *instance) {
    add_ports(instance, BUFFER_OUTPUT);
    add_ports(instance, BUFFER_INPUT);
}

static BoundPort *bound(const GpuInstance *instance, const GpuPort *port) {
    return &instance->binding->ports[port - instance->ports.items];
}

bool gpu_take_ports(GpuInstance *instance, const Tensor *inputs, const Tensor *outputs,
                    const OnDevice *on_device) {
    bool uses_host = false;
    FOR_EACH (port, instance->ports) {
        int index = port->buffer->port;
        port->data = (port->is_input ? inputs : outputs)[index].data;
        port->is_on_device =
            on_device && (port->is_input ? on_device->inputs : on_device->outputs)[index];
        if (!bound(instance, port)->bytes)
            continue;
        uses_host |= !port->is_on_device;
        port->is_copied |= !port->is_on_device || (uintptr_t)port->data % KERNEL_ALIGNMENT ||
                           (port->home && port->home != port->data);
        port->home = port->is_copied ? NULL : port->data;
    }
    return uses_host;
}

static void *home_of(const GpuInstance *instance, const GpuPort *port) {
    return bound(instance, port)->bytes ? port->home : NULL;
}

bool gpu_ports_have_moved(const GpuInstance *instance) {
    FOR_EACH (port, instance->ports)
        if (bound(instance, port)->home != home_of(instance, port))
            return true;
    return instance->binding->launches.moves != instance->moves;
}

static void lay_out_ports(GpuInstance *instance) {
    Launches *launches = &instance->binding->launches;
    launches->inputs_offset = launches->ports_bytes = DEVICE_ALIGNMENT;
    FOR_EACH (port, instance->ports) {
        BoundPort *place = bound(instance, port);
        place->home = home_of(instance, port);
        place->offset = launches->ports_bytes;
        int64_t lines = place->home ? 0 : ceil_div(place->bytes, DEVICE_ALIGNMENT);
        launches->ports_bytes = checked_add(place->offset, checked_mul(lines, DEVICE_ALIGNMENT));
        if (!port->is_input)
            launches->inputs_offset = launches->ports_bytes;
    }
}

void gpu_place_ports(GpuInstance *instance) {
    const Driver *driver = instance->driver;
    Launches *launches = &instance->binding->launches;
    lay_out_ports(instance);
    if (instance->room.bytes < launches->ports_bytes) {
        instance->moves++;
        instance->fault_is_clear = false;
        room_reserve(&instance->room, driver, instance->arena, launches->ports_bytes,
                     "holding the inputs and outputs");
    }
    launches->moves = instance->moves;
    FOR_EACH (port, instance->ports) {
        const BoundPort *place = bound(instance, port);
        DeviceBlock *own =
            instance->is_cautious
                ? device_allocate(driver, launches->arena, place->bytes, "an input or output")
                : place->home;
        instance->binding->addresses[port->buffer->id] =
            own ? (DeviceAddress){own, 0} : (DeviceAddress){instance->room.block, place->offset};
    }
}

static void reserve_staging(GpuInstance *instance, int64_t bytes) {
    const Driver *driver = instance->driver;
    if (instance->staging_bytes >= bytes)
        return;
    workspace_wait(instance->binding->workspace);
    arena_free(instance->staging_arena);
    instance->staging_arena = NULL;
    instance->staging_bytes = 0;
    instance->staging_arena = arena_create(instance->arena);
    instance->staging = driver->calls->allocate_host(driver, instance->staging_arena, bytes);
    instance->staging_bytes = bytes;
}

static bool is_moved(const GpuInstance *instance, const GpuPort *port) {
    return bound(instance, port)->bytes && port->is_copied;
}

/* Whether one copy to or from the host serves all the inputs, or all the outputs. */
static bool move_as_one(const GpuInstance *instance, bool are_inputs) {
    FOR_EACH (port, instance->ports)
        if (port->is_input == are_inputs && is_moved(instance, port) && port->is_on_device)
            return false;
    return !instance->is_cautious;
}

static DeviceAddress kernels_place(const GpuInstance *instance, const GpuPort *port) {
    return instance->binding->addresses[port->buffer->id];
}

static DeviceAddress callers_place(const GpuPort *port) {
    return (DeviceAddress){port->data, 0};
}

void gpu_send_inputs(GpuInstance *instance, Queue *queue, bool uses_host) {
    const Driver *driver = instance->driver;
    const Launches *launches = &instance->binding->launches;
    reserve_staging(instance, uses_host ? instance->room.bytes : DEVICE_ALIGNMENT);
    char *staging = instance->staging;
    if (!instance->fault_is_clear)
        driver->calls->upload(driver, queue, (DeviceAddress){instance->room.block, 0},
                              memset(staging, 0, sizeof(GpuFault)), sizeof(GpuFault));
    instance->fault_is_clear = !instance->can_fault;
    bool as_one = move_as_one(instance, true);
    FOR_EACH (port, instance->ports) {
        const BoundPort *place = bound(instance, port);
        if (!port->is_input || !is_moved(instance, port))
            continue;
        if (port->is_on_device) {
            driver->calls->copy(driver, queue, kernels_place(instance, port), callers_place(port),
                                place->bytes);
            continue;
        }
        memcpy(staging + place->offset, port->data, (size_t)place->bytes);
        if (!as_one)
            driver->calls->upload(driver, queue, kernels_place(instance, port),
                                  staging + place->offset, place->bytes);
    }
    if (as_one && uses_host)
        driver->calls->upload(
            driver, queue, (DeviceAddress){instance->room.block, launches->inputs_offset},
            staging + launches->inputs_offset, launches->ports_bytes - launches->inputs_offset);
}

static void return_on_device(const GpuInstance *instance, Queue *queue, bool are_inputs) {
    const Driver *driver = instance->driver;
    FOR_EACH (port, instance->ports)
        if (port->is_input == are_inputs && port->is_written && port->is_on_device &&
            is_moved(instance, port))
            driver->calls->copy(driver, queue, callers_place(port), kernels_place(instance, port),
                                bound(instance, port)->bytes);
}

static bool returns_to_host(const GpuInstance *instance, const GpuPort *port) {
    return port->is_written && !port->is_on_device && is_moved(instance, port);
}

static void return_to_host(GpuInstance *instance, Queue *queue) {
    const Driver *driver = instance->driver;
    char *staging = instance->staging;
    bool as_one = move_as_one(instance, false);
    driver->calls->download(driver, queue, staging, (DeviceAddress){instance->room.block, 0},
                            as_one ? instance->binding->launches.inputs_offset
                                   : (int64_t)sizeof(GpuFault));
    FOR_EACH (port, instance->ports)
        if (returns_to_host(instance, port) && (port->is_input || !as_one))
            driver->calls->download(driver, queue, staging + bound(instance, port)->offset,
                                    kernels_place(instance, port), bound(instance, port)->bytes);
    driver->calls->finish(driver, queue);
    gpu_check_fault((const GpuFault *)staging, &instance->plan->run);
    instance->fault_is_clear = true;
    FOR_EACH (port, instance->ports)
        if (returns_to_host(instance, port))
            memcpy(port->data, staging + bound(instance, port)->offset,
                   (size_t)bound(instance, port)->bytes);
}

void gpu_fetch_outputs(GpuInstance *instance, Queue *queue, bool waits) {
    return_on_device(instance, queue, false);
    if (waits)
        return_to_host(instance, queue);
    return_on_device(instance, queue, true);
}
