// Strings and lists for the host. Include this after the bindings.
#pragma once

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

// Like printf, into a new string. It also ends with a zero byte, which `len` does not count.
__attribute__((format(printf, 1, 2)))
static inline hostler_string_t hostler_format(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    assert(length >= 0);
    // The bindings never free an empty string.
    if (length == 0) return (hostler_string_t){(uint8_t *)"", 0};

    char *text = malloc((size_t)length + 1);
    assert(text);
    va_start(arguments, format);
    vsnprintf(text, (size_t)length + 1, format, arguments);
    va_end(arguments);
    return (hostler_string_t){(uint8_t *)text, (size_t)length};
}

// Strings from the host do not end with a zero byte. Print one with "%.*s" and this.
#define HOSTLER_TEXT(string) (int)(string).len, (const char *)(string).ptr

// Adds an item at the end of a list.
#define HOSTLER_PUSH(list, item) \
    ((list).ptr = realloc((list).ptr, ((list).len + 1) * sizeof *(list).ptr), \
     (list).ptr[(list).len++] = (item))
