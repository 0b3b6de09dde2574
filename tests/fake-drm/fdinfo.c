/*
 * Stands in for a DRM driver's part of /proc/PID/fdinfo, in a program that has it in LD_PRELOAD.
 * If the folder that FAKE_DRM names has a file PID, that process's descriptors look like one client
 * of i915. The file has the client's id, its load in percent, and its memory in MiB.
 */

#define _GNU_SOURCE
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static int open_client(const char *folder, int pid) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%d", folder, pid);
    FILE *client = fopen(path, "re");
    if (!client) return -1;
    int id, percent, mib, fields = fscanf(client, "%d %d %d", &id, &percent, &mib);
    fclose(client);
    if (fields != 3) return -1;

    struct timespec now;
    clock_gettime(CLOCK_BOOTTIME, &now);
    long long busy = (now.tv_sec * 1000000000LL + now.tv_nsec) / 100 * percent;
    int file = memfd_create("fdinfo", MFD_CLOEXEC);
    dprintf(file,
            "pos:\t0\nflags:\t0100002\ndrm-driver:\ti915\ndrm-client-id:\t%d\n"
            "drm-resident-system0:\t4 MiB\ndrm-resident-local0:\t%d MiB\n"
            "drm-engine-render:\t%lld ns\ndrm-engine-copy:\t0 ns\n",
            id, mib, busy);
    lseek(file, 0, SEEK_SET);
    return file;
}

int open64(const char *path, int flags, ...) {
    const char *folder = getenv("FAKE_DRM");
    int pid, descriptor;
    if (folder && sscanf(path, "/proc/%d/fdinfo/%d", &pid, &descriptor) == 2) {
        int file = open_client(folder, pid);
        if (file >= 0) return file;
    }
    va_list rest;
    va_start(rest, flags);
    int mode = flags & (O_CREAT | O_TMPFILE) ? va_arg(rest, int) : 0;
    va_end(rest);
    return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}
