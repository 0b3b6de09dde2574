// Reading the devices that a driver lists under /sys/class. Include this after the bindings.
#pragma once

#include <ctype.h>
#include <string.h>

#include "text.h"

// Reads the first line of a file. One that is missing or empty gives false, and an empty `text`.
static inline bool hostler_read(const char *folder, const char *file, char *text, size_t size) {
    hostler_string_t path = hostler_format("%s/%s", folder, file);
    hostler_list_u8_t bytes;
    hostler_plugin_files_error_t error;
    size_t length = 0;
    if (hostler_plugin_files_read(&path, &bytes, &error)) {
        // Invalid UTF-8 in an answer would fail the whole call.
        for (; length + 1 < size && length < bytes.len && bytes.ptr[length] != '\n'; length++)
            text[length] = isprint(bytes.ptr[length]) ? (char)bytes.ptr[length] : '?';
        hostler_list_u8_free(&bytes);
    } else {
        hostler_plugin_files_error_free(&error);
    }
    hostler_string_free(&path);
    text[length] = '\0';
    return length > 0;
}

// The names in a folder. A missing folder has none: that is how absent hardware looks. Any other
// failure gives false, and a sentence in `why`.
static inline bool hostler_list(const char *folder, hostler_list_string_t *names,
                                hostler_string_t *why) {
    hostler_string_t path;
    hostler_string_set(&path, folder);
    hostler_plugin_files_error_t error;
    if (hostler_plugin_files_list(&path, names, &error)) return true;

    *names = (hostler_list_string_t){0};
    if (error.tag == HOSTLER_PLUGIN_FILES_ERROR_NOT_FOUND) return true;
    *why = error.tag == HOSTLER_PLUGIN_FILES_ERROR_DENIED
               ? hostler_format("cannot list %s: it is outside the plugin's grant", folder)
               : hostler_format("cannot list %s: %.*s", folder, HOSTLER_TEXT(error.val.failed));
    hostler_plugin_files_error_free(&error);
    return false;
}

// Whether a name is `prefix` and a number, and which.
static inline bool hostler_numbered(hostler_string_t name, const char *prefix, uint32_t *number) {
    size_t at = strlen(prefix);
    if (name.len <= at || name.len > at + 9 || memcmp(name.ptr, prefix, at) != 0) return false;
    for (*number = 0; at < name.len && isdigit(name.ptr[at]); at++)
        *number = *number * 10 + (uint32_t)(name.ptr[at] - '0');
    return at == name.len;
}

// Fills in a device's PCI address and NUMA node, if its entry's `device` link leads to a function.
static inline void hostler_locate(const char *entry, hostler_plugin_types_device_t *device) {
    hostler_string_t link = hostler_format("%s/device", entry), target;
    hostler_plugin_files_error_t error;
    if (hostler_plugin_files_resolve(&link, &target, &error)) {
        hostler_string_t path = hostler_format("%.*s", HOSTLER_TEXT(target));
        const char *name = strrchr((const char *)path.ptr, '/') + 1;
        int length = 0;
        sscanf(name, "%*x:%*2x:%*2x.%*1u%n", &length);
        if (length > 0 && name[length] == '\0')
            device->pci = (hostler_option_string_t){true, hostler_format("%s", name)};
        hostler_string_free(&path);
        hostler_string_free(&target);
    } else {
        hostler_plugin_files_error_free(&error);
    }
    hostler_string_free(&link);

    // The kernel writes -1 for unknown.
    char numa[10];
    if (hostler_read(entry, "device/numa_node", numa, sizeof numa) && isdigit(numa[0]))
        device->numa_node = (hostler_option_u32_t){true, (uint32_t)atoi(numa)};
}

// Gives a device a node of its own, and takes over `path`.
static inline void hostler_claim(hostler_plugin_types_device_t *device, hostler_string_t path) {
    hostler_plugin_types_device_node_t node = {path, HOSTLER_PLUGIN_TYPES_SCOPE_EXCLUSIVE};
    HOSTLER_PUSH(device->nodes, node);
}

// The devices' indexes, like "0,2".
static inline hostler_string_t hostler_indexes(const hostler_plugin_types_device_t *devices,
                                               size_t count) {
    hostler_string_t all = hostler_format("%s", "");
    for (size_t at = 0; at < count; at++) {
        hostler_string_t before = all;
        all = hostler_format("%.*s%s%u", HOSTLER_TEXT(before), at ? "," : "", devices[at].index);
        hostler_string_free(&before);
    }
    return all;
}
