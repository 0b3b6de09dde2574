// Runs the plugin on the tree in node/. The hostler_plugin_files_ functions stand in for the host.

#include <dirent.h>
#include <limits.h>
#include <hostler/discovery.h>
#include <hostler/sysfs.h>

#define DISCOVERY(name) exports_hostler_plugin_discovery_##name

static char node[PATH_MAX], real[PATH_MAX];

// Leaves the file's place on this machine in `real`.
static bool find(hostler_string_t *path, hostler_plugin_files_error_t *error) {
    hostler_string_t inside = hostler_format("%s%.*s", node, HOSTLER_TEXT(*path));
    bool found = realpath((char *)inside.ptr, real);
    hostler_string_free(&inside);
    error->tag = HOSTLER_PLUGIN_FILES_ERROR_NOT_FOUND;
    return found;
}

bool hostler_plugin_files_resolve(hostler_string_t *path, hostler_string_t *target,
                                  hostler_plugin_files_error_t *error) {
    if (!find(path, error)) return false;
    *target = hostler_format("%s", real + strlen(node));
    return true;
}

bool hostler_plugin_files_read(hostler_string_t *path, hostler_list_u8_t *bytes,
                               hostler_plugin_files_error_t *error) {
    FILE *file = find(path, error) ? fopen(real, "r") : NULL;
    if (!file) return false;
    *bytes = (hostler_list_u8_t){0};
    for (int byte; (byte = fgetc(file)) != EOF;) HOSTLER_PUSH(*bytes, (uint8_t)byte);
    fclose(file);
    return true;
}

bool hostler_plugin_files_list(hostler_string_t *path, hostler_list_string_t *names,
                               hostler_plugin_files_error_t *error) {
    struct dirent **entries;
    int count = find(path, error) ? scandir(real, &entries, NULL, alphasort) : -1;
    if (count < 0) return false;
    *names = (hostler_list_string_t){0};
    for (int at = 0; at < count; free(entries[at++]))
        if (entries[at]->d_name[0] != '.')
            HOSTLER_PUSH(*names, hostler_format("%s", entries[at]->d_name));
    free(entries);
    return true;
}

static bool is(hostler_string_t string, const char *text) {
    return string.len == strlen(text) && memcmp(string.ptr, text, string.len) == 0;
}

int main(void) {
    hostler_string_t error;
    DISCOVERY(findings_t) findings;
    assert(realpath("node", node));
    assert(DISCOVERY(discover)(&findings, &error));

    // Each card is found with its node and its place.
    hostler_plugin_types_device_t *cards = findings.topology.devices.ptr;
    assert(findings.topology.devices.len == 2);
    assert(is(cards[1].id, "acme-SN1001"));
    assert(is(cards[1].nodes.ptr[0].path, "/dev/acme1"));
    assert(is(cards[1].pci.val, "0000:af:00.0") && cards[1].numa_node.val == 1);

    // A job is told which cards it has.
    DISCOVERY(job_t) job = {.devices = {cards, 2}};
    DISCOVERY(needs_t) needs;
    assert(DISCOVERY(environment)(&job, &needs, &error));
    assert(is(needs.variables.ptr[0].value.val, "0,1"));
    DISCOVERY(needs_free)(&needs);
}
