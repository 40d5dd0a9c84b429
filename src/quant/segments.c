#include "quant/segments.h"

#include "base/integer.h"
#include "compile/mode.h"
#include "graph/counts.h"
#include "graph/rewrite.h"
#include "passes/fit.h"
#include "quant/statistics.h"

#include <math.h>
#include <string.h>

/* A segment has about that share of the weights. Cuts cost a little time, and a model of less than
 * those bytes is not worth it. */
enum { SHARES_OF_WEIGHTS = 8, LEAST_CUT_BYTES = 256 << 20 };
/* What state counts for at a cut, so that it is the last resort. Attention would no longer know a
 * KV cache for one, and would read all of it. */
#define STATE_BYTES 0x1p44

/* A segment's input cannot have a size that the segment must first find. */
static bool can_be_kept(const Node *node) {
    return node->op != OP_count && !is_sized_by_data(node);
}

static bool *find_varying(Arena *arena, const Graph *graph, const bool *live) {
    bool *varies = NEW_ARRAY(arena, bool, graph->nodes.count);
    FOR_EACH (node, graph->nodes)
        varies[(*node)->id] =
            (*node)->op == OP_input || (live[(*node)->id] && reads_any(*node, varies));
    return varies;
}

static bool *find_costly(Arena *arena, const Graph *graph, const bool *live) {
    const bool *varies = find_varying(arena, graph, live);
    bool *is_costly = NEW_ARRAY(arena, bool, graph->nodes.count);
    FOR_EACH (item, graph->nodes) {
        const Node *node = *item;
        /* An embedding would bring its table into every segment. */
        is_costly[node->id] =
            varies[node->id] &&
            (reads_any(node, is_costly) || op_info[node->op].policy == POLICY_NARROW ||
             (node->op == OP_gather && is_float(dtype_of(node))));
    }
    return is_costly;
}

/* For each node that is not worth computing again, the id of its last user; and else 0. What cannot
 * be kept is computed again, so its users count as those of what it reads. */
static int *find_last_users(Arena *arena, const Cuts *cuts) {
    const Graph *graph = cuts->graph;
    const bool *live = graph_live_nodes(arena, graph), *is_costly = find_costly(arena, graph, live);
    int *last_users = NEW_ARRAY(arena, int, graph->nodes.count);
    for (int i = 0; i < graph->outputs.count; i++) {
        int id = graph->outputs.items[i].node->id;
        if (cuts->due[i] > id && cuts->due[i] > last_users[id])
            last_users[id] = cuts->due[i];
    }
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = graph->nodes.items[id];
        int last = can_be_kept(node) || last_users[id] < id ? id : last_users[id];
        for (int i = 0; live[id] && i < node->input_count; i++)
            if (node->inputs[i] && last_users[node->inputs[i]->id] < last)
                last_users[node->inputs[i]->id] = last;
        for (const Node *count = NULL; live[id] && (count = next_count_read(node, count));)
            if (last_users[count->id] < last)
                last_users[count->id] = last;
        last_users[id] = is_costly[id] && can_be_kept(node) ? last_users[id] : 0;
    }
    return last_users;
}

static int64_t bytes_of(const Node *node, const int64_t *sizes) {
    Expr count = shape_count(&node->type.shape);
    return checked_mul(sizes ? expr_evaluate(count, sizes) : expr_hint(count),
                       dtype_info[dtype_of(node)].bytes);
}

/* State, before and after it is written, and views of it. */
static bool *find_state(Arena *arena, const Graph *graph) {
    bool *is_state = NEW_ARRAY(arena, bool, graph->nodes.count);
    FOR_EACH (update, graph->updates)
        is_state[update->target->id] = is_state[update->value->id] = true;
    FOR_EACH (item, graph->nodes) {
        const Node *node = *item;
        if (is_view(node->op) || node->op == OP_scatter)
            is_state[node->id] |= is_state[node->inputs[0]->id];
    }
    return is_state;
}

/* For each id, how many bytes a cut just before it would have to keep of a batch. `sizes` is NULL
 * for the example's. */
static double *measure_cuts(Arena *arena, const Cuts *cuts, const int64_t *sizes) {
    const Graph *graph = cuts->graph;
    const int *last_users = find_last_users(arena, cuts);
    const bool *is_state = find_state(arena, graph);
    double *kept = NEW_ARRAY(arena, double, graph->nodes.count + 1);
    for (int id = 0; id < graph->nodes.count; id++) {
        if (last_users[id] > id) {
            double bytes =
                is_state[id] ? STATE_BYTES : (double)bytes_of(graph->nodes.items[id], sizes);
            kept[id + 1] += bytes;
            kept[last_users[id] + 1] -= bytes;
        }
    }
    for (int id = 1; id <= graph->nodes.count; id++)
        kept[id] += kept[id - 1];
    for (int id = graph->nodes.count - 1, head = id; id >= 0; id--) { /* A loop cannot be cut. */
        const Node *node = graph->nodes.items[id];
        if (node->op == OP_final && node->inputs[0]->inputs[0]->id < head)
            head = node->inputs[0]->inputs[0]->id;
        kept[id] = id > head ? INFINITY : kept[id];
    }
    return kept;
}

