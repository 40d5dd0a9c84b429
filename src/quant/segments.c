#include "quant/segments.h"

#include "graph/counts.h"
#include "graph/rewrite.h"
#include "quant/statistics.h"

#include <math.h>
#include <string.h>

/* A segment's input cannot have a size that the segment must first find. */
static bool can_be_kept(const Node *node) {
    return node->op != OP_count && !is_sized_by_data(node);
}

static bool *find_costly(Arena *arena, const Graph *graph, const bool *live) {
    bool *varies = NEW_ARRAY(arena, bool, graph->nodes.count),
         *is_costly = NEW_ARRAY(arena, bool, graph->nodes.count);
    FOR_EACH (item, graph->nodes) {
        const Node *node = *item;
        varies[node->id] = node->op == OP_input || (live[node->id] && reads_any(node, varies));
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
static int *find_last_users(Arena *arena, const Graph *graph) {
    const bool *live = graph_live_nodes(arena, graph), *is_costly = find_costly(arena, graph, live);
    int *last_users = NEW_ARRAY(arena, int, graph->nodes.count);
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

/* For each id, how many elements a cut just before it would have to keep. */
static double *measure_cuts(Arena *arena, const Graph *graph) {
    const int *last_users = find_last_users(arena, graph);
    double *kept = NEW_ARRAY(arena, double, graph->nodes.count + 1);
    for (int id = 0; id < graph->nodes.count; id++) {
        double elements = (double)expr_hint(shape_count(&graph->nodes.items[id]->type.shape));
        if (last_users[id] > id) {
            kept[id + 1] += elements;
            kept[last_users[id] + 1] -= elements;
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

NodeIds segment_ends(Arena *arena, const Probe *probe) {
    Arena *scratch = arena_create(arena);
    const Graph *graph = probe->graph;
    const double *kept = measure_cuts(scratch, graph);
    const int64_t *bytes = readings_passing_bytes(scratch, probe->readings, graph->nodes.count);
    NodeIds ends = {0};
    int64_t held = 0;
    /* A cut through such a branch would compute what it keeps even where it is not taken. */
    int end = graph_waives_guards(graph) ? 0 : graph->nodes.count;
    for (int id = 0, best = 0; id < end; id++) {
        if (held && (!best || kept[id] <= kept[best]))
            best = id;
        if (held && bytes[id] && held + bytes[id] > SEGMENT_BYTES && isfinite(kept[best])) {
            PUSH(arena, ends, best);
            id = best - 1;
            held = best = 0;
        } else {
            held += bytes[id];
        }
    }
    PUSH(arena, ends, graph->nodes.count);
    arena_free(scratch);
    return ends;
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

static bool lies_between(const Node *node, int first, int end) {
    return node->id >= first && node->id < end;
}

Segment segment_between(Arena *arena, const Probe *probe, int first, int end) {
    const Graph *whole = probe->graph;
    const int *last_users = find_last_users(arena, whole);
    Graph part = *whole;
    part.arena = arena;
    part.tracked.count = part.input_updates.count = part.assertions.count = 0;
    memset(&part.outputs, 0, sizeof part.outputs);
    memset(&part.updates, 0, sizeof part.updates);
    int *qparams = NEW_ARRAY(arena, int, probe->count);
    for (int i = 0; i < probe->count; i++) {
        if (!lies_between(whole->outputs.items[i].node, first, end))
            continue;
        qparams[part.outputs.count] = probe->qparams[i];
        PUSH(arena, part.outputs, whole->outputs.items[i]);
    }
    Segment segment = {.probe = {NULL, part.outputs.count, qparams,
                                 readings_between(arena, probe->readings, first, end)}};
    readings_expose(segment.probe.readings, &part);
    FOR_EACH (update, whole->updates) /* or else a cache would count as frozen, and be read whole */
        if (lies_between(update->value, first, end))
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
    segment.probe.graph = graph_rewrite(&part, take_earlier, is_taken);
    return segment;
}
