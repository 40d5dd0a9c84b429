/* The report of `taper quantize` as a page. */
#include "workflow/quant_summary.h"

#include "workflow/page.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>

/* The chart of signal-to-noise ratios, in its own units. */
enum { CHART_WIDTH = 1080, CHART_HEIGHT = 270, LEFT = 52, RIGHT = 10, TOP = 30, BOTTOM = 40 };
enum { DECIBELS_A_LINE = 10, MOST_DECIBELS = 100, MOST_NUMBERS = 30 };

/* Only for taper's own wording, whose first letter is plain. */
static const char *capitalized(Arena *arena, const char *string) {
    char *copy = string_copy(arena, string);
    copy[0] = (char)toupper((unsigned char)copy[0]);
    return escaped(arena, copy);
}

static void add_bar(Text *page, int row, const char *label, double share, const char *value) {
    enum { START = 38, LONGEST = 118, PITCH = 24 };
    double length = isfinite(share) ? LONGEST * share : 0;
    text_add(page,
             "<text y=%d>%s</text><rect class=%s x=%d y=%d width=%.1f height=16 rx=3 />"
             "<text class=value x=%.1f y=%d>%s</text>",
             row * PITCH + 15, label, row ? "after" : "before", START, row * PITCH + 3, length,
             START + length + 6, row * PITCH + 15, value);
}

/* Bars begin at zero. */
static void add_card(Text *page, const QuantSummary *summary, const Measure *measure) {
    Arena *arena = page->arena;
    const char *labels[] = {summary->before.label, summary->after.label};
    const char *name = capitalized(arena, measure->name);
    text_add(page,
             "<div class=card><h3>%s</h3><b>%s</b><svg viewBox='0 0 236 48' role=img "
             "aria-label='%s: %s %s, %s %s'>",
             name, measure->change, name, labels[0], measure->texts[0], labels[1],
             measure->texts[1]);
    double most = fmax(measure->values[0], measure->values[1]);
    for (int i = 0; i < 2; i++)
        add_bar(page, i, labels[i], measure->values[i] / most, measure->texts[i]);
    text_add(page, "</svg></div>\n");
}

static void add_summary(Text *page, const QuantSummary *summary) {
    Arena *arena = page->arena;
    text_add(page, "<div class=cards>\n");
    if (isnan(summary->after.score.accuracy) && !isnan(summary->agreement)) {
        const char *share = string_format(arena, "%.2f%%", 100 * summary->agreement);
        add_card(
            page, summary,
            &(Measure){"top class as in float", {1, summary->agreement}, {"100%", share}, share});
    }
    Measures measures = summary_measures(arena, summary);
    FOR_EACH (measure, measures)
        add_card(page, summary, measure);
    text_add(page, "</div>\n<p class=small>%s%s.", summary->data ? "Judged on " : "",
             (summary->data ? escaped : capitalized)(arena, describe_comparison(arena, summary)));
    if (!isnan(summary->agreement))
        text_add(page, " The top class is the float model's for %.2f%%.", 100 * summary->agreement);
    if (!isnan(summary->divergence))
        text_add(page, " Perplexity grows by about %.1f%%.", 100 * expm1(summary->divergence));
    else if (!isnan(summary->cosine))
        text_add(page, " The cosine with the float model's output is %.4f.", summary->cosine);
    if (!isnan(summary->snr))
        text_add(page, " The output's signal-to-noise ratio is %s.",
                 describe_decibels(arena, summary->snr));
    text_add(page, "<br>Time: %s.</p>\n", escaped(arena, describe_timing(arena, summary)));
}

typedef struct {
    int count;
    double low, high; /* decibels */
} Scales;

static Scales find_scales(const LayerRecords *layers) {
    Scales scales = {layers->count, 0, DECIBELS_A_LINE};
    FOR_EACH (layer, *layers) {
        double ratios[] = {layer->weight_snr, layer->result_snr};
        for (int i = 0; i < 2; i++) {
            double lines = fmax(fmin(ratios[i], MOST_DECIBELS), -MOST_DECIBELS) / DECIBELS_A_LINE;
            if (!isfinite(ratios[i]))
                continue;
            scales.low = fmin(scales.low, DECIBELS_A_LINE * floor(lines));
            scales.high = fmax(scales.high, DECIBELS_A_LINE * ceil(lines));
        }
    }
    return scales;
}

static double x_of(const Scales *scales, int layer) {
    return LEFT + (CHART_WIDTH - LEFT - RIGHT) * (layer + 0.5) / scales->count;
}

static double y_of(const Scales *scales, double snr) {
    double share = (scales->high - snr) / (scales->high - scales->low);
    return TOP + (CHART_HEIGHT - TOP - BOTTOM) * fmax(fmin(share, 1), 0);
}

