#include "data/labels.h"

#include "base/text.h"

#include <iconv.h>
#include <inttypes.h>
#include <string.h>

typedef struct {
    const char *name, *mark;
    size_t mark_bytes;
} Encoding;

/* The first whose mark opens the file. */
static const Encoding encodings[] = {
    {"UTF-32LE", "\xff\xfe\0\0", 4}, {"UTF-32BE", "\0\0\xfe\xff", 4}, {"UTF-16LE", "\xff\xfe", 2},
    {"UTF-16BE", "\xfe\xff", 2},     {"UTF-8", "\xef\xbb\xbf", 3},    {"UTF-8", "", 0},
};

/* Ends the line at `line`, and returns the next or NULL. */
static char *cut_line(char *line) {
    char *end = strpbrk(line, "\r\n");
    if (!end)
        return NULL;
    char *next = end + (string_starts_with(end, "\r\n") ? 2 : 1);
    *end = '\0';
    return next;
}

static char *to_utf8(Arena *arena, Bytes bytes) {
    const Encoding *encoding = encodings;
    while (bytes.size < encoding->mark_bytes ||
           memcmp(bytes.data, encoding->mark, encoding->mark_bytes) != 0)
        encoding++;
    char *from = bytes.data + encoding->mark_bytes;
    size_t unread = bytes.size - encoding->mark_bytes, room = 2 * unread;
    char *text = arena_alloc(arena, room + 1, 1), *to = text;
    iconv_t converter = iconv_open("UTF-8", encoding->name);
    if ((intptr_t)converter == -1)
        unsupported("this system cannot read %s; save the file as UTF-8", encoding->name);
    iconv(converter, &from, &unread, &to, &room);
    iconv_close(converter);
    if (!unread && text + strlen(text) == to)
        return text;
    int number = 0;
    for (char *line = text; line; line = cut_line(line))
        number++;
    reject("line %d is not %s text; save the file as UTF-8", number, encoding->name);
}

static char *trim(char *line) {
    static const char space[] = " \t\f\x1a"; /* the last ends a DOS file */
    line += strspn(line, space);
    for (char *end = line + strlen(line); end > line && strchr(space, end[-1]);)
        *--end = '\0';
    return line;
}

const char **labels_parse(Arena *arena, Bytes bytes, int64_t classes) {
    LIST(const char *) lines = {0}, names = {0};
    for (char *line = to_utf8(arena, bytes), *next; line; line = next) {
        next = cut_line(line);
        line = trim(line);
        PUSH(arena, lines, line);
        if (line[0])
            PUSH(arena, names, line);
    }
    while (lines.count && !lines.items[lines.count - 1][0])
        lines.count--;
    if (names.count == classes)
        return names.items;
    if (lines.count == classes)
        return lines.items;
    reject("it has %d label%s, one a line, and the model has %" PRId64 " classes", names.count,
           names.count == 1 ? "" : "s", classes);
}
