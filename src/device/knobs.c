#include "device/knobs.h"

#include "device/gpu.h"

#include <string.h>

static bool is_cpu(const Device *device) {
    return !device->gpu;
}

static bool is_gpu(const Device *device) {
    return device->gpu;
}

static bool limits_waves(const Device *device) {
    return device->gpu && device->gpu->most_waves_per_eu;
}

static bool has_mfma(const Device *device) {
    for (int i = 0; device->gpu && i < device->gpu->matrix_instruction_count; i++)
        if (device->gpu->matrix_instructions[i].layout == MATRIX_MFMA)
            return true;
    return false;
}

#define AMOUNTS(...) \
    COUNT_OF(((int[]){__VA_ARGS__})), {__VA_ARGS__}, { \
        NULL \
    }
#define WORDS(...) \
    COUNT_OF(((const char *[]){__VA_ARGS__})), {0, 1, 2}, { \
        __VA_ARGS__ \
    }

// clang-format off
static const struct {
    bool (*applies)(const Device *device);
    KnobRow row;
} table[] = {
    {is_cpu, {KNOB_ALGORITHM, "algorithm", "of a 3x3 convolution",
              WORDS("direct", "winograd2", "winograd4")}},
    {is_cpu, {KNOB_PANEL_VECTORS, "panel_vectors", "width of a contraction's register tile",
              AMOUNTS(1, 2, 3, 4, 5)}},
    {is_cpu, {KNOB_TILE_ROWS, "tile_rows", "most rows of a register tile",
              AMOUNTS(1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14)}},
    {is_cpu, {KNOB_TILE_VECTORS, "tile_vectors", "width of other kernels' tiles",
              AMOUNTS(1, 2, 3, 4)}},
    {is_cpu, {KNOB_ROW_BLOCK, "row_block", "most tiles of rows that stay in cache together",
              AMOUNTS(1, 2, 4, 8, 16, 32, 64, 128, 256, 1024)}},
    {is_cpu, {KNOB_LOOP_ORDER, "loop_order", "the outer loop within a block",
              WORDS("panels", "rows")}},
    {is_cpu, {KNOB_THREAD_SPLIT, "thread_split", "what the threads share out",
              WORDS("rows", "columns", "none")}},
    {is_cpu, {KNOB_PREFETCH, "prefetch", "what a tile fetches for a later one",
              WORDS("none", "panels", "rows")}},
    {limits_waves, {KNOB_WAVES_PER_EU, "waves_per_eu",
                    "fewest waves that must fit on a SIMD unit; 0 for no limit",
                    AMOUNTS(0, 1, 2, 3, 4, 6, 8, 12, 16)}},
    {has_mfma, {KNOB_MATRIX_INSTR_NONKDIM, "matrix_instr_nonkdim",
                "rows and columns of the MFMA instruction", AMOUNTS(16, 32)}},
    {has_mfma, {KNOB_KPACK, "kpack", "MFMA instructions that one read of LDS feeds", AMOUNTS(1, 2)}},
    {is_gpu, {KNOB_BLOCK_ROWS, "block_rows", "rows of a block's tile", AMOUNTS(16, 32, 64, 128, 256)}},
    {is_gpu, {KNOB_BLOCK_COLUMNS, "block_columns", "columns of a block's tile",
              AMOUNTS(16, 32, 64, 128, 256)}},
    {is_gpu, {KNOB_BLOCK_DEPTH, "block_depth", "depth of a block's tile",
              AMOUNTS(8, 16, 32, 64, 128, 256)}},
    {is_gpu, {KNOB_WAVES, "waves", "waves in a block, of 32 threads where there are no waves",
              AMOUNTS(1, 2, 4, 8, 16)}},
    {is_gpu, {KNOB_STAGES, "stages", "tiles in shared memory at once",
              AMOUNTS(1, 2, 3, 4, 5, 6, 8)}},
    {is_gpu, {KNOB_VECTOR_WIDTH, "vector_width", "most elements in an access to global memory",
              AMOUNTS(1, 2, 4, 8, 16)}},
    {is_gpu, {KNOB_SPLIT_K, "split_k", "blocks that share each sum",
              AMOUNTS(1, 2, 3, 4, 6, 8, 16, 32, 64)}},
    {is_gpu, {KNOB_GROUP_SIZE, "team", "threads that share a row's reduction",
              AMOUNTS(1, 2, 4, 8, 16, 32, 64, 128, 256)}},
};
// clang-format on

KnobRows device_knobs(Arena *arena, const Device *device) {
    KnobRows rows = {0};
    for (int i = 0; i < COUNT_OF(table); i++) {
        KnobRow row = table[i].row;
        if (!table[i].applies(device))
            continue;
        while (row.knob == KNOB_WAVES_PER_EU &&
               row.values[row.count - 1] > device->gpu->most_waves_per_eu)
            row.count--;
        PUSH(arena, rows, row);
    }
    return rows;
}

void knob_value_print(Text *text, const KnobRow *row, int value) {
    if (row->words[0])
        text_add(text, "%s", row->words[value]);
    else
        text_add(text, "%d", value);
}

char *setting_describe(Arena *arena, const KnobRows *rows, const Setting *setting) {
    Text text = text_start(arena);
    FOR_EACH (row, *rows) {
        if (!setting_has(setting, row->knob))
            continue;
        text_add(&text, "%s%s=", text.length ? "," : "", row->name);
        knob_value_print(&text, row, setting->values[row->knob]);
    }
    text_add(&text, "%s", text.length ? "" : "-");
    return text.chars;
}

static bool parse_one(Arena *arena, const KnobRows *rows, const char *pair, Setting *setting) {
    FOR_EACH (row, *rows) {
        for (int i = 0; i < row->count && string_starts_with(pair, row->name); i++) {
            Text spelled = text_start(arena);
            text_add(&spelled, "%s=", row->name);
            knob_value_print(&spelled, row, row->values[i]);
            if (string_equal(pair, spelled.chars)) {
                setting_put(setting, row->knob, row->values[i]);
                return true;
            }
        }
    }
    return false;
}

bool setting_parse(Arena *arena, const KnobRows *rows, const char *text, Setting *setting) {
    *setting = (Setting){0};
    for (char *rest = string_equal(text, "-") ? NULL : string_copy(arena, text); rest;)
        if (!parse_one(arena, rows, strsep(&rest, ","), setting))
            return false;
    return true;
}
