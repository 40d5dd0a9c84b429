/* The report of `taper quantize` as a table and as JSON. */
#include "workflow/quant_summary.h"

#include <inttypes.h>
#include <math.h>

const char *layer_name(const LayerRecord *layer) {
    return layer->name[0] ? layer->name : "(the model)";
}

const char *describe_layer(Arena *arena, const LayerRecord *layer) {
    return string_format(arena, "%s%s%s", layer->kind, layer->fused[0] ? "+" : "", layer->fused);
}

static const char *describe_coding(Arena *arena, const Coding *coding) {
    if (!coding->bits)
        return "float";
    return string_format(arena, "%sint%d", coding->dtype == U8 ? "u" : "", coding->bits);
}

const char *describe_input(Arena *arena, const Coding *coding) {
    return string_format(arena, "%s%s%s", describe_coding(arena, coding),
                         coding->group       ? " by group"
                         : coding->per_token ? " by token"
                                             : "",
                         coding->is_balanced ? ", balanced" : "");
}

const char *describe_weights(Arena *arena, const LayerRecord *layer) {
    static const char *const weighted[] = {"conv", "conv_transpose", "linear", "embedding", "rnn"};
    for (int i = 0; i < COUNT_OF(weighted); i++)
        if (layer->weight.bits || string_equal(layer->kind, weighted[i]))
            return describe_coding(arena, &layer->weight);
    return "";
}

const char *describe_range(Arena *arena, const Coding *coding) {
    return coding->bits ? string_format(arena, "%.3g to %.3g", coding->low, coding->high) : "";
}

const char *describe_decibels(Arena *arena, double snr) {
    return isnan(snr) ? "" : snr == INFINITY ? "exact" : string_format(arena, "%.1f dB", snr);
}

const char *describe_method(Arena *arena, const QuantSummary *summary) {
    const QuantOptions *options = &summary->options;
    Text text = text_start(arena);
    text_add(&text, "%d-bit weights%s with a scale for each %s", options->weight_bits,
             options->weight_bits < 8 && options->preset == PRESET_XNNPACK ? " (stored a byte each)"
                                                                           : "",
             options->per_tensor ? "tensor" : "channel");
    int64_t group = 0;
    FOR_EACH (layer, summary->layers)
        group = layer->weight.group ? layer->weight.group : group;
    if (group)
        text_add(&text, " or group of %" PRId64, group);
    if (options->weights_only)
        text_add(&text, ", and float activations");
    else
        text_add(&text, ", and 8-bit activations for %s", preset_names[options->preset]);
    if (options->method != METHOD_PLAIN)
        text_add(&text,
                 summary->calibration_samples ? "; rounded by GPTQ" : "; with searched ranges");
    if (summary->calibration_samples)
        text_add(&text, "; calibrated on %" PRId64 " sample%s", summary->calibration_samples,
                 plural(summary->calibration_samples));
    if (summary->steps && !summary->keeps_calibration)
        text_add(&text, "; trained for %" PRId64 " step%s", summary->steps, plural(summary->steps));
    return text.chars;
}

const char *describe_comparison(Arena *arena, const QuantSummary *summary) {
    int64_t samples = summary->after.score.samples;
    if (!summary->data)
        return "no data was given, so accuracy is not measured";
    const char *use = summary->is_validation          ? ""
                      : summary->steps                ? ", which it was trained on"
                      : !summary->calibration_samples ? ""
                      : summary->held_out             ? ", which it was not calibrated on"
                                                      : ", which it was calibrated on";
    return string_format(arena, "%" PRId64 " sample%s of %s%s", samples, plural(samples),
                         summary->data, use);
}

const char *describe_timing(Arena *arena, const QuantSummary *summary) {
    if (!summary->timed_inputs)
        return "not measured";
    return string_format(arena, "median run on %s, with %d thread%s for %s", summary->timed_inputs,
                         summary->threads, plural(summary->threads), summary->job->device->target);
}

