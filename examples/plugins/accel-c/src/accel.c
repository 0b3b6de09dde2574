// A vendor plugin in C: finds the devices of the kernel's `accel` class, where the drivers of NPUs
// and AI cards list theirs. It needs no grant.

#include <hostler/discovery.h>
#include <hostler/sysfs.h>

#define DISCOVERY(name) exports_hostler_plugin_discovery_##name

// Devices of one resource must be able to stand in for each other, so each product is its own.
static bool describe(uint32_t index, hostler_plugin_types_device_t *device) {
    char entry[48], vendor[8], product[8];
    snprintf(entry, sizeof entry, "/sys/class/accel/accel%u", index);
    *device = (hostler_plugin_types_device_t){.index = index};
    hostler_locate(entry, device);
    // Only a PCI function's nodes may be claimed without a grant.
    if (!device->pci.is_some) return false;

    hostler_read(entry, "device/vendor", vendor, sizeof vendor);
    hostler_read(entry, "device/device", product, sizeof product);
    unsigned vendor_id = 0, product_id = 0;
    if (sscanf(vendor, "%x", &vendor_id) != 1 || sscanf(product, "%x", &product_id) != 1) {
        // Left out, it would be open to every job.
        device->withheld.is_some = true;
        device->withheld.val = hostler_format("its PCI ids cannot be read");
    }
    device->id = hostler_format("accel-%.*s", HOSTLER_TEXT(device->pci.val));
    device->resource = hostler_format("example.com/accel-%04x-%04x", vendor_id, product_id);
    device->class_ = hostler_format("accel");
    device->model = hostler_format("PCI %04x:%04x", vendor_id, product_id);
    hostler_claim(device, hostler_format("/dev/accel/accel%u", index));
    return true;
}

bool DISCOVERY(discover)(DISCOVERY(findings_t) *findings, hostler_string_t *error) {
    hostler_list_string_t names;
    if (!hostler_list("/sys/class/accel", &names, error)) return false;
    *findings = (DISCOVERY(findings_t)){0};
    for (size_t at = 0; at < names.len; at++) {
        uint32_t index;
        hostler_plugin_types_device_t device;
        if (!hostler_numbered(names.ptr[at], "accel", &index)) continue;
        if (describe(index, &device))
            HOSTLER_PUSH(findings->topology.devices, device);
        else
            HOSTLER_PUSH(findings->notes, hostler_format("accel%u is not on the PCI bus", index));
    }
    if (names.len == 0) HOSTLER_PUSH(findings->notes, hostler_format("/sys/class/accel is empty"));
    hostler_list_string_free(&names);
    return true;
}

bool DISCOVERY(environment)(DISCOVERY(job_t) *job, DISCOVERY(needs_t) *needs,
                            hostler_string_t *error) {
    hostler_string_t indexes = hostler_indexes(job->devices.ptr, job->devices.len);
    DISCOVERY(variable_t) visible = {hostler_format("ACCEL_VISIBLE_DEVICES"), {true, indexes}};
    *needs = (DISCOVERY(needs_t)){0};
    HOSTLER_PUSH(needs->variables, visible);
    DISCOVERY(job_free)(job);
    return true;
}

// The class does not say which processes compute.
bool DISCOVERY(processes)(DISCOVERY(device_t) *device, hostler_option_list_u32_t *processes,
                          hostler_string_t *error) {
    processes->is_some = false;
    DISCOVERY(device_free)(device);
    return true;
}

// The findings name no steps, so the host never calls these two.
bool DISCOVERY(prepare)(DISCOVERY(job_t) *job, hostler_string_t *error) {
    DISCOVERY(job_free)(job);
    return true;
}

bool DISCOVERY(clean_up)(DISCOVERY(device_t) *device, hostler_string_t *error) {
    DISCOVERY(device_free)(device);
    return true;
}
