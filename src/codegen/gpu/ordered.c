/* The kernels in which order matters: scatters, scans and sorts. None uses atomic operations, so
 * each gives the same bits in every run. */
#include "codegen/gpu/writer.h"

/* Each split reads all the indices in order, and makes the updates whose place falls to it. */
void gpu_write_scatter(Writer *w) {
    const Kernel *kernel = w->kernel;
    const Access *target = &kernel->stores.items[0]->access;
    Variables items = gpu_items(kernel);
    Strand item = gpu_deal(w, items, gpu_run_width(kernel, items, w->schedule->vector));
    gpu_open_active(w, NULL);
    Strand update = gpu_open_runs(w, item, kernel->axes & ~items, 1, "0", 1);
    bool splits = w->schedule->splits > 1, by_lane = false;
    for (int i = 0; i < target->lookup_count && splits && items; i++)
        by_lane |= (target->lookups[i]->variables & VARIABLE(innermost_of(items))) != 0;
    int width = by_lane ? 1 : update.width;
    for (int lane = 0; lane < update.width; lane += width) {
        const char *place = "0";
        for (int i = 0; i < target->lookup_count; i++)
            place = string_format(w->arena, "(%s) * 31u + (u32)%s", place,
                                  gpu_value(w, target->lookups[i], update, lane));
        if (splits)
            scope_open(w->coder, 0, "if ((%s) %% %du == i%d) {", place, w->schedule->splits,
                       GPU_SPLIT);
        gpu_store(w, (Strand){&update.points[lane], width});
        gpu_close(w, splits);
    }
    gpu_close(w, 2);
}

/* Each of a team's threads has one stretch of the row. */
static void scan_stretch(Writer *w, Strand row, Total total, bool stores) {
    const Formula *running = w->kernel->stores.items[0]->value;
    Expr length = kernel_count(w->kernel, running->over);
    Expr stretch = expr_ceil_div(length, fixed(w->schedule->team));
    gpu_open_active(w, NULL);
    gpu_open_loop(w, "step", "0", 1, stretch, w->kernel->formulas.count);
    w->coder->scope->defines |= running->over;
    Expr at = gpu_define_index(w, GPU_DEPTH, length, "member * (%s) + step", gpu_spell(w, stretch));
    emit(w->coder, "if (i%d >= %s) continue;", GPU_DEPTH, gpu_spell(w, length));
    Strand element = gpu_place(w, row, running->over, at, 1);
    gpu_accumulate(w, running, total, element, 0);
    if (stores) {
        gpu_set_value(w, running, element.points, total.name);
        gpu_store(w, element);
    }
    gpu_close(w, 2);
}

void gpu_write_scan(Writer *w) {
    const GpuSchedule *schedule = w->schedule;
    const Formula *running = w->kernel->stores.items[0]->value;
    Strand row = gpu_deal(w, w->kernel->axes, 1);
    Total total = gpu_start_total(w, running);
    if (schedule->team > 1) {
        const char *type = register_type(total.dtype);
        Total own = gpu_start_total(w, running);
        scan_stretch(w, row, own, false);
        emit(w->coder, "LOCAL %s *stretches = (LOCAL %s *)(shared + %d) + team * %d;", type, type,
             gpu_take_shared(w, schedule->threads * dtype_info[total.dtype].bytes), schedule->team);
        emit(w->coder, "stretches[member] = %s;", own.name);
        emit(w->coder, "sync_block();");
        scope_open(w->coder, 0, "for (int other = 0; other < member; other++) {");
        emit(w->coder, "%s = %s;", total.name,
             gpu_combine(w, total.op, total.dtype, total.name, "stretches[other]"));
        scope_close(w->coder);
    }
    scan_stretch(w, row, total, true);
}

/* A bitonic network in which every comparison has the same direction, so the row may have any
 * length. Ties go by position, which makes it stable. */
void gpu_write_sort(Writer *w) {
    Coder *coder = w->coder;
    const Store *store = w->kernel->stores.items[0];
    const Access *keys = &store->value->access;
    const char *type = register_type(keys->buffer->dtype);
    const Point *row = gpu_deal(w, w->kernel->axes, 1).points;
    int team = w->schedule->team;
    emit(coder, "const idx length = %s, own = active ? length : 0;",
         gpu_spell(w, w->kernel->length));
    emit(coder, "GLOBAL const %s *keys = %s + (active ? %s : 0);", type,
         gpu_buffer_name(w, keys->buffer), gpu_spell(w, gpu_offset(keys, row)));
    emit(coder, "GLOBAL i64 *order = %s + (active ? %s : 0);",
         gpu_buffer_name(w, store->access.buffer), gpu_spell(w, gpu_offset(&store->access, row)));
    emit(coder, "for (idx i = member; i < own; i += %d) order[i] = i;", team);
    scope_open(coder, 0, "for (idx sorted = 1; sorted < length; sorted *= 2) {");
    scope_open(coder, 0, "for (idx apart = sorted; apart > 0; apart /= 2) {");
    emit(coder, "sync_block();");
    scope_open(coder, 0, "for (idx i = member; i < own; i += %d) {", team);
    emit(coder, "const idx j = i ^ (apart == sorted ? 2 * sorted - 1 : apart);");
    emit(coder, "if (j < i || j >= own) continue;");
    emit(coder, "const i64 early = order[i], late = order[j];");
    emit(coder, "const %s %s = keys[early], %s = keys[late];", type,
         w->kernel->descending ? "b" : "a", w->kernel->descending ? "a" : "b");
    emit(coder, "const int ties = a == b || (a != a && b != b);");
    emit(coder, "if (ties ? late < early : b < a || a != a) order[i] = late, order[j] = early;");
    gpu_close(w, 3);
}