static void add_axes(Text *page, const Scales *scales) {
    for (int snr = (int)scales->low; snr <= (int)scales->high; snr += DECIBELS_A_LINE)
        text_add(
            page,
            "<path class=grid d='M%d %.1fH%d' /><text x=%d y=%.1f text-anchor=end>%d dB</text>",
            LEFT, y_of(scales, snr), CHART_WIDTH - RIGHT, LEFT - 8, y_of(scales, snr) + 4, snr);
    int step = scales->count <= MOST_NUMBERS ? 1 : 5 * (1 + scales->count / (5 * MOST_NUMBERS));
    for (int number = step; number <= scales->count; number += step)
        text_add(page, "<text x=%.1f y=%d text-anchor=middle>%d</text>", x_of(scales, number - 1),
                 CHART_HEIGHT - BOTTOM + 17, number);
    text_add(page, "<text x=%d y=%d text-anchor=middle>Layer, numbered as in the table</text>\n",
             (LEFT + CHART_WIDTH) / 2, CHART_HEIGHT - 4);
}

static void add_mark(Text *page, bool of_weights, double x, double y, const char *title) {
    if (of_weights)
        text_add(page, "<rect class=second x=%.1f y=%.1f width=7 height=7>", x - 3.5, y - 3.5);
    else
        text_add(page, "<circle class=after cx=%.1f cy=%.1f r=4>", x, y);
    text_add(page, "<title>%s</title></%s>\n", title, of_weights ? "rect" : "circle");
}

/* Returns how many marks it made. */
static int add_series(Text *page, const QuantSummary *summary, const Scales *scales,
                      bool of_weights) {
    Arena *arena = page->arena;
    Text line = text_start(arena);
    int marks = 0;
    for (int i = 0; i < scales->count; i++) {
        const LayerRecord *layer = &summary->layers.items[i];
        double snr = of_weights ? layer->weight_snr : layer->result_snr;
        if (!isfinite(snr))
            continue;
        const char *title = string_format(arena, "%s: %s", escaped(arena, layer_name(layer)),
                                          describe_decibels(arena, snr));
        add_mark(page, of_weights, x_of(scales, i), y_of(scales, snr), title);
        text_add(&line, "%s%.1f,%.1f", marks++ ? " " : "", x_of(scales, i), y_of(scales, snr));
    }
    if (!of_weights)
        text_add(page, "<polyline points='%s' />\n", line.chars);
    return marks;
}

static void add_chart(Text *page, const QuantSummary *summary) {
    static const char *const names[] = {"Output, with the noise of earlier layers", "Weights"};
    Scales scales = find_scales(&summary->layers);
    text_add(page,
             "<section><h2>Signal-to-noise ratio</h2>\n<p>Against the same model in float%s. "
             "Higher is better: 6 dB is one bit. A sharp fall marks a costly "
             "layer.</p>\n<div class=scroll><svg viewBox='0 0 %d %d' role=img "
             "aria-label='Signal-to-noise ratio of each layer'>\n",
             summary->layer_samples
                 ? string_format(page->arena, ", on %" PRId64 " sample%s", summary->layer_samples,
                                 plural(summary->layer_samples))
                 : "",
             CHART_WIDTH, CHART_HEIGHT);
    add_axes(page, &scales);
    for (int of_weights = 1, key = LEFT + 4; of_weights >= 0; of_weights--) {
        if (!add_series(page, summary, &scales, of_weights))
            continue;
        add_mark(page, of_weights, key, 10, names[of_weights]);
        text_add(page, "<text class=value x=%d y=14>%s</text>\n", key + 10, names[of_weights]);
        key += 90;
    }
    text_add(page, "</svg></div></section>\n");
}

/* Down is better, and so is left. Both axes begin at zero. */
static void add_plans(Text *page, Attempts attempts) {
    enum { LINES = 4, ROOM = 150 }; /* that at the right is for a label */
    if (attempts.count < 2)
        return;
    Arena *arena = page->arena;
    double most_bytes = 1, most_error = 1e-3;
    FOR_EACH (attempt, attempts) {
        most_bytes = fmax(most_bytes, attempt->weight_bytes);
        most_error = fmax(most_error, fmin(pow(10, -attempt->snr / 20), 1));
    }
    double width = CHART_WIDTH - LEFT - ROOM, height = CHART_HEIGHT - TOP - BOTTOM;
    text_add(page,
             "<section><h2>Plans tried</h2>\n<p>The error of the weakest part of the outputs, "
             "against the size of the weights.</p>\n<div class=scroll><svg viewBox='0 0 %d %d' "
             "role=img aria-label='Error against size'>\n",
             CHART_WIDTH, CHART_HEIGHT);
    for (int i = 0; i <= LINES; i++) {
        double y = TOP + height - height * i / LINES;
        text_add(
            page,
            "<path class=grid d='M%d %.1fH%d' /><text x=%d y=%.1f text-anchor=end>%.3g%%</text>"
            "<text x=%.1f y=%d text-anchor=middle>%s</text>\n",
            LEFT, y, CHART_WIDTH - RIGHT, LEFT - 8, y + 4, 100 * most_error * i / LINES,
            LEFT + width * i / LINES, CHART_HEIGHT - BOTTOM + 17,
            describe_bytes(arena, (int64_t)(most_bytes * i / LINES)));
    }
    FOR_EACH (attempt, attempts) {
        double x = LEFT + width * attempt->weight_bytes / most_bytes;
        double y = TOP + height - height * fmin(pow(10, -attempt->snr / 20), 1) / most_error;
        add_mark(page, !attempt->is_chosen, x, y,
                 string_format(arena, "%d widened, %.0f%% of the work in integers: %s",
                               attempt->widened, 100 * attempt->integer_work,
                               describe_decibels(arena, attempt->snr)));
        if (attempt->is_chosen || attempt == attempts.items)
            text_add(page, "<text class=value x=%.1f y=%.1f>%s%d widened</text>\n", x + 9, y + 4,
                     attempt->is_chosen ? "Chosen: " : "", attempt->widened);
    }
    text_add(page, "</svg></div></section>\n");
}

