#include "cli/arguments.h"

#include "cli/help.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

enum { MAX_SUGGESTED_LENGTH = 32, MAX_FLAG_BYTES = 128 };

/* The words are the user's, so what a terminal would obey is written as \xNN. */
__attribute__((format(printf, 2, 3))) static int refuse(Arguments *arguments, const char *format,
                                                        ...) {
    char text[MESSAGE_BYTES / 4], *out = arguments->problem;
    va_list list;
    va_start(list, format);
    vsnprintf(text, sizeof text, format, list);
    va_end(list);
    for (const char *at = text; *at;) {
        utf8proc_int32_t point;
        int length = (int)utf8proc_iterate((const utf8proc_uint8_t *)at, -1, &point);
        bool is_plain = length > 0 && utf8proc_category(point) != UTF8PROC_CATEGORY_CC;
        out += is_plain ? snprintf(out, 5, "%.*s", length, at)
                        : snprintf(out, 5, "\\x%02x", (unsigned char)*at);
        at += is_plain ? length : 1;
    }
    return STATUS_USAGE;
}

static int take_status(Arguments *arguments, taper_status status) {
    if (status == TAPER_OK)
        return STATUS_SUCCESS;
    snprintf(arguments->problem, sizeof arguments->problem, "%s", taper_last_error());
    return status == TAPER_ERROR_INVALID ? STATUS_USAGE : STATUS_FAILURE;
}

static int least_of(int a, int b) {
    return a < b ? a : b;
}

/* Insertions, deletions, replacements and swaps of neighbours. */
static int edit_distance(const char *a, const char *b) {
    int cost[MAX_SUGGESTED_LENGTH + 1][MAX_SUGGESTED_LENGTH + 1] = {{0}};
    int rows = (int)strnlen(a, MAX_SUGGESTED_LENGTH);
    int columns = (int)strnlen(b, MAX_SUGGESTED_LENGTH);
    for (int i = 0; i <= rows; i++) {
        for (int j = 0; j <= columns; j++) {
            int best = i + j;
            if (i && j)
                best = least_of(cost[i - 1][j - 1] + (a[i - 1] != b[j - 1]),
                                least_of(cost[i - 1][j], cost[i][j - 1]) + 1);
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                best = least_of(best, cost[i - 2][j - 2] + 1);
            cost[i][j] = best;
        }
    }
    return cost[rows][columns];
}

/* The known word that is nearest to an unknown one. */
typedef struct {
    const char *word, *nearest;
    int distance;
} Suggestion;

static void consider(Suggestion *suggestion, const char *known) {
    const char *bare = suggestion->word + strspn(suggestion->word, "-");
    const char *name = known + strspn(known, "-");
    int limit = suggestion->nearest ? suggestion->distance : strlen(bare) > 4 ? 3 : 2;
    bool related =
        bare[0] && strncmp(name, bare, (size_t)least_of((int)strlen(name), (int)strlen(bare))) == 0;
    int distance = least_of(edit_distance(bare, name), related ? 1 : limit);
    if (distance < limit)
        *suggestion = (Suggestion){suggestion->word, known, distance};
}

static int refuse_unknown(Arguments *arguments, const char *noun, const Suggestion *suggestion) {
    if (!suggestion->nearest)
        return refuse(arguments, "unknown %s '%.100s'", noun, suggestion->word);
    return refuse(arguments, "unknown %s '%.100s'; did you mean '%s'?", noun, suggestion->word,
                  suggestion->nearest);
}

static int take_command(Arguments *arguments, const char *word) {
    Suggestion suggestion = {.word = word};
    const taper_workflow *workflow;
    for (int i = 0; (workflow = taper_workflow_at(i)); i++) {
        if (strcmp(word, workflow->command) == 0) {
            arguments->workflow = workflow;
            return STATUS_SUCCESS;
        }
        consider(&suggestion, workflow->command);
    }
    const char *ending = strrchr(word, '.');
    if (ending && strcmp(ending, ".pt2") == 0)
        return refuse(arguments, "a command comes first, as in 'taper run %.1000s'", word);
    return refuse_unknown(arguments, "command", &suggestion);
}