/* Without ends. Each output is due as it is made, or else at the end. */
static Cuts start_cuts(Arena *arena, const Graph *graph, bool gives_early) {
    Cuts cuts = {graph, .due = NEW_ARRAY(arena, int, graph->outputs.count)};
    for (int i = 0; i < graph->outputs.count; i++)
        cuts.due[i] = gives_early ? graph->outputs.items[i].node->id : graph->nodes.count - 1;
    return cuts;
}

Cuts cuts_none(Arena *arena, const Graph *graph) {
    Cuts cuts = start_cuts(arena, graph, true);
    PUSH(arena, cuts.ends, graph->nodes.count);
    return cuts;
}

/* A segment whose nodes would hold more than `most_bytes` ends where the least must be kept. */
static void choose_ends(Arena *arena, Cuts *cuts, const double *kept, const int64_t *bytes,
                        int64_t most_bytes) {
    const Graph *graph = cuts->graph;
    int64_t held = 0;
    /* A cut through such a branch would compute what it keeps even where it is not taken. */
    int end = graph_waives_guards(graph) ? 0 : graph->nodes.count;
    for (int id = 0, best = 0; id < end; id++) {
        if (held && (!best || kept[id] <= kept[best]))
            best = id;
        if (held && bytes[id] && held + bytes[id] > most_bytes && isfinite(kept[best])) {
            PUSH(arena, cuts->ends, best);
            id = best - 1;
            held = best = 0;
        } else {
            held += bytes[id];
        }
    }
    PUSH(arena, cuts->ends, graph->nodes.count);
}

Cuts cuts_for_hessians(Arena *arena, const Probe *probe) {
    Arena *scratch = arena_create(arena);
    Cuts cuts = start_cuts(arena, probe->graph, true);
    readings_place(probe->readings, cuts.due + probe->count);
    choose_ends(arena, &cuts, measure_cuts(scratch, &cuts, NULL),
                readings_passing_bytes(scratch, probe->readings, probe->graph->nodes.count),
                SEGMENT_BYTES);
    arena_free(scratch);
    return cuts;
}

/* For each node that depends on the inputs, the bytes of the weights and state that it brings in.
 * Of a node made from several weights, the largest counts. */
static int64_t *find_weight_bytes(Arena *arena, const Graph *graph) {
    const bool *varies = find_varying(arena, graph, graph_live_nodes(arena, graph));
    int64_t *behind = NEW_ARRAY(arena, int64_t, graph->nodes.count),
            *bytes = NEW_ARRAY(arena, int64_t, graph->nodes.count);
    FOR_EACH (item, graph->nodes) {
        const Node *node = *item;
        behind[node->id] = node->op == OP_weight ? bytes_of(node, NULL) : 0;
        for (int i = 0; i < node->input_count; i++) {
            int64_t read = node->inputs[i] ? behind[node->inputs[i]->id] : 0;
            if (varies[node->id])
                bytes[node->id] = checked_add(bytes[node->id], read);
            else
                behind[node->id] = max_int(behind[node->id], read);
        }
    }
    return bytes;
}

/* A graph that selects rows or draws random numbers stays whole, so that it does so as another
 * does that it is compared with. */
Cuts cuts_for_weights(Arena *arena, const Graph *graph, Workload workload) {
    Arena *scratch = arena_create(arena);
    double total = graph_weight_bytes(scratch, graph), most = total / SHARES_OF_WEIGHTS;
    if (total < LEAST_CUT_BYTES || graph->has_counts || graph_draws(scratch, graph)) {
        arena_free(scratch);
        return cuts_none(arena, graph);
    }
    Cuts cuts = start_cuts(arena, graph, workload.gives_early);
    double *kept = measure_cuts(
        scratch, &cuts, sizes_of_inputs(scratch, graph, graph->inputs.count, workload.shapes));
    for (int id = 0; id < graph->nodes.count; id++)
        kept[id] = kept[id] * (double)workload.batches > most ? INFINITY : kept[id];
    choose_ends(arena, &cuts, kept, find_weight_bytes(scratch, graph), (int64_t)most);
    arena_free(scratch);
    return cuts;
}

static int first_of(const Cuts *cuts, int index) {
    return index ? cuts->ends.items[index - 1] : 0;
}

static bool gives(const Cuts *cuts, int index, int output) {
    return cuts->due[output] >= first_of(cuts, index) &&
           cuts->due[output] < cuts->ends.items[index];
}

