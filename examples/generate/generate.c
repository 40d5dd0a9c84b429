/* Continues each prompt with the likeliest tokens of a language model that `taper compile` has made
 * into a library. See README.md. */
#include "model.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_TOKENS = 1 << 18, LONGEST_TOKEN = 255, LONGEST_PROMPT = 4096 };

/* The token that ends a text has no bytes. */
typedef struct {
    unsigned char length;
    unsigned char bytes[LONGEST_TOKEN];
} Token;

static Token vocabulary[MOST_TOKENS];
static int vocabulary_size;
static float scores[MOST_TOKENS];

static void stop(const char *message) {
    fflush(stdout);
    fprintf(stderr, "generate: %s\n", message);
    exit(1);
}

static void check(model_status status) {
    if (status != MODEL_OK)
        stop(model_last_error());
}

/* A token a line, in hexadecimal. */
static void read_vocabulary(const char *path) {
    FILE *file = fopen(path, "r");
    if (!file)
        stop("cannot open the vocabulary");
    char line[2 * LONGEST_TOKEN + 3];
    for (; fgets(line, sizeof line, file); vocabulary_size++) {
        size_t digits = strspn(line, "0123456789abcdef");
        if (vocabulary_size == MOST_TOKENS || digits % 2 || digits / 2 > LONGEST_TOKEN ||
            (line[digits] != '\n' && line[digits] != '\r'))
            stop("the vocabulary is not one that export.py wrote");
        vocabulary[vocabulary_size].length = (unsigned char)(digits / 2);
        for (size_t i = 0; i < digits; i += 2)
            vocabulary[vocabulary_size].bytes[i / 2] =
                (unsigned char)strtol((char[]){line[i], line[i + 1], '\0'}, NULL, 16);
    }
    fclose(file);
}

/* vocabulary_size if there is none. */
static int find_token(const char *bytes, int length) {
    int token = 0;
    while (token < vocabulary_size && (vocabulary[token].length != length ||
                                       memcmp(vocabulary[token].bytes, bytes, (size_t)length) != 0))
        token++;
    return token;
}

/* Byte-pair encoding. Tokens are numbered in the order that they were learned, so the neighbours to
 * join next are those that make the lowest. */
static int encode(const char *text, int64_t *tokens) {
    int count = (int)strlen(text);
    if (count < 1 || count > LONGEST_PROMPT)
        stop("a prompt is empty or too long");
    for (int i = 0; i < count; i++)
        if ((tokens[i] = find_token(text + i, 1)) == vocabulary_size)
            stop("a prompt has a byte that the vocabulary lacks");
    for (;; count--) {
        int lowest = vocabulary_size, place = 0;
        const char *start = text;
        for (int i = 0; i + 1 < count; start += vocabulary[tokens[i++]].length) {
            int joined =
                find_token(start, vocabulary[tokens[i]].length + vocabulary[tokens[i + 1]].length);
            if (joined < lowest) {
                lowest = joined;
                place = i;
            }
        }
        if (lowest == vocabulary_size)
            return count;
        memmove(tokens + place, tokens + place + 1, (size_t)(count - place - 1) * sizeof *tokens);
        tokens[place] = lowest;
    }
}

/* The instance's cache takes in the tokens, so each is given only once. */
static int64_t predict(model_instance *instance, const int64_t *tokens, int64_t count) {
    check(model_instance_bind(instance, (const int64_t *[]){(int64_t[]){1, count}}));
    check(model_instance_run(instance, (const void *[]){tokens}, (void *[]){scores}));
    int best = 0;
    for (int token = 1; token < vocabulary_size; token++)
        best = scores[token] > scores[best] ? token : best;
    return best;
}

static void complete(model_instance *instance, const char *prompt, long most) {
    static int64_t tokens[LONGEST_PROMPT];
    check(model_instance_reset(instance)); /* forgets the last prompt */
    int count = encode(prompt, tokens);
    fputs(prompt, stdout);
    for (long made = 0; made < most; made++, count = 1) {
        tokens[0] = predict(instance, tokens, count);
        if (!vocabulary[tokens[0]].length)
            break;
        fwrite(vocabulary[tokens[0]].bytes, 1, vocabulary[tokens[0]].length, stdout);
        fflush(stdout);
    }
    putchar('\n');
}

static void require_language_model(void) {
    const model_port *input = model_input(0), *output = model_output(0);
    if (MODEL_INPUT_COUNT != 1 || strcmp(input->dtype, "int64") != 0 || input->ndim != 2)
        stop("the model does not take a row of tokens");
    if (MODEL_OUTPUT_COUNT != 1 || strcmp(output->dtype, "float32") != 0 || output->ndim != 2 ||
        output->shape[0] != 1 || output->shape[1] < vocabulary_size ||
        output->shape[1] > MOST_TOKENS)
        stop("the model does not give a score for each token of the vocabulary");
}

int main(int argc, char **argv) {
    long most = argc > 3 ? strtol(argv[2], NULL, 10) : 0;
    if (most < 1) {
        fprintf(stderr, "usage: %s VOCABULARY.txt TOKENS PROMPT...\n", argv[0]);
        return 2;
    }
    read_vocabulary(argv[1]);
    require_language_model();
    model_program *program;
    model_instance *instance;
    check(model_program_create(NULL, &program));
    check(model_instance_create(program, &instance));
    for (int i = 3; i < argc; i++)
        complete(instance, argv[i], most);
    model_instance_free(instance);
    model_program_free(program);
    return 0;
}
