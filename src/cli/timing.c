#include "cli/timing.h"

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

void report_launches(Job *job, const Build *build, const double *launch_ms, bool with_rates) {
    Text *out = &job->out;
    bool json = job->options.json;
    double total_ms = 0;
    for (int i = 0; i < build->launches.count; i++)
        total_ms += launch_ms[i];
    if (json)
        json_open(out, "launches", '[');
    Table table = {out->arena, .alignments = "rrrrrlll"};
    table_add_headings(&table, "ms|share|GFLOP/s|GB/s|kernel|layer|summary|schedule");
    for (int i = 0; i < build->launches.count; i++) {
        const Launch *launch = &build->launches.items[i];
        if (launch->prepares)
            continue;
        double ms = launch_ms[i], share = ms ? ms / total_ms : 0;
        double gflops = with_rates ? giga_per_second(launch->flops, ms) : NAN;
        double gigabytes = with_rates ? giga_per_second(launch->bytes, ms) : NAN;
        if (json) {
            json_open(out, NULL, '{');
            json_add_real(out, "ms", ms);
            json_add_real(out, "share", share);
            json_add_real(out, "gflop_per_s", gflops);
            json_add_real(out, "gb_per_s", gigabytes);
            json_launch(out, launch);
            json_close(out, '}');
        } else {
            table_add(&table, "%.3f", ms);
            table_add(&table, "%.1f%%", 100 * share);
            table_add(&table, isnan(gflops) ? "-" : "%.1f", gflops);
            table_add(&table, isnan(gigabytes) ? "-" : "%.1f", gigabytes);
            table_add_launch(&table, launch);
        }
    }
    if (json) {
        json_close(out, ']');
    } else {
        table_print(out, &table, 0);
        text_add(out, "\n");
    }
}
