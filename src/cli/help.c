#include "cli/help.h"

#include <stdbool.h>
#include <string.h>

const taper_option *flag_at(const taper_workflow *workflow, int index) {
    const taper_option *option;
    for (int i = 0; (option = taper_option_at(workflow ? workflow->name : NULL, i)); i++)
        if (option->flag && !index--)
            break;
    return option;
}

char flag_letter(const taper_option *option) {
    static const char *const shortened[] = {"--output", "--quiet", "--help"};
    for (size_t i = 0; i < sizeof shortened / sizeof *shortened; i++)
        if (strcmp(option->flag, shortened[i]) == 0)
            return option->flag[2];
    return 0;
}

const char *flag_about(char line[HELP_LINE_BYTES], const taper_option *option) {
    if (option->default_value && option->placeholder[0])
        snprintf(line, HELP_LINE_BYTES, "%s (%s)", option->help, option->default_value);
    else
        snprintf(line, HELP_LINE_BYTES, "%s", option->help);
    return line;
}

const char *help_synopsis(char line[HELP_LINE_BYTES], const taper_workflow *workflow) {
    snprintf(line, HELP_LINE_BYTES, "%s%s%s", workflow->command,
             workflow->takes_model ? " MODEL" : "",
             workflow->takes_inputs ? " [INPUT...]"
             : workflow->takes_data ? " --data DATA"
                                    : "");
    return line;
}

void help_print_details(FILE *stream, const taper_workflow *workflow) {
    fprintf(stream, "%s.\n", workflow->about);
    if (workflow->takes_inputs)
        fprintf(stream,
                "\nINPUT is a .npy array or a picture for each input in order, or "
                "one\n.npz or .safetensors file that holds them by name.\n%s\n",
                workflow->function == taper_run
                    ? "A model with one input takes any number of pictures."
                    : "With none, inputs are made up.");
    if (workflow->takes_data)
        fputs("\nDATA is a .npz or .safetensors file with x (or the inputs by name) and "
              "y (or the\nloss's targets by name), or a folder of class folders of pictures.\n",
              stream);
    if (workflow->function == taper_quantize)
        fputs("\nWithout --epochs or --steps it only calibrates. Neither needs labels: x alone\n"
              "will do, or a flat folder.\n",
              stream);
}

static void print_flag(FILE *stream, const taper_option *option, int width) {
    char letter[] = {'-', flag_letter(option), ',', '\0'}, usage[HELP_LINE_BYTES],
         about[HELP_LINE_BYTES];
    int length = snprintf(usage, sizeof usage, "%s %s", option->flag, option->placeholder);
    fprintf(stream, "  %-4s", letter[1] ? letter : "");
    if (length >= width && option->placeholder[0])
        fprintf(stream, "%s\n%*s", usage, 6 + width, "");
    else
        fprintf(stream, "%-*s", width, usage);
    fprintf(stream, "%s\n", flag_about(about, option));
}

void help_print(FILE *stream, const taper_workflow *workflow) {
    char line[HELP_LINE_BYTES];
    if (workflow) {
        fprintf(stream, "Usage: taper %s [OPTION...]\n\n", help_synopsis(line, workflow));
        help_print_details(stream, workflow);
    } else {
        fputs("Usage: taper COMMAND [OPTION...]\n\n"
              "Compiles and runs a .pt2 model from torch.export.save, without Python.\n\n"
              "Commands ('taper COMMAND --help' lists the options of each):\n",
              stream);
        const taper_workflow *listed;
        for (int i = 0; (listed = taper_workflow_at(i)); i++)
            fprintf(stream, "  %-28s%s\n", help_synopsis(line, listed), listed->about);
    }
    fputs("\nOptions:\n", stream);
    const taper_option *option;
    for (int i = 0; (option = flag_at(workflow, i)); i++)
        print_flag(stream, option,
                   workflow && (workflow->takes_data || workflow->function == taper_tune) ? 28
                                                                                          : 22);
}
