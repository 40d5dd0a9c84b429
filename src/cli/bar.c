#include "cli/bar.h"

#include "base/clock.h"
#include "base/integer.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define TERMINAL_SECONDS 0.1
#define FILE_SECONDS 10.0
enum { USUAL_COLUMNS = 80, MOST_CELLS = 30, LEAST_CELLS = 5 };

Bar *bar_start(Job *job, double share) {
    const char *kind = getenv("TERM");
    Bar *bar = job->bar = NEW(job->arena, Bar);
    *bar = (Bar){.job = job,
                 .on_terminal = isatty(STDERR_FILENO) && !(kind && string_equal(kind, "dumb")),
                 .started = clock_seconds(),
                 .first_share = share};
    bar->drawn = bar->on_terminal ? 0 : bar->started;
    return bar;
}

void bar_erase(Bar *bar) {
    if (!bar || !bar->visible)
        return;
    fputs("\r\033[K", stderr);
    bar->visible = false;
}

const char *describe_duration(Arena *arena, double seconds) {
    long whole = lround(fmin(seconds, 1e9));
    if (whole < 3600)
        return string_format(arena, "%ld:%02ld", whole / 60, whole % 60);
    return string_format(arena, "%ld:%02ld:%02ld", whole / 3600, whole / 60 % 60, whole % 60);
}

/* A line that wrapped could not be drawn over, so the cells take only what room is left. */
static void draw(Bar *bar, double share, const Text *words) {
    struct winsize size;
    bool known = ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col;
    int room = (known ? size.ws_col : USUAL_COLUMNS) - 1;
    int64_t cells = min_int(room - (int64_t)words->length - 3, MOST_CELLS);
    Text line = text_start(words->arena);
    for (int64_t i = 0; cells >= LEAST_CELLS && i < cells; i++)
        text_add(&line, "%s%c%s", i ? "" : "[", (double)i + 0.5 < share * (double)cells ? '#' : '.',
                 i + 1 < cells ? "" : "] ");
    text_add(&line, "%s", words->chars);
    fprintf(stderr, "\r%.*s\033[K", room, line.chars);
    bar->visible = true;
}

void bar_show(Bar *bar, double share, int64_t samples, double loss, const char *format, ...) {
    double now = clock_seconds(), elapsed = now - bar->started;
    if (bar->job->options.quiet ||
        now - bar->drawn < (bar->on_terminal ? TERMINAL_SECONDS : FILE_SECONDS))
        return;
    bar->drawn = now;
    Arena *scratch = arena_create(bar->job->arena);
    Text words = text_start(scratch);
    va_list arguments;
    va_start(arguments, format);
    text_add_list(&words, format, arguments);
    va_end(arguments);
    double rate = (double)samples / elapsed;
    if (!isnan(loss))
        text_add(&words, "  loss %.4g", loss);
    if (samples)
        text_add(&words, "  %.*f samples/s", rate < 100, rate);
    if (share > bar->first_share)
        text_add(&words, "  %s left",
                 describe_duration(scratch, elapsed * (1 - share) / (share - bar->first_share)));
    if (bar->on_terminal)
        draw(bar, share, &words);
    else
        fprintf(stderr, "%s\n", words.chars);
    arena_free(scratch);
}
