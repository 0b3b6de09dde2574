/*
 * A cgroup's limit on a GPU's memory, as the driver keeps it on a kernel without dmem. See memacct.c
 * and os_cgroup_for_pid in NVIDIA's open kernel modules. The fake NVML and the fake libcuda share it.
 *
 * A folder stands for the driver's table, and so outlasts every process. It has a file for each
 * cgroup that was ever given a limit, which is named after the cgroup's id and holds "SOFT HARD".
 */

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define NO_LIMIT (~0ull)
enum { CGROUP_PATH = 4096 };

static int is_cgroup(const char *path) {
    char file[CGROUP_PATH + 32];
    snprintf(file, sizeof file, "%s/cgroup.procs", path);
    return !access(file, F_OK);
}

/* Cuts off the path's last name, and tells whether that leaves a cgroup. */
static int to_parent(char *cgroup) {
    char *last = strrchr(cgroup, '/');
    if (last) *last = 0;
    return last && is_cgroup(cgroup);
}

static FILE *open_entry(const char *table, const char *cgroup, const char *mode) {
    char file[CGROUP_PATH];
    struct stat found;
    if (stat(cgroup, &found)) return NULL;
    snprintf(file, sizeof file, "%s/%llu", table, (unsigned long long)found.st_ino);
    return fopen(file, mode);
}

/* Limits do not nest: only the nearest counts. */
static int nearest_limit(const char *table, const char *cgroup, unsigned long long *soft, unsigned long long *hard) {
    char at[CGROUP_PATH];
    snprintf(at, sizeof at, "%s", cgroup);
    do {
        FILE *entry = open_entry(table, at, "r");
        if (!entry) continue;
        int fields = fscanf(entry, "%llu %llu", soft, hard);
        fclose(entry);
        return fields == 2;
    } while (to_parent(at));
    return 0;
}
