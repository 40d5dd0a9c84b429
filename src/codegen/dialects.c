#include "codegen/dialects.h"

extern const char prelude_vectors[], prelude_memory[], prelude_functions[],
    prelude_wide_functions[], prelude_dots[], prelude_packed[], prelude_ordering[],
    prelude_gpu_types[], prelude_gpu_cuda[], prelude_gpu_hopper[], prelude_gpu_hip[],
    prelude_gpu_opencl[], prelude_gpu_portable[];

static const Syntax c_syntax = {
    .declaration = "$type$name$extents",
    .definition = "$type$name$extents = $value",
    .end = ";",
    .block = "{",
    .branch = "if ($condition) {",
    .loop = "${unroll}for ($type$name = $start; $name < $end; $name += $stride) {",
    .close = "}",
    .cast = "($type)$value",
    .vector_cast = "CONVERT($value, $type)",
    .mask = "-($left$sign$right)",
    .vector_mask = "CONVERT($left$sign$right, vi32)",
};

static const Syntax text_syntax = {
    .declaration = "$name: $type$extents",
    .definition = "$name: $type$extents = $value",
    .end = "",
    .block = "block",
    .branch = "if $condition",
    .loop = "for $name in $start..$end by $stride$unroll",
    .cast = "($type)$value",
    .vector_cast = "($type)$value",
    .mask = "mask($left$sign$right)",
    .vector_mask = "mask($left$sign$right)",
};

/* The order of the parameters is codegen/gpu/launch.h's. */
#define GPU_PARAMETERS(space) \
    "void KERNEL(${parameters}i64 $iteration, " space "u8 *scratch, " space \
    "i64 *fault, i32 launch) {"
#define GPU_SPELLINGS \
    .syntax = &c_syntax, .size = "i64 size$number, ", \
    .open_size = "${type}s$number = size$number;", \
    .fault = "report(fault, launch, $site, $index, $extent)", \
    .unroll = {"", "UNROLL ", "UNROLL_4 ", "ROLLED "}, .infinity = "f32_of_u32(0x7f800000u)", \
    .nan = "f32_of_u32(0x7fc00000u)"
#define CUDA_AND_HIP_SPELLINGS \
    GPU_SPELLINGS, .buffer = "$type$name, ", .read_only_buffer = "${type}__restrict__ $name, "

const Spelling dialects[DIALECT_COUNT] = {
    [DIALECT_C] =
        {
            .syntax = &c_syntax,
            .preludes = {prelude_vectors, prelude_memory, prelude_functions, prelude_wide_functions,
                         prelude_dots, prelude_packed, prelude_ordering},
            .head =
                "void KERNEL(void *const *buffers, const i64 *sizes, i64 $iteration, i64 begin, "
                "i64 end, i64 *fault) {",
            .open_buffer = "$type$name = buffers[$number];",
            .open_size = "${type}s$number = sizes[$number];",
            .fault = "fault[0] = $site, fault[1] = $index, fault[2] = $extent; return",
            .rare_branch = "if (__builtin_expect($condition, 0)) {",
            .math_prefix = "__builtin_",
            .f32_suffix = "f",
            .log_gamma = "log_gamma", /* lgamma writes a global variable */
            .infinity = "__builtin_inf()",
            .nan = "__builtin_nan(\"\")",
            .integers_wrap = true,
        },
    [DIALECT_CUDA] =
        {
            CUDA_AND_HIP_SPELLINGS,
            .preludes = {prelude_gpu_types, prelude_gpu_cuda, prelude_gpu_hopper,
                         prelude_gpu_portable},
            .head = "extern \"C\" __global__ __launch_bounds__($threads, 1) " GPU_PARAMETERS(""),
            .shared_array = "DYNAMIC_SHARED(shared);",
            .thread = "threadIdx.x",
            .block = "blockIdx.x",
            .barrier = "__syncthreads()",
            .f32_suffix = "f",
        },
    [DIALECT_HIP] =
        {
            CUDA_AND_HIP_SPELLINGS,
            .preludes = {prelude_gpu_types, prelude_gpu_hip, prelude_gpu_portable},
            .head =
                "extern \"C\" __global__ __attribute__((amdgpu_flat_work_group_size(1, $threads))) "
                "$occupancy" GPU_PARAMETERS(""),
            .occupancy = "__attribute__((amdgpu_waves_per_eu($waves))) ",
            .shared_array = "__shared__ u8 shared[$bytes] ALIGNED(128);",
            .thread = "__builtin_amdgcn_workitem_id_x()",
            .block = "__builtin_amdgcn_workgroup_id_x()",
            .barrier = "sync_block()",
            .math_prefix = "__ocml_",
            .f32_suffix = "_f32",
            .f64_suffix = "_f64",
        },
    [DIALECT_OPENCL] =
        {
            GPU_SPELLINGS,
            .preludes = {prelude_gpu_types, prelude_gpu_opencl, prelude_gpu_portable},
            .head =
                "__kernel __attribute__((reqd_work_group_size($threads, 1, 1))) " GPU_PARAMETERS(
                    "__global "),
            /* Version 1.2 takes memory objects, and no pointer into one. */
            .buffer = "__global u8 *${name}_object, i64 ${name}_offset, ",
            .open_buffer = "$type$name = ($type)(${name}_object + ${name}_offset);",
            .shared_array = "__local u8 shared[$bytes] ALIGNED(16);",
            .spaces = {[SPACE_GLOBAL] = "__global ", [SPACE_SHARED] = "__local "},
            .thread = "(u32)get_local_id(0)",
            .block = "(u32)get_group_id(0)",
            .barrier = "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)",
        },
    [DIALECT_LOOPS] =
        {
            .syntax = &text_syntax,
            .head = "function($iteration)",
            .open_buffer = "$name: $type = buffer $number",
            .open_size = "s$number: $type = size $number",
            .shared_array = "shared: u8[$bytes]",
            .spaces = {[SPACE_SHARED] = "shared "},
            .thread = "thread_id",
            .block = "block_id",
            .barrier = "barrier",
            .fault = "fault($site, $index, $extent)",
            .unroll = {"", ", unrolled", ", unrolled by 4", ", rolled"},
            .infinity = "inf",
            .nan = "nan",
            .integers_wrap = true,
        },
};