static const char *describe_ratio(Arena *arena, double before, double after, const char *less,
                                  const char *more) {
    return string_format(arena, "%.2fx %s", fmax(before / after, after / before),
                         after <= before ? less : more);
}

static void add_size(Arena *arena, Measures *measures, const char *name, double before,
                     double after) {
    if (isnan(before + after))
        return;
    const char *texts[] = {describe_bytes(arena, (int64_t)before),
                           describe_bytes(arena, (int64_t)after)};
    PUSH(arena, *measures,
         (Measure){name,
                   {before, after},
                   {texts[0], texts[1]},
                   describe_ratio(arena, before, after, "smaller", "larger")});
}

static void add_numbers(Arena *arena, Measures *measures, const char *name, double before,
                        double after, const char *unit, const char *change) {
    if (isnan(before) && isnan(after))
        return;
    Measure measure = {name, {before, after}, .change = change};
    for (int i = 0; i < 2; i++)
        measure.texts[i] = unit[0] == '%'
                               ? string_format(arena, "%.2f%%", measure.values[i])
                               : string_format(arena, "%.*g%s", measure.values[i] < 1 ? 3 : 4,
                                               measure.values[i], unit);
    PUSH(arena, *measures, measure);
}

Measures summary_measures(Arena *arena, const QuantSummary *summary) {
    const Side *a = &summary->before, *b = &summary->after;
    Measures measures = {0};
    double gain = 100 * (b->score.accuracy - a->score.accuracy);
    add_numbers(arena, &measures, "accuracy", 100 * a->score.accuracy, 100 * b->score.accuracy, "%",
                string_format(arena, "%+.2f points", gain));
    if (isnan(gain))
        add_numbers(arena, &measures, "loss", a->score.loss, b->score.loss, "",
                    string_format(arena, "%+.3g", b->score.loss - a->score.loss));
    for (Metric metric = METRIC_PERPLEXITY; metric <= METRIC_MEAN_IOU; metric++) {
        double unit = metric_info[metric].is_share ? 100 : 1;
        double before = unit * a->score.values[metric], after = unit * b->score.values[metric];
        add_numbers(arena, &measures, metric_info[metric].title, before, after, unit > 1 ? "%" : "",
                    string_format(arena, "%+.2f%s", after - before, unit > 1 ? " points" : ""));
    }
    add_size(arena, &measures, "weights", a->weight_bytes, b->weight_bytes);
    add_size(arena, &measures, "file", a->file_bytes, b->file_bytes);
    add_numbers(arena, &measures, "time", a->median_ms, b->median_ms, " ms",
                describe_ratio(arena, a->median_ms, b->median_ms, "faster", "slower"));
    return measures;
}

static void add_layer_table(Text *text, const QuantSummary *summary) {
    Arena *arena = text->arena;
    Table table = {arena, .alignments = "lllrllr"};
    table_add_headings(&table, "layer|computes|weights|their SNR|input|its range|output SNR");
    FOR_EACH (layer, summary->layers) {
        table_add(&table, "%s", layer_name(layer));
        table_add(&table, "%s", describe_layer(arena, layer));
        table_add(&table, "%s", describe_weights(arena, layer));
        table_add(&table, "%s", describe_decibels(arena, layer->weight_snr));
        table_add(&table, "%s", describe_input(arena, &layer->input));
        table_add(&table, "%s", describe_range(arena, &layer->input));
        table_add(&table, "%s", describe_decibels(arena, layer->result_snr));
    }
    table_print(text, &table, 0);
}

static void add_left_out(Text *text, const QuantSummary *summary) {
    Table table = {text->arena, .alignments = "lll"};
    FOR_EACH (layer, summary->layers) {
        if (!layer->reason)
            continue;
        table_add(&table, "%s", layer_name(layer));
        table_add(&table, "%s", layer->kind);
        table_add(&table, "%s", layer->reason);
    }
    text_add(text, "\n%s\n", table.cells.count ? "Left out:" : "Nothing was left out.");
    table_print(text, &table, 2);
}

