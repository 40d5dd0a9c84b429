#include "cli/bar.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#define TERMINAL_SECONDS 0.1
#define FILE_SECONDS 10.0
enum { USUAL_COLUMNS = 80, MOST_CELLS = 30, LEAST_CELLS = 5, LINE_BYTES = 256 };

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void start(Bar *bar, const taper_event *progress) {
    const char *kind = getenv("TERM");
    snprintf(bar->phase, sizeof bar->phase, "%s", progress->phase);
    bar->on_terminal = isatty(STDERR_FILENO) && !(kind && strcmp(kind, "dumb") == 0);
    bar->started = seconds_now();
    bar->drawn = bar->on_terminal ? 0 : bar->started;
    bar->first_done = progress->done;
    bar->first_samples = progress->samples;
}

void bar_erase(Bar *bar) {
    if (bar->visible)
        fputs("\r\033[K", stderr);
    bar->visible = false;
}

static void describe(FILE *words, const Bar *bar, const taper_event *progress, double elapsed) {
    double rate = (double)(progress->samples - bar->first_samples) / elapsed;
    double done = (double)(progress->done - bar->first_done);
    fprintf(words, "%.120s", progress->text);
    if (!isnan(progress->loss))
        fprintf(words, "  loss %.4g", progress->loss);
    if (rate > 0)
        fprintf(words, "  %.*f samples/s", rate < 100, rate);
    if (done <= 0 || progress->total < progress->done)
        return;
    long left = lround(fmin(elapsed * (double)(progress->total - progress->done) / done, 1e9));
    if (left < 3600)
        fprintf(words, "  %ld:%02ld left", left / 60, left % 60);
    else
        fprintf(words, "  %ld:%02ld:%02ld left", left / 3600, left / 60 % 60, left % 60);
}

/* A line that wrapped could not be drawn over, so the cells take only what room is left. */
static void draw(Bar *bar, const taper_event *progress, const char *words) {
    struct winsize size;
    bool known = ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col;
    int room = (known ? size.ws_col : USUAL_COLUMNS) - 1, count = room - (int)strlen(words) - 3;
    count = count > MOST_CELLS ? MOST_CELLS : count;
    char cells[MOST_CELLS + 1] = "";
    for (int i = 0; i < count; i++)
        cells[i] = (i + 0.5) * (double)progress->total < (double)progress->done * count ? '#' : '.';
    if (progress->total && count >= LEAST_CELLS)
        fprintf(stderr, "\r[%s] %s\033[K", cells, words);
    else
        fprintf(stderr, "\r%.*s\033[K", room, words);
    bar->visible = true;
}

void bar_show(Bar *bar, const taper_event *progress) {
    if (strncmp(bar->phase, progress->phase, sizeof bar->phase - 1) != 0) {
        start(bar, progress);
        return;
    }
    double now = seconds_now();
    if (now - bar->drawn < (bar->on_terminal ? TERMINAL_SECONDS : FILE_SECONDS))
        return;
    bar->drawn = now;
    char words[LINE_BYTES] = "";
    FILE *stream = fmemopen(words, sizeof words - 1, "w");
    if (!stream)
        return;
    describe(stream, bar, progress, now - bar->started);
    fclose(stream);
    if (bar->on_terminal)
        draw(bar, progress, words);
    else
        fprintf(stderr, "%s\n", words);
}
