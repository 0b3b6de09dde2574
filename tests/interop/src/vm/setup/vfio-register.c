/* Prints the status register of a virtio card, after setting it if a value is given.
 *
 *     vfio-register group ADDRESS GROUP [VALUE]   through VFIO, as a virtual machine would
 *     vfio-register hold ADDRESS GROUP VALUE      the same, and then again for each SIGUSR1
 *     vfio-register sysfs ADDRESS - [VALUE]       behind the driver's back, which root may do
 */
#include <err.h>
#include <fcntl.h>
#include <linux/pci_regs.h>
#include <linux/vfio.h>
#include <linux/virtio_pci.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

/* qemu puts virtio's common configuration at the start of this region. */
#define BAR 4
#define PAGE 4096

static long must(long result, const char *what) {
    if (result < 0) err(1, "%s", what);
    return result;
}

static int open_file(const char *format, const char *name) {
    char path[128];
    snprintf(path, sizeof path, format, name);
    return must(open(path, O_RDWR), path);
}

static volatile unsigned char *map(int config, off_t config_at, int memory, off_t memory_at) {
    unsigned short command = PCI_COMMAND_MEMORY;
    must(pwrite(config, &command, sizeof command, config_at + PCI_COMMAND), "PCI_COMMAND");
    void *page = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, memory, memory_at);
    if (page == MAP_FAILED) err(1, "mmap");
    return page;
}

static off_t region(int device, unsigned index) {
    struct vfio_region_info info = {.argsz = sizeof info, .index = index};
    must(ioctl(device, VFIO_DEVICE_GET_REGION_INFO, &info), "VFIO_DEVICE_GET_REGION_INFO");
    return info.offset;
}

static volatile unsigned char *through_vfio(const char *address, const char *number) {
    int container = open_file("/dev/vfio/%s", "vfio"), group = open_file("/dev/vfio/%s", number);
    must(ioctl(group, VFIO_GROUP_SET_CONTAINER, &container), "VFIO_GROUP_SET_CONTAINER");
    must(ioctl(container, VFIO_SET_IOMMU, VFIO_TYPE1v2_IOMMU), "VFIO_SET_IOMMU");
    int device = must(ioctl(group, VFIO_GROUP_GET_DEVICE_FD, address), "VFIO_GROUP_GET_DEVICE_FD");
    /* The device keeps the group in use, with no node left for a search of /proc to find. */
    close(group);
    return map(device, region(device, VFIO_PCI_CONFIG_REGION_INDEX), device, region(device, BAR));
}

static volatile unsigned char *through_sysfs(const char *address) {
    int config = open_file("/sys/bus/pci/devices/%s/config", address);
    return map(config, 0, open_file("/sys/bus/pci/devices/%s/resource4", address), 0);
}

int main(int count, char **words) {
    if (count < 4) errx(2, "too few arguments");
    sigset_t wanted;
    sigemptyset(&wanted);
    sigaddset(&wanted, SIGUSR1);
    sigprocmask(SIG_BLOCK, &wanted, NULL);
    volatile unsigned char *registers =
        strcmp(words[1], "sysfs") ? through_vfio(words[2], words[3]) : through_sysfs(words[2]);
    if (count > 4) registers[VIRTIO_PCI_COMMON_STATUS] = atoi(words[4]);
    do {
        printf("%d\n", registers[VIRTIO_PCI_COMMON_STATUS]);
        fflush(stdout);
    } while (!strcmp(words[1], "hold") && sigwaitinfo(&wanted, NULL) > 0);
}