static void add_widened(Text *text, const QuantSummary *summary) {
    Arena *arena = text->arena;
    Table table = {arena, .alignments = "lll"};
    FOR_EACH (layer, summary->layers) {
        if (layer->reason || !layer->widened)
            continue;
        table_add(&table, "%s", layer_name(layer));
        table_add(&table, "%s weights, %s input", describe_weights(arena, layer),
                  describe_coding(arena, &layer->input));
        table_add(&table, "%s", layer->widened);
    }
    text_add(text, "%s", table.cells.count ? "\nWidened:\n" : "");
    table_print(text, &table, 2);
    if (summary->attempts.count < 2)
        return;
    table = (Table){arena, .alignments = "rrrrl"};
    table_add_headings(&table, "layers widened|weights|work in integers|least SNR||");
    FOR_EACH (attempt, summary->attempts) {
        table_add(&table, "%d", attempt->widened);
        table_add(&table, "%s", describe_bytes(arena, (int64_t)attempt->weight_bytes));
        table_add(&table, "%.0f%%", 100 * attempt->integer_work);
        table_add(&table, "%s", describe_decibels(arena, attempt->snr));
        table_add(&table, "%s", attempt->is_chosen ? "chosen" : "");
    }
    text_add(text, "\nPlans tried:\n");
    table_print(text, &table, 2);
}

void summary_add_table(Text *text, const QuantSummary *summary) {
    Arena *arena = text->arena;
    add_layer_table(text, summary);
    add_left_out(text, summary);
    add_widened(text, summary);
    text_add(text, "\n");
    Table table = {arena, .alignments = "lrrl"};
    table_add_headings(
        &table, string_format(arena, "|%s|%s||", summary->before.label, summary->after.label));
    Measures measures = summary_measures(arena, summary);
    FOR_EACH (measure, measures) {
        table_add(&table, "%-10s", measure->name);
        table_add(&table, "%s", measure->texts[0]);
        table_add(&table, "%s", measure->texts[1]);
        table_add(&table, "%s", measure->change);
    }
    table_print(text, &table, 0);
    text_add(text, "\n");
    if (!isnan(summary->agreement))
        text_add(text, "agreement   %.2f%% get the float model's top class\n",
                 100 * summary->agreement);
    if (!isnan(summary->divergence))
        text_add(text, "divergence  %.3g nats a token, so perplexity grows by about %.1f%%\n",
                 summary->divergence, 100 * expm1(summary->divergence));
    else if (!isnan(summary->cosine))
        text_add(text, "cosine      %.4f with the float model's output\n", summary->cosine);
    if (!isnan(summary->snr))
        text_add(text, "output SNR  %s, an error of %.2g%%\n",
                 describe_decibels(arena, summary->snr), 100 * pow(10, -summary->snr / 20));
    const Part *weakest = summary->weakest;
    if (weakest && !(decibels(weakest->fidelity) >= summary->snr))
        text_add(text, "least SNR   %s, of %s\n",
                 describe_decibels(arena, decibels(weakest->fidelity)), weakest->name);
    text_add(text, "judged on   %s\n",
             string_printable(arena, describe_comparison(arena, summary)));
    text_add(text, "timed as    %s\n", describe_timing(arena, summary));
    text_add(text, "method      %s\n", describe_method(arena, summary));
}

static void json_bytes(Text *json, const char *key, double bytes) {
    if (isnan(bytes))
        json_add_string(json, key, NULL);
    else
        json_add_integer(json, key, (int64_t)bytes);
}

