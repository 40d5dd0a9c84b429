#include "workflow/page.h"

#include <string.h>

static const char head[] =
    "<!DOCTYPE html>\n<html lang=en>\n<meta charset=utf-8>\n"
    "<meta name=viewport content='width=device-width, initial-scale=1'>\n"
    "<meta http-equiv=Content-Security-Policy "
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
    "<style>\n"
    ":root { color-scheme: light dark; --page: #f6f7f9; --card: #fff; --ink: #1b2330;\n"
    "  --soft: #5b6677; --line: #e1e5eb; --before: #a5afbe; --after: #1668c7; --second: #c9690a }\n"
    "@media (prefers-color-scheme: dark) { :root { --page: #12161c; --card: #1b212a;\n"
    "  --ink: #e6eaf0; --soft: #9aa5b5; --line: #2e3744; --before: #657185; --after: #5aa5f7;\n"
    "  --second: #f0a04b } }\n"
    "body { max-width: 1120px; margin: 0 auto; padding: 28px 20px; background: var(--page);\n"
    "  color: var(--ink); font: 15px/1.45 system-ui, sans-serif; overflow-wrap: anywhere }\n"
    "h1 { margin: 0; font-size: 25px } h2 { margin: 0; font-size: 17px }\n"
    "h3 { margin: 0; font-size: 14px; font-weight: 500; color: var(--soft) }\n"
    "p { margin: 4px 0 0; color: var(--soft) } .small { font-size: 13px; margin-top: 8px }\n"
    "section, .card { margin-top: 16px; padding: 16px 18px; background: var(--card);\n"
    "  border: 1px solid var(--line); border-radius: 10px }\n"
    ".cards { display: grid; gap: 0 16px;\n"
    "  grid-template-columns: repeat(auto-fit, minmax(230px, 1fr)) }\n"
    ".card b { display: block; margin-bottom: 6px; font-size: 23px }\n"
    ".warning { border: 2px solid var(--second) }\n"
    "svg { display: block; width: 100%; font-size: 12px } text { fill: var(--soft) }\n"
    ".card svg { max-width: 320px } .value { fill: var(--ink) } .grid { stroke: var(--line) }\n"
    ".before { fill: var(--before) } .after { fill: var(--after) }\n"
    "svg .second:not(polyline) { fill: var(--second) } .track { fill: var(--line) }\n"
    "polyline { fill: none; stroke: var(--after); stroke-width: 1.5 }\n"
    ".scroll { overflow-x: auto; margin-top: 10px } .scroll > svg { min-width: 720px }\n"
    "table { width: 100%; border-collapse: collapse; font-size: 13px;\n"
    "  font-variant-numeric: tabular-nums }\n"
    "th, td { padding: 5px 12px 5px 0; text-align: left; white-space: nowrap }\n"
    "th { color: var(--soft); font-weight: 500 } td { border-top: 1px solid var(--line) }\n"
    ".number { text-align: right; padding-right: 20px }\n"
    ".wraps { white-space: normal; min-width: 9em }\n"
    ".out td { color: var(--soft) } td svg { width: 90px; height: 10px }\n"
    "polyline.second { stroke: var(--second) } pre { margin: 0; overflow-x: auto }\n"
    "</style>\n";

static void add_escaped(Text *text, const char *string) {
    for (size_t plain; *string; string += plain + (string[plain] != '\0')) {
        plain = strcspn(string, "&<>\"'");
        text_add_bytes(text, string, plain);
        if (string[plain])
            text_add(text, "&#%d;", string[plain]);
    }
}

const char *escaped(Arena *arena, const char *string) {
    Text text = text_start(arena);
    add_escaped(&text, string_printable(arena, string));
    return text.chars;
}

const char *file_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

Text page_start(Arena *arena, const char *title) {
    Text page = text_start(arena);
    text_add(&page, "%s<title>%s</title>\n<h1>%s</h1>\n", head, title, title);
    return page;
}

void page_end(Text *page, const char *output) {
    text_add(page, "<p class=small>taper %s%s%s.</p>\n</html>\n", TAPER_VERSION,
             output ? " wrote " : "", output ? escaped(page->arena, output) : "");
}

void page_add_text(Text *page, const char *text) {
    text_add(page, "<section><pre>");
    add_escaped(page, text);
    text_add(page, "</pre></section>\n");
}

Text page_of_text(Arena *arena, const char *model, const char *text) {
    Text page = page_start(arena, escaped(arena, file_name(model)));
    page_add_text(&page, text);
    page_end(&page, NULL);
    return page;
}
