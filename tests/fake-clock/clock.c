/*
 * Moves the wall clock of a program that has it in LD_PRELOAD, and leaves the machine's alone.
 * The file that FAKE_CLOCK names holds the seconds to add, and is read afresh on each call.
 */

#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    long result = syscall(SYS_clock_gettime, clock, time), seconds;
    const char *path = clock == CLOCK_REALTIME ? getenv("FAKE_CLOCK") : NULL;
    FILE *file = path ? fopen(path, "re") : NULL;
    if (file) {
        if (fscanf(file, "%ld", &seconds) == 1) time->tv_sec += seconds;
        fclose(file);
    }
    return result;
}
