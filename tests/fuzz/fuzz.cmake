# The targets are part of every test build, which replays their corpus. `fuzz` needs Clang and
# TAPER_SANITIZE=...,fuzzer-no-link; elsewhere its sources only get their warnings and their lint.
add_library(fuzz_targets STATIC tests/fuzz/targets.c tests/fuzz/exercise.c)
target_include_directories(fuzz_targets PUBLIC tests)
target_link_libraries(fuzz_targets PUBLIC test_support)

add_executable(fuzz_seeds tests/fuzz/seeds.c)
if(TAPER_SANITIZE MATCHES fuzzer)
  add_executable(fuzz tests/fuzz/entry.c tests/fuzz/mutate.c)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
  # Tracing comparisons would take half of the time, and the mutators know the edge values anyway.
  target_compile_options(objects PRIVATE -fno-sanitize-coverage=trace-cmp,stack-depth)
  target_compile_options(test_support PUBLIC -fno-sanitize=fuzzer-no-link)
else()
  add_library(fuzz OBJECT tests/fuzz/entry.c tests/fuzz/mutate.c)
endif()
target_link_libraries(fuzz PRIVATE fuzz_targets)
target_link_libraries(fuzz_seeds PRIVATE fuzz_targets)
