/* A shim that implements the subset of Bionic, Android's C library, that the TFLite runtime uses, on x86-64 glibc. It
 * lets the tests load the APK's unmodified libtensorflowlite_jni.so into a desktop JVM.
 *
 * The generated forwards.h has FORWARD(name) for each function that the runtime imports. A function that differs
 * between Bionic and glibc is defined here as bionic_NAME. Every other one jumps directly to glibc. */
#define _GNU_SOURCE
#include <errno.h>
#include <malloc.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define FORWARD(name)                                                                                                  \
    __asm__(".text\n.ifndef bionic_" #name "\n.globl bionic_" #name "\n.type bionic_" #name ", @function\n"            \
            "bionic_" #name ": jmp " #name "@PLT\n.endif\n.symver bionic_" #name ", " #name "@LIBC\n");

/* stdin, stdout and stderr are elements of this array. */
char bionic___sF[3][152];

/* Maps stdout and stderr to /dev/null. The runtime only logs to them, and its errors reach Java as exceptions. */
static FILE *map_stream(void *file) {
    static FILE *null_stream;
    if (file != bionic___sF[1] && file != bionic___sF[2]) return file;
    return null_stream ? null_stream : (null_stream = fopen("/dev/null", "w"));
}

int bionic_fflush(void *file) { return fflush(map_stream(file)); }
int bionic_fputc(int character, void *file) { return fputc(character, map_stream(file)); }

size_t bionic_fwrite(const void *data, size_t size, size_t count, void *file) {
    return fwrite(data, size, count, map_stream(file));
}

int bionic_vfprintf(void *file, const char *format, va_list arguments) {
    return vfprintf(map_stream(file), format, arguments);
}

int bionic_fprintf(void *file, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int written = vfprintf(map_stream(file), format, arguments);
    va_end(arguments);
    return written;
}

/* XNNPACK's Android build requests less than the 64-byte alignment that its AVX-512 kernels need. */
static size_t clamp_alignment(size_t alignment) { return alignment < 64 ? 64 : alignment; }
void *bionic_memalign(size_t alignment, size_t size) { return memalign(clamp_alignment(alignment), size); }

int bionic_posix_memalign(void **result, size_t alignment, size_t size) {
    return posix_memalign(result, clamp_alignment(alignment), size);
}

int *bionic___errno(void) { return &errno; }
size_t bionic___strlen_chk(const char *text) { return strlen(text); }
void bionic_android_set_abort_message(const char *message) { fputs(message, stderr); }
int __android_log_vprint(int priority, const char *tag, const char *format, va_list arguments) { return 0; }

/* The runtime disables XNNPACK unless this property reports an SDK level. */
int bionic___system_property_get(const char *name, char *value) {
    return strlen(strcpy(value, strcmp(name, "ro.build.version.sdk") ? "" : "35"));
}

/* Translates Bionic's _SC_* constants, whose values differ from glibc's. */
long bionic_sysconf(int name) {
    switch (name) {
    case 0x27: case 0x28: return sysconf(_SC_PAGESIZE);
    case 0x60: return sysconf(_SC_NPROCESSORS_CONF);
    case 0x61: return sysconf(_SC_NPROCESSORS_ONLN);
    default: return -1;
    }
}

#include "forwards.h"
