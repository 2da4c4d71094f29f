// glibc 2.34 moved these from libdl into libc, and gave them new versions. Binding to the first
// ones lets a shim that was built with any glibc load with 2.28.
#pragma once

#include <dlfcn.h>

#ifdef __x86_64__
#define RDMASHIM_FIRST_GLIBC "GLIBC_2.2.5"
#else
#define RDMASHIM_FIRST_GLIBC "GLIBC_2.17"
#endif

__asm__(".symver dlsym, dlsym@" RDMASHIM_FIRST_GLIBC);
__asm__(".symver dlvsym, dlvsym@" RDMASHIM_FIRST_GLIBC);
__asm__(".symver dladdr, dladdr@" RDMASHIM_FIRST_GLIBC);
