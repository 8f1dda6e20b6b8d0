    .globl wrapper
    .type wrapper, @function
wrapper:
    push %rbp
    sub $32, %rsp
    xor %ebp, %ebp
    call count_down
    add $32, %rsp
    pop %rbp
    ret
    .size wrapper, . - wrapper

    .type count_down, @function
count_down:
    push %rbx
    mov $1000000, %ebx
1:  dec %ebx
    jnz 1b
    pop %rbx
    ret
    .size count_down, . - count_down

    .section .note.GNU-stack, "", @progbits
