/* --help, and the list of flags for the manual page and the completions. */
#include "cli/flags.h"

#include <string.h>

static const char *synopsis(Arena *arena, Command command) {
    return string_format(arena, "%s%s%s", command_table[command].name,
                         command_table[command].takes_model ? " MODEL" : "",
                         command_table[command].takes_inputs ? " [INPUT...]"
                         : WITH_DATA & 1 << command          ? " --data DATA"
                                                             : "");
}

void options_help(Text *text, Command command) {
    if (command == COMMAND_NONE) {
        text_add(text, "Usage: taper COMMAND [OPTION...]\n\n"
                       "Compiles and runs a .pt2 model from torch.export.save, without Python.\n\n"
                       "Commands ('taper COMMAND --help' lists the options of each):\n");
        for (Command listed = 0; listed < COMMAND_NONE; listed++)
            text_add(text, "  %-28s%s\n", synopsis(text->arena, listed),
                     command_table[listed].about);
    } else {
        text_add(text, "Usage: taper %s [OPTION...]\n\n%s.\n", synopsis(text->arena, command),
                 command_table[command].about);
        if (command_table[command].takes_inputs)
            text_add(text,
                     "\nINPUT is a .npy array or a picture for each input in order, or "
                     "one\n.npz or .safetensors file that holds them by name.\n%s\n",
                     command == COMMAND_run ? "A model with one input takes any number of pictures."
                                            : "With none, inputs are made up.");
        if (WITH_DATA & 1 << command)
            text_add(text,
                     "\nDATA is a .npz or .safetensors file with x (or the inputs by name) and "
                     "y, or a\nfolder of class folders of pictures.\n");
        if (command == COMMAND_quantize)
            text_add(text, "\nWithout --epochs or --steps it only calibrates, which needs no "
                           "labels: x alone\nwill do, or a flat folder.\n");
    }
    text_add(text, "\nOptions:\n");
    for (const Flag *flag = flag_table; flag < flag_table + flag_count; flag++) {
        if (!flag_applies(flag, command))
            continue;
        const char *letter = flag->letter ? string_format(text->arena, "-%c,", flag->letter) : "";
        const char *usage = string_format(text->arena, "%s %s", flag->name, flag->placeholder);
        int width = WITH_DATA & 1 << command ? 28 : 22;
        if ((int)strlen(usage) >= width && flag->value != VALUE_NONE) {
            text_add(text, "  %-4s%s\n", letter, usage);
            letter = usage = "";
        }
        text_add(text, "  %-4s%-*s%s\n", letter, width, usage, flag->about);
    }
}

static const char *choices_of(Arena *arena, const Flag *flag) {
    if (flag->value != VALUE_STAGE)
        return flag->value == VALUE_CHOICE ? flag->placeholder : NULL;
    Text stages = text_start(arena);
    for (Stage stage = STAGE_GRAPH; stage <= STAGE_BINARY; stage++)
        text_add(&stages, "%s%s", stages.length ? "|" : "", stage_words[stage]);
    return stages.chars;
}

CommandHelp command_help(Arena *arena, Command command) {
    CommandHelp help = {.synopsis = ""};
    for (const Flag *flag = flag_table; flag < flag_table + flag_count; flag++)
        if (flag_applies(flag, command))
            PUSH(arena, help.flags,
                 ((FlagHelp){flag->name, flag->letter, flag->placeholder, choices_of(arena, flag),
                             flag->about}));
    if (command == COMMAND_NONE)
        return help;
    Text whole = text_start(arena);
    options_help(&whole, command);
    const char *start = strstr(whole.chars, command_table[command].about);
    help.synopsis = synopsis(arena, command);
    help.about = command_table[command].about;
    help.details = string_format(arena, "%.*s", (int)(strstr(start, "\nOptions:") - start), start);
    return help;
}