static const taper_option *find_flag(const taper_workflow *workflow, const char *word) {
    const taper_option *option;
    for (int i = 0; (option = flag_at(workflow, i)); i++)
        if (strcmp(word, option->flag) == 0 ||
            (flag_letter(option) && word[1] == flag_letter(option) && !word[2]))
            return option;
    return NULL;
}

static int refuse_flag(Arguments *arguments, const char *word) {
    const taper_workflow *own = arguments->workflow, *other;
    for (int i = 0; (other = taper_workflow_at(i)); i++)
        if (find_flag(other, word))
            return own ? refuse(arguments, "'taper %s' does not take %s", own->command, word)
                       : refuse(arguments, "a command must come before %s", word);
    Suggestion suggestion = {.word = word};
    const taper_option *option;
    for (int i = 0; (option = flag_at(own, i)); i++)
        consider(&suggestion, option->flag);
    return refuse_unknown(arguments, "option", &suggestion);
}

/* Moves `*words` on to its value, if that is the next word. */
static int take_flag(Arguments *arguments, char ***words) {
    const char *word = **words, *value = strchr(word, '=');
    char flag[MAX_FLAG_BYTES];
    snprintf(flag, sizeof flag, "%.*s", (int)strcspn(word, "="), word);
    const taper_option *option = find_flag(arguments->workflow, flag);
    if (!option)
        return refuse_flag(arguments, flag);
    const char *next = (*words)[1];
    if (value)
        value++;
    else if (option->placeholder[0] && next && strncmp(next, "--", 2) != 0)
        value = *++*words;
    arguments->json |= strcmp(option->flag, "--json") == 0;
    arguments->quiet |= strcmp(option->flag, "--quiet") == 0;
    arguments->help |= strcmp(option->flag, "--help") == 0;
    arguments->version |= strcmp(option->flag, "--version") == 0;
    arguments->list |= strcmp(option->flag, "--list") == 0;
    return take_status(arguments, taper_options_set_flag(arguments->options, option, value));
}

static int take_operand(Arguments *arguments, const char *word) {
    const taper_workflow *workflow = arguments->workflow;
    if (!workflow && strcmp(word, "help") != 0)
        return take_command(arguments, word);
    if (!workflow)
        arguments->help = true;
    else if (!word[0])
        return refuse(arguments, "a file's name is empty");
    else if (workflow->takes_model && !arguments->model)
        arguments->model = word;
    else if (workflow->takes_inputs)
        return take_status(arguments, taper_options_add(arguments->options, "inputs", word));
    else
        return refuse(arguments, "unexpected argument '%.1000s'", word);
    return STATUS_SUCCESS;
}

int arguments_parse(char **words, Arguments *arguments) {
    int status = take_status(arguments, taper_options_create(&arguments->options));
    /* So that messages speak of flags, though none may be given. */
    if (!status)
        status = take_status(arguments,
                             taper_options_set_flag(arguments->options, flag_at(NULL, 0), NULL));
    for (bool only_operands = false; !status && *words; words++) {
        if (only_operands || (*words)[0] != '-' || !(*words)[1])
            status = take_operand(arguments, *words);
        else if (strcmp(*words, "--") == 0)
            only_operands = true;
        else
            status = take_flag(arguments, &words);
    }
    if (status || arguments->help || arguments->version)
        return status;
    if (!arguments->workflow)
        return refuse(arguments, "a command is needed");
    if (arguments->workflow->takes_model && !arguments->model && !arguments->list)
        return refuse(arguments, "a model is needed: a .pt2 file from torch.export.save");
    return take_status(arguments,
                       taper_options_check(arguments->options, arguments->workflow->name));
}
