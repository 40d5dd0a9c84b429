/* Usage: write_manuals TEMPLATES
 * Writes the man page and the shells' completions in the working folder. Each is its template, with
 * what the command's table of options says in place of @COMMANDS@. */
#include "base/file.h"
#include "cli/options.h"

#include <stdio.h>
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

static bool takes_path(const FlagHelp *flag) {
    return strstr(flag->placeholder, "FILE") || strstr(flag->placeholder, "DIR") ||
           strstr(flag->placeholder, "DATA") || strchr(flag->placeholder, '.');
}

static bool takes_model(const CommandHelp *help) {
    return strstr(help->synopsis, "MODEL");
}

static const char *for_roff(Arena *arena, const char *text) {
    text = replaced(arena, replaced(arena, text, "\\", "\\e"), "-", "\\-");
    text = replaced(arena, replaced(arena, text, "'", "\\(aq"), "\n.", "\n\\&.");
    return replaced(arena, text, "\n\n", "\n.PP\n");
}

static void add_to_page(Text *out, Command command, const CommandHelp *help) {
    Arena *arena = out->arena;
    if (command == COMMAND_NONE)
        text_add(out, ".SS \"With no command\"\n");
    else
        text_add(out, ".SS \"taper %s\"\n%s", for_roff(arena, help->synopsis),
                 for_roff(arena, help->details));
    FOR_EACH (flag, help->flags) {
        text_add(out, ".TP\n");
        if (flag->letter)
            text_add(out, "\\fB\\-%c\\fR, ", flag->letter);
        text_add(out, "\\fB%s\\fR \\fI%s\\fR\n\\&%s\n", for_roff(arena, flag->name),
                 for_roff(arena, flag->placeholder), for_roff(arena, flag->about));
    }
}

/* Arms of a `case` on the command and the word before the cursor. */
static void add_to_bash(Text *out, Command command, const CommandHelp *help) {
    const char *name = command == COMMAND_NONE ? "" : command_name(command);
    Text flags = text_start(out->arena), commands = text_start(out->arena);
    FOR_EACH (flag, help->flags) {
        text_add(&flags, " %s", flag->name);
        if (!flag->placeholder[0])
            continue;
        text_add(out, "    %s:%s", name, flag->name);
        if (flag->letter)
            text_add(out, " | %s:-%c", name, flag->letter);
        text_add(out, ") words='%s' paths=%s ;;\n",
                 flag->choices ? replaced(out->arena, flag->choices, "|", " ") : "",
                 takes_path(flag) ? "yes" : "");
    }
    for (Command listed = 0; command == COMMAND_NONE && listed < COMMAND_NONE; listed++)
        text_add(&commands, " %s", command_name(listed));
    text_add(out, "    %s:*) flags='%s' words='%s' paths=%s ;;\n", name, flags.chars,
             commands.chars, takes_model(help) ? "yes" : "");
}

/* For a description in single quotes. */
static const char *for_zsh(Arena *arena, const char *text) {
    text = replaced(arena, replaced(arena, text, ":", "\\:"), "]", "\\]");
    return replaced(arena, text, "'", "'\\''");
}

static const char *zsh_value(Arena *arena, const FlagHelp *flag) {
    if (flag->choices)
        return string_format(arena, ":value:(%s)", replaced(arena, flag->choices, "|", " "));
    if (!flag->placeholder[0])
        return "";
    return string_format(arena, ":%s:%s", for_zsh(arena, flag->placeholder),
                         takes_path(flag) ? "_files" : " ");
}

/* An arm of a `case` on the command, which sets the specifications for _arguments. */
static void add_to_zsh(Text *out, Command command, const CommandHelp *help) {
    Arena *arena = out->arena;
    text_add(out, "%s)\n    specs=(\n", command == COMMAND_NONE ? "''" : command_name(command));
    FOR_EACH (flag, help->flags) {
        const char *rest =
            string_format(arena, "[%s]%s", for_zsh(arena, flag->about), zsh_value(arena, flag));
        text_add(out, "        '*%s%s'\n", flag->name, rest);
        if (flag->letter)
            text_add(out, "        '*-%c%s'\n", flag->letter, rest);
    }
    if (takes_model(help))
        text_add(out, "        '*:file:_files'\n");
    text_add(out, "    )\n");
    for (Command listed = 0; command == COMMAND_NONE && listed < COMMAND_NONE; listed++)
        text_add(out, "    listed+=('%s:%s')\n", command_name(listed),
                 for_zsh(arena, command_help(arena, listed).about));
    text_add(out, "    ;;\n");
}

static void write_all(void *templates) {
    static const struct {
        const char *name;
        void (*add)(Text *, Command, const CommandHelp *);
    } manuals[] = {
        {"taper.1", add_to_page}, {"taper.bash", add_to_bash}, {"taper.zsh", add_to_zsh}};
    Arena *arena = arena_create(NULL);
    for (int i = 0; i < COUNT_OF(manuals); i++) {
        Text commands = text_start(arena);
        for (Command command = 0; command <= COMMAND_NONE; command++) {
            CommandHelp help = command_help(arena, command);
            manuals[i].add(&commands, command, &help);
        }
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
