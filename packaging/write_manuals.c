/* Usage: write_manuals TEMPLATES
 * Writes the man page and the shells' completions in the working folder. Each is its template, with
 * what taper.h's table of options says in place of @COMMANDS@. */
#include "base/file.h"
#include "base/text.h"
#include "cli/help.h"

#include <stdlib.h>
#include <string.h>

/* `text` with `replacement` in place of each `wanted`. */
static const char *replaced(Arena *arena, const char *text, const char *wanted,
                            const char *replacement) {
    Text result = text_start(arena);
    for (const char *found; (found = strstr(text, wanted)); text = found + strlen(wanted))
        text_add(&result, "%.*s%s", (int)(found - text), text, replacement);
    text_add(&result, "%s", text);
    return result.chars;
}

static bool takes_path(const taper_option *flag) {
    return word_is_among(flag->kind, strlen(flag->kind), "file data loss", " ");
}

/* Its words, with spaces between them; or "". */
static const char *choices_of(Arena *arena, const taper_option *flag) {
    if (!string_equal(flag->kind, "choice") && !strchr(flag->placeholder, '|'))
        return "";
    return replaced(arena, replaced(arena, flag->placeholder, "|FILE.pt2", ""), "|", " ");
}

static const char *details_of(Arena *arena, const taper_workflow *workflow) {
    char *text = NULL;
    size_t bytes;
    FILE *stream = open_memstream(&text, &bytes);
    ensure(stream);
    help_print_details(stream, workflow);
    fclose(stream);
    arena_defer(arena, free, text);
    return text;
}

static const char *for_roff(Arena *arena, const char *text) {
    text = replaced(arena, replaced(arena, text, "\\", "\\e"), "-", "\\-");
    text = replaced(arena, replaced(arena, text, "'", "\\(aq"), "\n.", "\n\\&.");
    return replaced(arena, text, "\n\n", "\n.PP\n");
}

static void add_to_page(Text *out, const taper_workflow *workflow) {
    Arena *arena = out->arena;
    char line[HELP_LINE_BYTES];
    if (workflow)
        text_add(out, ".SS \"taper %s\"\n%s", for_roff(arena, help_synopsis(line, workflow)),
                 for_roff(arena, details_of(arena, workflow)));
    else
        text_add(out, ".SS \"With no command\"\n");
    const taper_option *flag;
    for (int i = 0; (flag = flag_at(workflow, i)); i++) {
        text_add(out, ".TP\n");
        if (flag_letter(flag))
            text_add(out, "\\fB\\-%c\\fR, ", flag_letter(flag));
        text_add(out, "\\fB%s\\fR \\fI%s\\fR\n\\&%s\n", for_roff(arena, flag->flag),
                 replaced(arena, for_roff(arena, flag->placeholder), "|", "|\\:"),
                 for_roff(arena, flag_about(line, flag)));
    }
}

/* Arms of a `case` on the command and the word before the cursor. */
static void add_to_bash(Text *out, const taper_workflow *workflow) {
    const char *name = workflow ? workflow->command : "";
    Text flags = text_start(out->arena), commands = text_start(out->arena);
    const taper_option *flag;
    for (int i = 0; (flag = flag_at(workflow, i)); i++) {
        text_add(&flags, " %s", flag->flag);
        if (!flag->placeholder[0])
            continue;
        text_add(out, "    %s:%s", name, flag->flag);
        if (flag_letter(flag))
            text_add(out, " | %s:-%c", name, flag_letter(flag));
        text_add(out, ") words='%s' paths=%s ;;\n", choices_of(out->arena, flag),
                 takes_path(flag) ? "yes" : "");
    }
    for (int i = 0; !workflow && taper_workflow_at(i); i++)
        text_add(&commands, " %s", taper_workflow_at(i)->command);
    text_add(out, "    %s:*) flags='%s' words='%s' paths=%s ;;\n", name, flags.chars,
             commands.chars, workflow && workflow->takes_model ? "yes" : "");
}

/* For a description in single quotes. */
static const char *for_zsh(Arena *arena, const char *text) {
    text = replaced(arena, replaced(arena, text, ":", "\\:"), "]", "\\]");
    return replaced(arena, text, "'", "'\\''");
}

static const char *zsh_value(Arena *arena, const taper_option *flag) {
    const char *choices = choices_of(arena, flag);
    if (choices[0] && takes_path(flag))
        return string_format(arena, ":value:{compadd %s; _files}", choices);
    if (choices[0])
        return string_format(arena, ":value:(%s)", choices);
    if (!flag->placeholder[0])
        return "";
    return string_format(arena, ":%s:%s", for_zsh(arena, flag->placeholder),
                         takes_path(flag) ? "_files" : " ");
}

/* An arm of a `case` on the command, which sets the specifications for _arguments. */
static void add_to_zsh(Text *out, const taper_workflow *workflow) {
    Arena *arena = out->arena;
    char line[HELP_LINE_BYTES];
    text_add(out, "%s)\n    specs=(\n", workflow ? workflow->command : "''");
    const taper_option *flag;
    for (int i = 0; (flag = flag_at(workflow, i)); i++) {
        const char *rest = string_format(arena, "[%s]%s", for_zsh(arena, flag_about(line, flag)),
                                         zsh_value(arena, flag));
        text_add(out, "        '*%s%s'\n", flag->flag, rest);
        if (flag_letter(flag))
            text_add(out, "        '*-%c%s'\n", flag_letter(flag), rest);
    }
    if (workflow && workflow->takes_model)
        text_add(out, "        '*:file:_files'\n");
    text_add(out, "    )\n");
    for (int i = 0; !workflow && taper_workflow_at(i); i++)
        text_add(out, "    listed+=('%s:%s')\n", taper_workflow_at(i)->command,
                 for_zsh(arena, taper_workflow_at(i)->about));
    text_add(out, "    ;;\n");
}

static void write_all(void *templates) {
    static const struct {
        const char *name;
        void (*add)(Text *, const taper_workflow *);
    } manuals[] = {
        {"taper.1", add_to_page}, {"taper.bash", add_to_bash}, {"taper.zsh", add_to_zsh}};
    Arena *arena = arena_create(NULL);
    for (int i = 0; i < COUNT_OF(manuals); i++) {
        Text commands = text_start(arena);
        for (int at = 0; taper_workflow_at(at); at++)
            manuals[i].add(&commands, taper_workflow_at(at));
        manuals[i].add(&commands, NULL);
        const char *path = string_format(arena, "%s/%s", (char *)templates, manuals[i].name);
        const char *text = replaced(arena, file_read(arena, path).data, "@VERSION@", TAPER_VERSION);
        text = replaced(arena, text, "@COMMANDS@\n", commands.chars);
        file_write(arena, manuals[i].name, text, strlen(text));
    }
    arena_free(arena);
}

int main(int argc, char **argv) {
    Error error = {.message = "usage: write_manuals TEMPLATES"};
    if (argc == 2 && attempt(write_all, argv[1], &error))
        return 0;
    fprintf(stderr, "%s\n", error.message);
    return 1;
}
