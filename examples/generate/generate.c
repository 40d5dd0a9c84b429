/* Continues each prompt with a language model's likeliest tokens. See README.md. */
#include <taper.h>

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

static void check(taper_status status) {
    if (status != TAPER_OK)
        stop(taper_last_error());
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
static int64_t predict(taper_instance *instance, int64_t *tokens, int64_t count) {
    DLTensor input = {tokens, {kDLCPU, 0}, 2, {kDLInt, 64, 1}, (int64_t[]){1, count}, NULL, 0};
    DLTensor output = {.data = scores};
    check(taper_instance_bind(instance, &input, 1, &output, 1));
    if (output.dtype.code != kDLFloat || output.dtype.bits != 32 || output.ndim != 2 ||
        output.shape[0] != 1 || output.shape[1] < vocabulary_size || output.shape[1] > MOST_TOKENS)
        stop("the model does not give a score for each token of the vocabulary");
    check(taper_instance_run(instance, &input, 1, &output, 1));
    int best = 0;
    for (int token = 1; token < vocabulary_size; token++)
        best = scores[token] > scores[best] ? token : best;
    return best;
}

static void complete(taper_instance *instance, const char *prompt, long most) {
    static int64_t tokens[LONGEST_PROMPT];
    check(taper_instance_reset(instance)); /* forgets the last prompt */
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

int main(int argc, char **argv) {
    long most = argc > 4 ? strtol(argv[3], NULL, 10) : 0;
    if (most < 1) {
        fprintf(stderr, "usage: %s MODEL.pt2 VOCABULARY.txt TOKENS PROMPT...\n", argv[0]);
        return 2;
    }
    read_vocabulary(argv[2]);
    taper_model *model;
    taper_program *program;
    taper_instance *instance;
    check(taper_model_load(argv[1], &model));
    check(taper_program_create(model, NULL, &program));
    check(taper_instance_create(program, &instance));
    for (int i = 4; i < argc; i++)
        complete(instance, argv[i], most);
    taper_instance_free(instance);
    taper_program_free(program);
    taper_model_free(model);
    return 0;
}