/* After the last of the leader's outputs from that segment, and before the first from a later one
 * if it can; where the least must be kept. */
static int end_in_step(const Cuts *cuts, const Cuts *leader, const double *kept, int index) {
    const Graph *graph = cuts->graph;
    int last = graph->nodes.count - (leader->ends.count - 1 - index); /* so that none is empty */
    int64_t least = first_of(cuts, index) + 1, most = last;
    for (int i = 0; i < graph->outputs.count; i++) {
        if (gives(leader, index, i))
            least = max_int(least, graph->outputs.items[i].node->id + 1);
        else if (leader->due[i] >= leader->ends.items[index])
            most = min_int(most, graph->outputs.items[i].node->id);
    }
    int end = (int)min_int(least, last);
    for (int id = end; id <= last && (id <= most || isinf(kept[end])); id++)
        end = kept[id] <= kept[end] ? id : end;
    ensure(isfinite(kept[end]));
    return end;
}

Cuts cuts_in_step(Arena *arena, const Graph *graph, const Cuts *leader) {
    Arena *scratch = arena_create(arena);
    Cuts cuts = start_cuts(arena, graph, true);
    const double *kept = measure_cuts(scratch, &cuts, NULL);
    for (int index = 0; index < leader->ends.count; index++) {
        int end = index < leader->ends.count - 1 ? end_in_step(&cuts, leader, kept, index)
                                                 : graph->nodes.count;
        PUSH(arena, cuts.ends, end);
        for (int i = 0; i < graph->outputs.count; i++)
            if (gives(leader, index, i))
                cuts.due[i] = (int)min_int(max_int(cuts.due[i], first_of(&cuts, index)), end - 1);
    }
    arena_free(scratch);
    return cuts;
}

static Node *take_earlier(Rewrite *rewrite, const Node *old, Node **inputs) {
    (void)inputs;
    const bool *is_taken = rewrite->context;
    return is_taken[old->id] ? graph_add_input(rewrite->to, "activation", old->type) : NULL;
}

/* Follows what the part needs back to the cut. Nodes before it that cost little are computed again.
 */
static bool *find_taken(Arena *arena, const Graph *part, const int *last_users, int first) {
    bool *needed = NEW_ARRAY(arena, bool, part->nodes.count),
         *is_taken = NEW_ARRAY(arena, bool, part->nodes.count);
    FOR_EACH (output, part->outputs)
        needed[output->node->id] = true;
    FOR_EACH (update, part->updates)
        needed[update->value->id] = true;
    for (int id = part->nodes.count - 1; id >= 0; id--) {
        const Node *node = part->nodes.items[id];
        is_taken[id] = needed[id] && id < first && last_users[id];
        if (needed[id] && !is_taken[id])
            mark_reads(node, needed);
    }
    return is_taken;
}

Segment segment_at(Arena *arena, const Cuts *cuts, int index) {
    const Graph *whole = cuts->graph;
    int first = first_of(cuts, index), end = cuts->ends.items[index];
    Segment segment = {whole, first, .end = end};
    for (int i = 0; i < whole->outputs.count; i++)
        if (gives(cuts, index, i))
            PUSH(arena, segment.gives, i);
    if (cuts->ends.count == 1)
        return segment;
    const int *last_users = find_last_users(arena, cuts);
    Graph part = *whole;
    part.arena = arena;
    part.tracked.count = part.input_updates.count = part.assertions.count = 0;
    memset(&part.outputs, 0, sizeof part.outputs);
    memset(&part.updates, 0, sizeof part.updates);
    FOR_EACH (output, segment.gives)
        PUSH(arena, part.outputs, whole->outputs.items[*output]);
    FOR_EACH (update, whole->updates) /* or else a cache would count as frozen, and be read whole */
        if (update->value->id >= first && update->value->id < end)
            PUSH(arena, part.updates, *update);
    for (int id = first; id < end; id++) {
        if (last_users[id] < end)
            continue;
        PUSH(arena, segment.leaves, id);
        PUSH(arena, part.outputs, (Port){"activation", whole->nodes.items[id]});
    }
    bool *is_taken = find_taken(arena, &part, last_users, first);
    for (int id = 0; id < first; id++) {
        if (is_taken[id])
            PUSH(arena, segment.takes, id);
        if (last_users[id] >= first && last_users[id] < end)
            PUSH(arena, segment.spent, id);
    }
    segment.graph = graph_rewrite(&part, take_earlier, is_taken);
    return segment;
}

Probe segment_probe(Arena *arena, const Segment *segment, const Probe *whole) {
    int *qparams = NEW_ARRAY(arena, int, whole->count), count = 0;
    FOR_EACH (output, segment->gives)
        if (*output < whole->count)
            qparams[count++] = whole->qparams[*output];
    return (Probe){segment->graph, count, qparams,
                   readings_between(arena, whole->readings, segment->first, segment->end)};
}
