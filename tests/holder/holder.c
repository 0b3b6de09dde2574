// Sleeps until it reads a line, and then gets a device's descriptor in the way that it was told to.
//
//   holder thread NODE     a thread opens the node, and ends
//   holder sibling NODE    a process that shares its descriptors opens the node, and ends
//   holder racing NODE     it opens the node, kills the process on the line, and never sleeps again
//   holder copy            it copies descriptor 7 of the process on the line
//   holder receive SOCKET  it takes a descriptor from `holder send SOCKET`, which sends its own 7

#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

enum { HELD = 7 };

static int check(long result) {
    if (result < 0) {
        perror("holder");
        exit(1);
    }
    return (int)result;
}

static int await_line(void) {
    char line[32];
    fputs("ready\n", stderr);
    if (!fgets(line, sizeof line, stdin)) exit(1);
    return atoi(line);
}

static int open_when_told(void *node) {
    await_line();
    check(open(node, O_RDONLY | O_NOCTTY));
    fputs("holds\n", stderr);
    return 0;
}

static void *in_thread(void *node) {
    open_when_told(node);
    return NULL;
}

static void pass(const char *path, int sends) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, path, sizeof address.sun_path - 1);
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof(int))];
    } control = {.header = {.cmsg_len = CMSG_LEN(sizeof(int)),
                            .cmsg_level = SOL_SOCKET,
                            .cmsg_type = SCM_RIGHTS}};
    struct msghdr message = {.msg_control = &control, .msg_controllen = sizeof control};
    int channel = check(socket(AF_UNIX, SOCK_DGRAM, 0)), held = HELD;
    if (sends) {
        memcpy(CMSG_DATA(&control.header), &held, sizeof held);
        check(connect(channel, (struct sockaddr *)&address, sizeof address));
        check(sendmsg(channel, &message, 0));
        exit(0);
    }
    check(bind(channel, (struct sockaddr *)&address, sizeof address));
    await_line();
    check(recvmsg(channel, &message, 0));
    fputs("holds\n", stderr);
}

int main(int count, char **words) {
    static char stack[1 << 16] __attribute__((aligned(16)));
    if (count < 2) return 2;
    char *way = words[1], *path = words[2];
    if (!strcmp(way, "thread")) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, in_thread, path)) return 1;
    } else if (!strcmp(way, "sibling")) {
        // Without an exit signal, its end does not wake this process.
        check(clone(open_when_told, stack + sizeof stack, CLONE_FILES, path));
    } else if (!strcmp(way, "racing")) {
        int job = await_line();
        check(open(path, O_RDONLY | O_NOCTTY));
        check(job > 0 ? kill(job, SIGKILL) : -1);
        for (;;) {}
    } else if (!strcmp(way, "copy")) {
        int job = check(syscall(SYS_pidfd_open, await_line(), 0));
        check(syscall(SYS_pidfd_getfd, job, HELD, 0));
        fputs("holds\n", stderr);
    } else {
        pass(path, !strcmp(way, "send"));
    }
    pause();
}