static void json_side(Text *json, const char *key, const Side *side) {
    json_open(json, key, '{');
    json_add_score(json, "", &side->score);
    json_bytes(json, "file_bytes", side->file_bytes);
    json_bytes(json, "weight_bytes", side->weight_bytes);
    json_add_real(json, "median_ms", side->median_ms);
    json_close(json, '}');
}

static void json_coding(Text *json, const char *key, const Coding *coding) {
    if (!coding->bits) {
        json_add_string(json, key, NULL);
        return;
    }
    json_open(json, key, '{');
    json_add_string(json, "dtype", dtype_info[coding->dtype].name);
    json_add_integer(json, "bits", coding->bits);
    json_add_real(json, "min", coding->low);
    json_add_real(json, "max", coding->high);
    json_add_real(json, "scale", coding->scale);
    json_add_integer(json, "zero_point", coding->zero_point);
    json_add_integer(json, "scales", coding->channels);
    json_add_integer(json, "group_size", coding->group);
    json_add_bool(json, "balanced", coding->is_balanced);
    json_add_bool(json, "per_token", coding->per_token);
    json_close(json, '}');
}

static void json_layers(Text *json, const QuantSummary *summary, bool only_left_out) {
    json_open(json, only_left_out ? "left_out" : "layers", '[');
    FOR_EACH (layer, summary->layers) {
        if (only_left_out && !layer->reason)
            continue;
        json_open(json, NULL, '{');
        json_add_string(json, "name", layer->name);
        json_add_string(json, "kind", layer->kind);
        json_add_string(json, "reason", layer->reason);
        if (!only_left_out) {
            json_add_string(json, "fused", layer->fused);
            json_add_string(json, "widened", layer->widened);
            json_coding(json, "weight", &layer->weight);
            json_coding(json, "input", &layer->input);
            json_add_real(json, "weight_snr_db", layer->weight_snr);
            json_add_real(json, "output_snr_db", layer->result_snr);
        }
        json_close(json, '}');
    }
    json_close(json, ']');
}

static void json_attempts(Text *json, Attempts attempts) {
    json_open(json, "plans", '[');
    FOR_EACH (attempt, attempts) {
        json_open(json, NULL, '{');
        json_add_integer(json, "widened", attempt->widened);
        json_bytes(json, "weight_bytes", attempt->weight_bytes);
        json_add_real(json, "integer_work", attempt->integer_work);
        json_add_real(json, "least_snr_db", attempt->snr);
        json_add_integer(json, "samples", attempt->samples);
        json_add_bool(json, "chosen", attempt->is_chosen);
        json_close(json, '}');
    }
    json_close(json, ']');
}

void summary_add_json(Text *json, const QuantSummary *summary) {
    json_add_string(json, "preset", preset_names[summary->options.preset]);
    json_add_string(json, "method", method_names[summary->options.method]);
    json_add_integer(json, "weight_bits", summary->options.weight_bits);
    json_add_bool(json, "weights_only", summary->options.weights_only);
    json_add_integer(json, "calibration_samples", summary->calibration_samples);
    json_add_string(json, "compared_on", summary->data);
    json_add_integer(json, "compared_samples", summary->after.score.samples);
    json_side(json, "float", &summary->before);
    json_side(json, "quantized", &summary->after);
    json_add_real(json, "agreement", summary->agreement);
    json_add_real(json, "output_cosine", summary->cosine);
    json_add_real(json, "divergence", summary->divergence);
    json_add_real(json, "output_snr_db", summary->snr);
    const Part *weakest = summary->weakest;
    json_add_real(json, "least_snr_db", weakest ? decibels(weakest->fidelity) : NAN);
    json_add_string(json, "least_snr_of", weakest ? weakest->name : NULL);
    json_add_bool(json, "held_out", summary->held_out);
    json_add_bool(json, "kept_calibration", summary->keeps_calibration);
    json_add_string(json, "warning", summary->warning);
    json_attempts(json, summary->attempts);
    json_layers(json, summary, false);
    json_layers(json, summary, true);
}
