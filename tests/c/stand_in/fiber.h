/* Threads that take turns. swapcontext makes a system call, so x86-64 has a switch of its own. */
#ifndef TAPER_TESTS_STAND_IN_FIBER_H
#define TAPER_TESTS_STAND_IN_FIBER_H

#include <stddef.h>

#if defined(__x86_64__)

typedef struct {
    void *stack;
} Fiber;

void fiber_switch(Fiber *from, Fiber *to);
__asm__(".text\n.hidden fiber_switch\n.globl fiber_switch\nfiber_switch:\n"
        "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "mov %rsp, (%rdi); mov (%rsi), %rsp\n"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
        "pop %rax; jmp *%rax\n");

/* The body must not return. The stack's end is a multiple of 16. */
static inline void fiber_start(Fiber *fiber, char *stack, size_t bytes, void (*body)(void)) {
    void (**top)(void) = (void (**)(void))(stack + bytes);
    top[-1] = NULL;
    top[-2] = body;
    fiber->stack = top - 8;
}

#else

#include <ucontext.h>

typedef ucontext_t Fiber;

static inline void fiber_switch(Fiber *from, Fiber *to) {
    swapcontext(from, to);
}

static inline void fiber_start(Fiber *fiber, char *stack, size_t bytes, void (*body)(void)) {
    getcontext(fiber);
    fiber->uc_stack = (stack_t){.ss_sp = stack, .ss_size = bytes};
    makecontext(fiber, body, 0);
}

#endif
#endif
