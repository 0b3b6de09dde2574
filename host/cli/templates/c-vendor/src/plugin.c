// Finds the cards that the driver lists in /sys/class/acme.
//
// A function frees its arguments. The bindings free its answer, which must come from malloc.

#include <hostler/discovery.h>
#include <hostler/sysfs.h>

#define DISCOVERY(name) exports_hostler_plugin_discovery_##name

static hostler_plugin_types_device_t describe(uint32_t index) {
    char entry[160], serial[64], model[128];
    snprintf(entry, sizeof entry, "/sys/class/acme/acme%u", index);
    bool has_serial = hostler_read(entry, "serial", serial, sizeof serial);
    hostler_read(entry, "model", model, sizeof model);
    hostler_plugin_types_device_t device = {
        .id = has_serial ? hostler_format("acme-%s", serial) : hostler_format("acme-%u", index),
        .index = index,
        .resource = hostler_format("example.com/acme"),
        .class_ = hostler_format("accelerator"),
        .model = hostler_format("%s", model),
    };
    hostler_locate(entry, &device);
    hostler_claim(&device, hostler_format("/dev/acme%u", index));
    return device;
}

bool DISCOVERY(discover)(DISCOVERY(findings_t) *findings, hostler_string_t *error) {
    hostler_list_string_t names;
    if (!hostler_list("/sys/class/acme", &names, error)) return false;
    *findings = (DISCOVERY(findings_t)){0};
    uint32_t index;
    for (size_t at = 0; at < names.len; at++)
        if (hostler_numbered(names.ptr[at], "acme", &index))
            HOSTLER_PUSH(findings->topology.devices, describe(index));
    if (findings->topology.devices.len == 0)
        HOSTLER_PUSH(findings->notes, hostler_format("the acme driver lists no cards"));
    hostler_list_string_free(&names);
    return true;
}

bool DISCOVERY(environment)(DISCOVERY(job_t) *job, DISCOVERY(needs_t) *needs,
                            hostler_string_t *error) {
    hostler_string_t indexes = hostler_indexes(job->devices.ptr, job->devices.len);
    DISCOVERY(variable_t) visible = {hostler_format("ACME_VISIBLE_DEVICES"), {true, indexes}};
    *needs = (DISCOVERY(needs_t)){0};
    HOSTLER_PUSH(needs->variables, visible);
    DISCOVERY(job_free)(job);
    return true;
}

// The driver does not say which processes compute.
bool DISCOVERY(processes)(DISCOVERY(device_t) *device, hostler_option_list_u32_t *processes,
                          hostler_string_t *error) {
    processes->is_some = false;
    DISCOVERY(device_free)(device);
    return true;
}

// The host calls these two only if the findings' `steps` name them.
bool DISCOVERY(prepare)(DISCOVERY(job_t) *job, hostler_string_t *error) {
    DISCOVERY(job_free)(job);
    return true;
}

bool DISCOVERY(clean_up)(DISCOVERY(device_t) *device, hostler_string_t *error) {
    DISCOVERY(device_free)(device);
    return true;
}
