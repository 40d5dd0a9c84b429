/* Running totals, and how a team's threads join theirs. */
#include "codegen/gpu/writer.h"

#include "base/integer.h"

/* In one round through shared memory a thread reads so many others' totals, and so many bytes are
 * in passage at once. */
enum { MOST_GATHERED = 8, MOST_PASSING_BYTES = 16 << 10 };

Total gpu_start_total(Writer *w, const Formula *reduction) {
    const char *identity = gpu_constant(w, reduction->dtype, reduction_identity(reduction));
    return (Total){define(w->coder, reduction->dtype, false, "%s", identity).name, reduction->op,
                   reduction->dtype};
}

static void add_to(Writer *w, Total total, const char *term) {
    emit(w->coder, "%s = %s;", total.name, gpu_combine(w, total.op, total.dtype, total.name, term));
}

void gpu_accumulate(Writer *w, const Formula *reduction, Total total, Strand strand, int lane) {
    const char *term = gpu_value(w, reduction->operands[0], strand, lane);
    if (reduction->kind != FORMULA_PRODUCT) {
        add_to(w, total, term);
        return;
    }
    const char *factor = gpu_value(w, reduction->operands[1], strand, lane);
    emit(w->coder, "%s = %s;", total.name,
         gpu_multiply_add(w, total.dtype, term, factor, total.name));
}

static void fold_in_wave(Writer *w, const Total *totals, int count, int first, int end) {
    scope_open(w->coder, 0, "UNROLL for (int mask = %d; mask < %d; mask *= 2) {", first, end);
    for (int i = 0; i < count; i++)
        add_to(w, totals[i],
               define(w->coder, totals[i].dtype, false, "exchange_%s(%s, mask)",
                      register_type(totals[i].dtype), totals[i].name)
                   .name);
    scope_close(w->coder);
}

/* All read in the same order, and so get the same bits. Returns how many totals it did. */
static int fold_in_block(Writer *w, const Total *totals, int count, int stride, int gathered) {
    Coder *coder = w->coder;
    int start = w->shared_used, done = 0;
    scope_open(coder, 0, "{");
    for (; done < count && w->shared_used - start < MOST_PASSING_BYTES; done++) {
        const char *type = register_type(totals[done].dtype);
        int bytes = w->schedule->threads * dtype_info[totals[done].dtype].bytes;
        emit(coder, "LOCAL %s *slots%d = (LOCAL %s *)(shared + %d);", type, done, type,
             gpu_take_shared(w, bytes));
        emit(coder, "slots%d[thread] = %s;", done, totals[done].name);
    }
    emit(coder, "sync_block();");
    emit(coder, "const int first = thread & ~%d;", (gathered - 1) * stride);
    for (int i = 0; i < done; i++)
        emit(coder, "%s = slots%d[first];", totals[i].name, i);
    scope_open(coder, 0, "UNROLL for (int other = 1; other < %d; other++) {", gathered);
    for (int i = 0; i < done; i++)
        add_to(w, totals[i], string_format(w->arena, "slots%d[first + other * %d]", i, stride));
    scope_close(coder);
    emit(coder, "sync_block();");
    scope_close(coder);
    w->shared_used = start;
    return done;
}

void gpu_fold(Writer *w, const Total *totals, int count, int team, int stride) {
    int end = stride * team, in_wave = (int)min_int(end, w->gpu->wave_width);
    if (stride < in_wave) {
        fold_in_wave(w, totals, count, stride, in_wave);
        stride = in_wave;
    }
    for (int gathered; stride < end; stride *= gathered) {
        gathered = (int)min_int(end / stride, MOST_GATHERED);
        for (int done = 0; done < count;)
            done += fold_in_block(w, totals + done, count - done, stride, gathered);
    }
}
