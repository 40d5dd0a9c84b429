#include "codegen/gpu/knobs.h"

enum { THREADS_WITHOUT_WAVES = 32 };

GpuSchedule gpu_schedule_with(ExprPool *pool, const Device *device, const Kernel *kernel,
                              const Setting *wanted, Setting *used) {
    GpuSchedule schedule = gpu_schedule_default(pool, device, kernel);
    bool has_tiles = schedule.form != GPU_GROUPS, has_matrices = schedule.matrix_instr_nonkdim;
    const struct {
        int *field;
        Knob knob;
        bool bears;
    } links[] = {
        {&schedule.vector, KNOB_VECTOR_WIDTH, true},
        {&schedule.splits, KNOB_SPLIT_K, true},
        {&schedule.waves_per_eu, KNOB_WAVES_PER_EU, true},
        {&schedule.group_size, KNOB_GROUP_SIZE, !has_tiles},
        {&schedule.rows, KNOB_BLOCK_ROWS, has_tiles},
        {&schedule.columns, KNOB_BLOCK_COLUMNS, has_tiles},
        {&schedule.depth, KNOB_BLOCK_DEPTH, has_tiles},
        {&schedule.stages, KNOB_STAGES, has_tiles},
        {&schedule.matrix_instr_nonkdim, KNOB_MATRIX_INSTR_NONKDIM, has_matrices},
        {&schedule.kpack, KNOB_KPACK, has_matrices},
    };
    for (int i = 0; i < COUNT_OF(links); i++)
        if (links[i].bears)
            *links[i].field = setting_take(wanted, used, links[i].knob, *links[i].field);
    int width = device->gpu->wave_width > 1 ? device->gpu->wave_width : THREADS_WITHOUT_WAVES;
    int waves = setting_take(wanted, used, KNOB_WAVES, schedule.threads / width);
    if (setting_has(wanted, KNOB_WAVES))
        schedule.threads = waves * width;
    return schedule;
}
