/* How to quantize. docs/quantization.md has the method. */
#ifndef TAPER_QUANT_OPTIONS_H
#define TAPER_QUANT_OPTIONS_H

#include <stdbool.h>
#include <stdint.h>

/* Whose conventions to follow: the codes' dtypes, and where tensors are quantized. */
typedef enum { PRESET_X86, PRESET_XNNPACK } Preset;

/* The observer, which finds an activation's range. In training, a histogram's stays as it was
 * calibrated. */
typedef enum { OBSERVER_HISTOGRAM, OBSERVER_MIN_MAX, OBSERVER_MOVING_AVERAGE } ObserverKind;

/* The plain one is torchao's: round-to-nearest (RTN) in min-max ranges, and one static scale for
 * each activation. */
typedef enum { METHOD_BEST, METHOD_PLAIN } QuantMethod;

enum { FREEZE_BY_DEFAULT = -1 };
/* A model that reads integers and gives so many scores at a time is taken for a language model. */
enum { LEAST_VOCABULARY = 8192 };

typedef struct {
    Preset preset;
    QuantMethod method;
    ObserverKind observer;
    int weight_bits; /* 8 or 4 */
    int64_t
        group_size; /* of the weights that share a scale: 0 for none, or negative for the default */
    int cache_bits; /* of a KV cache: 8, 16 or 32; or 0 for the default */
    bool per_tensor;   /* one scale for a whole weight, and not one for each channel */
    bool full_range;   /* of 8-bit weights, which then do not keep to short sums */
    bool weights_only; /* weight-only quantization: activations stay in float */
    /* Trains as torchao does, for comparison with it: from empty observers, and with a scale
     * formula that is not the one that is deployed. */
    bool like_torchao;
    /* How many steps of training move the batch norms' statistics, and the observers. */
    int64_t freeze_norms_after, freeze_observers_after;
    /* Patterns, as fnmatch takes them, for the layers to leave in float. A module's name stands for
     * everything in it. One that matches nothing is rejected. */
    int skip_count;
    const char *const *skip;
    /* Whether a model past these bounds is refused. Each is negative for its default. */
    bool checks;
    bool widens;              /* layers, until it keeps them */
    double max_drop, min_snr; /* in points of accuracy, and in decibels */
} QuantOptions;

/* By Preset, QuantMethod and ObserverKind. */
extern const char *const preset_names[2], *const method_names[2], *const observer_names[3];

QuantOptions default_quant_options(QuantMethod method, bool trains);

#endif