static void add_left_out(Text *page, const QuantSummary *summary) {
    Arena *arena = page->arena;
    Text rows = text_start(arena);
    for (int i = 0; i < summary->layers.count; i++) {
        const LayerRecord *layer = &summary->layers.items[i];
        if (layer->reason || layer->widened)
            text_add(&rows, "<tr><td class=number>%d<td class=wraps>%s<td>%s<td class=wraps>%s\n",
                     i + 1, escaped(arena, layer_name(layer)), layer->kind,
                     capitalized(arena, layer->reason ? layer->reason : layer->widened));
    }
    text_add(page, "<section><h2>Left out or widened</h2>\n");
    if (rows.length)
        text_add(page,
                 "<div class=scroll><table>\n<tr><th class=number>#<th>Layer<th>Kind<th>Reason\n%s"
                 "</table></div>",
                 rows.chars);
    else
        text_add(page,
                 "<p>Nothing: no layer in the table is left in float, widened or unfolded.</p>");
    text_add(page, "</section>\n");
}

/* All the inputs' ranges are drawn to one scale, with a tick at zero. */
static void add_range(Text *page, const Coding *coding, double low, double high) {
    text_add(page, "<td>%s<td>", describe_range(page->arena, coding));
    if (!coding->bits || !(high > low))
        return;
    double unit = 90 / (high - low);
    text_add(page,
             "<svg aria-hidden=true><rect class=track y=2 width=90 height=6 />"
             "<rect class=after x=%.1f y=2 width=%.1f height=6 />"
             "<rect class=value x=%.1f width=1 height=10 /></svg>",
             (coding->low - low) * unit, fmax((coding->high - coding->low) * unit, 1),
             fmin(-low * unit, 89));
}

static void add_layers(Text *page, const QuantSummary *summary) {
    Arena *arena = page->arena;
    double low = 0, high = 0;
    FOR_EACH (layer, summary->layers) {
        low = layer->input.bits ? fmin(low, layer->input.low) : low;
        high = layer->input.bits ? fmax(high, layer->input.high) : high;
    }
    text_add(page, "<section><h2>Layers</h2>\n<div class=scroll><table>\n<tr><th class=number>#"
                   "<th>Layer<th>Computes<th>Weights<th>Their range<th class=number>Their SNR"
                   "<th>Input<th colspan=2>Its range<th class=number>Output SNR\n");
    for (int i = 0; i < summary->layers.count; i++) {
        const LayerRecord *layer = &summary->layers.items[i];
        text_add(page,
                 "<tr%s><td class=number>%d<td class=wraps>%s<td>%s<td>%s<td>%s"
                 "<td class=number>%s<td>%s",
                 layer->reason ? " class=out" : "", i + 1, escaped(arena, layer_name(layer)),
                 describe_layer(arena, layer), describe_weights(arena, layer),
                 describe_range(arena, &layer->weight), describe_decibels(arena, layer->weight_snr),
                 describe_input(arena, &layer->input));
        add_range(page, &layer->input, low, high);
        text_add(page, "<td class=number>%s\n", describe_decibels(arena, layer->result_snr));
    }
    text_add(page, "</table></div></section>\n");
}

Text summary_page(Arena *arena, const QuantSummary *summary) {
    const Job *job = summary->job;
    Text page =
        page_start(arena, string_format(arena, "%s in %s", escaped(arena, file_name(job->path)),
                                        summary->after.label));
    text_add(&page, "<p>%s.</p>\n", capitalized(arena, describe_method(arena, summary)));
    if (summary->warning)
        text_add(&page, "<section class=warning>%s.</section>\n",
                 capitalized(arena, summary->warning));
    add_summary(&page, summary);
    page_add_curves(&page, summary->training);
    add_plans(&page, summary->attempts);
    add_chart(&page, summary);
    add_left_out(&page, summary);
    add_layers(&page, summary);
    page_end(&page, job->options.output);
    return page;
}
