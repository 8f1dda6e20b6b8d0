# PPC64 ELFv1: each function's symbol points at a descriptor in .opd, which points at its code.
    .macro function name
    .section .opd, "aw"
    .align 3
    .globl \name
\name:
    .quad .L.\name, .TOC.@tocbase, 0
    .text
    .type \name, @function
.L.\name:
    .endm

    function _start
    bl second
    nop
    nop
    blr
    .size _start, . - .L._start

    function second
    nop
    nop
    nop
    blr
    .size second, . - .L.second
