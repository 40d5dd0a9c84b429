#include "workflow/timing.h"

#include "tune/limits.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* getrusage will not do: its peak includes that of the process that started this one. */
int64_t peak_resident_bytes(void) {
    static const char key[] = "VmHWM:";
    FILE *status = fopen("/proc/self/status", "re");
    int64_t kibibytes = 0;
    for (char line[256]; status && fgets(line, sizeof line, status);)
        if (string_starts_with(line, key))
            kibibytes = strtoll(line + strlen(key), NULL, 10);
    if (status)
        fclose(status);
    return kibibytes * 1024;
}

static double giga_per_second(double amount, double ms) {
    return ms ? 1e-6 * amount / ms : 0;
}

static void report_limits(Job *job, const Limits *limits, double share) {
    text_add(
        &job->text,
        "limits    %.0f GFLOP/s in float32, %.0f in bf16, %.0f in int8; %.0f GB/s from memory\n"
        "          the products alone would take %.0f%% of this time at those rates\n",
        1e-9 * limits->f32, 1e-9 * limits->bf16, 1e-9 * limits->int8, 1e-9 * limits->bytes,
        100 * share);
    Text *out = &job->json;
    json_open(out, "limits", '{');
    json_add_real(out, "float32_gflop_per_s", 1e-9 * limits->f32);
    json_add_real(out, "bf16_gflop_per_s", 1e-9 * limits->bf16);
    json_add_real(out, "int8_gop_per_s", 1e-9 * limits->int8);
    json_add_real(out, "gb_per_s", 1e-9 * limits->bytes);
    json_close(out, '}');
    json_add_real(out, "share_of_limit", share);
}

void report_launches(Job *job, const Build *build, const double *launch_ms, bool with_rates) {
    Text *out = &job->json;
    bool has_limits = with_rates && !build->options.device->gpu;
    Limits limits =
        has_limits ? limits_measure(job->arena, &build->options) : (Limits){NAN, NAN, NAN, NAN};
    double total_ms = 0, least_ms = 0;
    for (int i = 0; i < build->launches.count; i++)
        total_ms += launch_ms[i];
    json_open(out, "launches", '[');
    Table table = {out->arena, .alignments = "rrrrrrlll"};
    table_add_headings(&table, "ms|share|GFLOP/s|GB/s|of limit|kernel|layer|summary|schedule");
    for (int i = 0; i < build->launches.count; i++) {
        const Launch *launch = &build->launches.items[i];
        if (launch->prepares)
            continue;
        double ms = launch_ms[i], share = ms ? ms / total_ms : 0;
        double gflops = with_rates ? giga_per_second(launch->flops, ms) : NAN;
        double gigabytes = with_rates ? giga_per_second(launch->bytes, ms) : NAN;
        double products_ms = 1e3 * limit_seconds(&limits, launch);
        double of_limit = launch->product_flops ? products_ms / ms : 1e9 * gigabytes / limits.bytes;
        least_ms += ms ? products_ms : 0;
        json_open(out, NULL, '{');
        json_add_real(out, "ms", ms);
        json_add_real(out, "share", share);
        json_add_real(out, "gflop_per_s", gflops);
        json_add_real(out, "gb_per_s", gigabytes);
        json_add_real(out, "share_of_limit", of_limit);
        json_launch(out, launch);
        json_close(out, '}');
        table_add(&table, "%.3f", ms);
        table_add(&table, "%.1f%%", 100 * share);
        table_add(&table, isnan(gflops) ? "-" : "%.1f", gflops);
        table_add(&table, isnan(gigabytes) ? "-" : "%.1f", gigabytes);
        table_add(&table, isfinite(of_limit) ? "%.0f%%" : "-", 100 * of_limit);
        table_add_launch(&table, launch);
    }
    json_close(out, ']');
    table_print(&job->text, &table, 0);
    text_add(&job->text, "\n");
    if (has_limits)
        report_limits(job, &limits, least_ms / total_ms);
}
