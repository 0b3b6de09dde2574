/*
 * A fake libnvidia-ml.so, for testing the code that talks to the real one.
 *
 *     cc -shared -fPIC -o libnvidia-ml.so.1 nvml.c
 *
 * It reads the file that the variable FAKE_NVML names, afresh on each init and each device count,
 * so a test can change the node under a running worker; replace the file by renaming. A line is a
 * keyword and its words. Blank lines and lines that start with # are skipped, and any other line
 * that it does not understand aborts the process. CODE is an NVML return code: 3 not supported,
 * 4 no permission, 9 driver not loaded, 15 GPU lost, 18 version mismatch, 999 unknown error.
 * With `fail` and `gpu-fail`, -1 makes the function crash.
 *
 * The node:
 *     driver VERSION             580.65.06 if not given
 *     init-error CODE            init fails
 *     init-delay SECONDS [FILE]  init sleeps, in the way that `delay` describes
 *     fail FUNCTION CODE         that function fails; name it in full: nvmlDeviceGetMigMode
 *     hold PATH                  init opens PATH and keeps it open, as the real one does each GPU
 *     print TEXT                 each init and device count writes TEXT to standard output
 *     delay SECONDS [FILE]       the device count creates FILE, then sleeps; removing FILE ends
 *                                the sleep early
 *     crash                      the device count dies of SIGSEGV, without a core file
 *
 * A GPU, whose index is its place in the file, and the lines that describe the last one:
 *     gpu UUID PCI MINOR [NAME]  PCI as sysfs writes it; NAME is the rest of the line
 *     memory MIB                 not supported if not given
 *     capability MAJOR.MINOR     not supported if not given
 *     nvlink PCI COUNT           links to the GPU at that address
 *     nvswitch PCI COUNT [PORT]  links to a switch, on its ports from PORT up, which are not told
 *                                if not given; ffffffff:ff:ff.0 is a switch that is hidden
 *     nvlink-down COUNT          links that are not active
 *     nvlink-asleep PCI COUNT    links to a switch that are not active, but whose state field says
 *                                that they sleep
 *     ancestor INDEX LEVEL       the PCIe path to that GPU, both ways; 50 if not given
 *     mig on|off                 not supported if not given
 *     instance UUID GI CI MIB    a MIG instance; they take every other slot
 *     mig-state FILE             its mode and instances can be changed, and are kept there: see mig.h
 *     mig-activation reset|reboot    a change of mode fails while this process has registered for
 *                                its events, as on an A100; or stays pending, as in a virtual machine
 *     profile KIND ID COMPUTE-SLICES MOST MIB SIZE STARTS NAME
 *                                a GPU instance profile; STARTS has commas between them
 *     process PID MIB [GI CI]    a compute process; MIB is -1 if unknown
 *     graphics PID MIB           a graphics process
 *     mps PID MIB                an MPS client
 *     busy PID PERCENT           that process's utilisation; PID 0 if all are idle
 *     events FILE                not supported if not given; registering creates FILE, and each
 *                                line appended to it is an event: TYPE DATA [GI CI], in decimal
 *     hang FILE                  getting its UUID adds a byte to FILE, and waits, while FILE exists
 *     limits FOLDER              it has memory limits, and this is their table: see limits.h. If not
 *                                given, both calls answer 13, like a driver that lacks them
 *     error CODE                 getting its handle fails
 *     gpu-fail FUNCTION CODE     that function fails for this GPU
 *     slow FUNCTION SECONDS      each call of that function for this GPU takes so long
 *
 * Its readings, each not supported if not given:
 *     utilisation PERCENT, temperature CELSIUS, power MILLIWATTS, throttle BITS, corrected COUNT,
 *     uncorrected COUNT, fabric STATE
 *     display, persistence, sram-threshold, channel-repair, tpc-repair, unrepairable: each 0 or 1
 *     field ID VALUE [TYPE]      143 and 144 remapped rows, 230 the recovery action, and so on;
 *                                TYPE is an nvmlValueType_t, and 1 (unsigned int) if not given
 *     field-fail ID CODE         that field alone fails
 *     used MIB, reserved MIB, fabric-status CODE, fabric-health SUMMARY    0 if not given
 *
 * With -DSPARSE it has only the functions that no GPU can be described without.
 */

#include <fcntl.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "limits.h"

enum { OK, UNINITIALIZED, INVALID, UNSUPPORTED, NO_PERMISSION, NOT_FOUND = 6, TOO_SMALL = 7, TIMEOUT = 10, NO_FUNCTION = 13 };
enum { CRASH = -1, RESET_REQUIRED = 16, IN_USE = 19, NO_RESOURCES = 23, WRONG_VERSION = 25 };
enum { AT_ONCE, BY_RESET, BY_REBOOT };
enum { GPUS = 32, LINKS = 36, SLOTS = 14, PROCESSES = 64, RULES = 24, TEXT = 96, FIELDS = 303, PATH = 512, PROFILES = 18 };
enum {
    UTILISATION, TEMPERATURE, POWER, THROTTLE, CORRECTED, UNCORRECTED, FABRIC, FABRIC_STATUS, USED,
    RESERVED, DISPLAY, PERSISTENCE, SRAM_THRESHOLD, CHANNEL_REPAIR, TPC_REPAIR, UNREPAIRABLE, FABRIC_HEALTH, READINGS
};
static const char *const READING_NAMES[READINGS] = {
    "utilisation", "temperature", "power", "throttle", "corrected", "uncorrected", "fabric", "fabric-status", "used",
    "reserved", "display", "persistence", "sram-threshold", "channel-repair", "tpc-repair", "unrepairable", "fabric-health",
};
#define NONE 0xffffffffu
#define VERSION(record, number) (sizeof(record) | (number) << 24)
#define MIB(n) ((unsigned long long)(n) << 20)

/* These are laid out as the library's callers expect. */
struct pci { char legacy[16]; unsigned domain, bus, device, id, subsystem; char text[32]; };
struct memory { unsigned version; unsigned long long total, reserved, free, used; };
struct process { unsigned pid; unsigned long long memory; unsigned gi, ci; };
union value { double d; unsigned ui; unsigned long ul; unsigned long long ull; long long sll; int si; unsigned short us; };
struct field { unsigned id, scope; long long time, latency; unsigned type, code; union value value; };
struct sample { unsigned pid; unsigned long long time; unsigned sm, memory, encoder, decoder; };
struct fabric { unsigned char cluster[16]; unsigned status, clique; unsigned char state; };
struct fabric_v3 { unsigned version; unsigned char cluster[16]; unsigned status, clique; unsigned char state; unsigned mask; unsigned char summary; };
struct sram { unsigned version; unsigned long long counts[11]; unsigned exceeded; };
struct repair { unsigned version, channel, tpc; };
struct set_limits { const char *cgroup; unsigned long long soft, hard; };
struct get_limits { const char *cgroup; unsigned long long soft, hard, used; };
struct event { void *device; unsigned long long type, data; unsigned gi, ci; };

struct number { int given, type, code; long long value; };
struct event_set { FILE *file; void *device; unsigned long long types; };
struct rules { int count; struct { char function[TEXT]; int code; } rule[RULES]; };
struct processes { unsigned count; struct process list[PROCESSES]; };
struct profile { unsigned kind, id, slices, most, mib, size, starts; char name[32]; };
struct link { int active, to_switch, asleep; struct number port; struct pci remote; };

/* What a handle points to: a GPU or a MIG instance. */
struct device {
    char uuid[TEXT], name[TEXT];
    struct pci pci;
    unsigned minor, mib, gi, ci, links, instances;
    int error, has_mig, mig, capability[2];
    struct link link[LINKS];
    struct processes compute, graphics, mps;
    struct rules rules;
    struct number reading[READINGS], field[FIELDS];
    struct sample sample[PROCESSES];
    unsigned has_samples, samples;
    char events[PATH], hang[PATH], limits[PATH], slow[TEXT];
    double slow_seconds;
    char mig_state[PATH];
    int activation;
    unsigned profiles;
    struct profile profile[PROFILES];
};

struct delay { double seconds; char marker[4096]; };

/* The file is read into `draft` first, so that a call that is under way never sees half a node. */
static struct node {
    char driver[TEXT], print[256], hold[PATH];
    int init_error, crash;
    struct delay delay, init_delay;
    unsigned count, level[GPUS][GPUS];
    struct rules rules;
    struct device gpu[GPUS], instance[GPUS][SLOTS / 2];
} node, draft;
static int initialised, is_watched[GPUS];

static int read_pci(const char *text, struct pci *pci) {
    unsigned function;
    if (sscanf(text, "%x:%x:%x.%x", &pci->domain, &pci->bus, &pci->device, &function) != 4) return 0;
    snprintf(pci->text, sizeof pci->text, "%08X:%02X:%02X.%X", pci->domain, pci->bus, pci->device, function);
    return 1;
}

static int add_rule(struct rules *rules, const char *function, int code) {
    if (rules->count == RULES) return 0;
    strcpy(rules->rule[rules->count].function, function);
    rules->rule[rules->count++].code = code;
    return 1;
}

static int add_links(struct device *gpu, const char *remote, unsigned count, int to_switch, int asleep) {
    struct link link = { .active = remote && !asleep, .to_switch = to_switch, .asleep = asleep };
    if (count > LINKS - gpu->links || (remote && !read_pci(remote, &link.remote))) return 0;
    while (count--) gpu->link[gpu->links++] = link;
    return 1;
}

static int add_process(struct processes *to, unsigned pid, int mib, unsigned gi, unsigned ci) {
    if (to->count == PROCESSES) return 0;
    to->list[to->count++] = (struct process){ pid, mib < 0 ? ~0ull : MIB(mib), gi, ci };
    return 1;
}

static int read_gpu_line(const char *line, unsigned index) {
    struct device *gpu = &draft.gpu[index];
    char word[TEXT];
    unsigned a, b, gi = NONE, ci = NONE;
    int n, type = 1;
    long long value;
    if (sscanf(line, "memory %u", &gpu->mib) == 1 || sscanf(line, "error %d", &gpu->error) == 1) return 1;
    if (sscanf(line, "capability %d.%d", &gpu->capability[0], &gpu->capability[1]) == 2) return 1;
    if (sscanf(line, "gpu-fail %95s %d", word, &n) == 2) return add_rule(&gpu->rules, word, n);
    if (sscanf(line, "nvlink-down %u", &a) == 1) return add_links(gpu, NULL, a, 0, 0);
    if (sscanf(line, "nvlink-asleep %95s %u", word, &a) == 2) return add_links(gpu, word, a, 1, 1);
    if (sscanf(line, "nvlink %95s %u", word, &a) == 2) return add_links(gpu, word, a, 0, 0);
    if (sscanf(line, "nvswitch %95s %u %u", word, &a, &b) == 3) {
        if (!add_links(gpu, word, a, 1, 0)) return 0;
        for (; a; a--) gpu->link[gpu->links - a].port = (struct number){ .given = 1, .type = 1, .value = b++ };
        return 1;
    }
    if (sscanf(line, "nvswitch %95s %u", word, &a) == 2) return add_links(gpu, word, a, 1, 0);
    if (sscanf(line, "process %u %d %u %u", &a, &n, &gi, &ci) >= 2) return add_process(&gpu->compute, a, n, gi, ci);
    if (sscanf(line, "graphics %u %d", &a, &n) == 2) return add_process(&gpu->graphics, a, n, NONE, NONE);
    if (sscanf(line, "mps %u %d", &a, &n) == 2) return add_process(&gpu->mps, a, n, NONE, NONE);
    if (sscanf(line, "slow %95s %lf", gpu->slow, &gpu->slow_seconds) == 2) return 1;
    if (sscanf(line, "events %511[^\n]", gpu->events) == 1 || sscanf(line, "hang %511[^\n]", gpu->hang) == 1) return 1;
    if (sscanf(line, "limits %511[^\n]", gpu->limits) == 1) return 1;
    if (sscanf(line, "field-fail %u %d", &a, &n) == 2 && a < FIELDS) return (gpu->field[a] = (struct number){ .given = 1, .code = n }).given;
    if (sscanf(line, "field %u %lld %d", &a, &value, &type) >= 2 && a < FIELDS)
        return (gpu->field[a] = (struct number){ .given = 1, .type = type, .value = value }).given;
    for (int i = 0; i < READINGS; i++)
        if (sscanf(line, "%95s %lli", word, &value) == 2 && !strcmp(word, READING_NAMES[i]))
            return (gpu->reading[i] = (struct number){ .given = 1, .value = value }).given;
    if (sscanf(line, "busy %u %u", &a, &b) == 2 && gpu->samples < PROCESSES) {
        if (a) gpu->sample[gpu->samples++] = (struct sample){ .pid = a, .sm = b };
        return gpu->has_samples = 1;
    }
    if (sscanf(line, "ancestor %u %u", &a, &b) == 2 && a < GPUS) {
        draft.level[index][a] = draft.level[a][index] = b;
        return 1;
    }
    if (sscanf(line, "mig-state %511[^\n]", gpu->mig_state) == 1) return 1;
    if (!strcmp(line, "mig-activation reset")) return gpu->activation = BY_RESET;
    if (!strcmp(line, "mig-activation reboot")) return gpu->activation = BY_REBOOT;
    if (!strncmp(line, "profile ", 8) && gpu->profiles < PROFILES) {
        struct profile *p = &gpu->profile[gpu->profiles++];
        n = sscanf(line, "profile %u %u %u %u %u %u %95s %31s", &p->kind, &p->id, &p->slices, &p->most, &p->mib, &p->size, word, p->name);
        for (char *start = strtok(word, ","); start; start = strtok(NULL, ",")) p->starts |= 1u << atoi(start);
        return n == 8 && p->size;
    }
    if (sscanf(line, "mig %95s", word) == 1) {
        gpu->has_mig = 1;
        gpu->mig = !strcmp(word, "on");
        return gpu->mig || !strcmp(word, "off");
    }
    if (sscanf(line, "instance %95s %u %u %u", word, &gi, &ci, &a) == 4 && gpu->instances < SLOTS / 2) {
        struct device *instance = &draft.instance[index][gpu->instances++];
        *instance = (struct device){ .gi = gi, .ci = ci, .mib = a };
        strcpy(instance->uuid, word);
        snprintf(instance->name, TEXT, "%.64s MIG 1g.%ugb", gpu->name, (a + 1023) / 1024);
        return 1;
    }
    return 0;
}

static int read_line(const char *line) {
    struct device gpu = { .name = "NVIDIA Fake GPU", .gi = NONE, .ci = NONE };
    char word[TEXT];
    int code;
    if (!*line || *line == '#') return 1;
    if (!strcmp(line, "crash")) return draft.crash = 1;
    if (sscanf(line, "driver %79s", draft.driver) == 1) return 1;
    if (sscanf(line, "init-error %d", &draft.init_error) == 1) return 1;
    if (sscanf(line, "hold %511[^\n]", draft.hold) == 1) return 1;
    if (sscanf(line, "print %255[^\n]", draft.print) == 1) return 1;
    if (sscanf(line, "delay %lf %4095[^\n]", &draft.delay.seconds, draft.delay.marker) >= 1) return 1;
    if (sscanf(line, "init-delay %lf %4095[^\n]", &draft.init_delay.seconds, draft.init_delay.marker) >= 1) return 1;
    if (sscanf(line, "fail %95s %d", word, &code) == 2) return add_rule(&draft.rules, word, code);
    if (strncmp(line, "gpu ", 4)) return draft.count && read_gpu_line(line, draft.count - 1);
    if (sscanf(line, "gpu %95s %95s %u %95[^\n]", gpu.uuid, word, &gpu.minor, gpu.name) < 3) return 0;
    if (draft.count == GPUS || !read_pci(word, &gpu.pci)) return 0;
    draft.gpu[draft.count++] = gpu;
    return 1;
}

static void give_up(const char *why, const char *what) {
    fprintf(stderr, "fake NVML: %s: %s\n", why, what);
    prctl(PR_SET_DUMPABLE, 0);
    abort();
}

/* This and publish_draft touch only the devices in use: benchmarks would count the whole tables as Hostler's memory. */
static void clear_draft(void) {
    for (unsigned i = 0; i < draft.count; i++) memset(draft.instance[i], 0, draft.gpu[i].instances * sizeof(struct device));
    memset(draft.gpu, 0, draft.count * sizeof(struct device));
    memset(&draft, 0, offsetof(struct node, gpu));
}

static void copy_if_changed(void *to, const void *from, size_t size) {
    if (memcmp(to, from, size)) memcpy(to, from, size);
}

static void publish_draft(void) {
    unsigned gpus = MAX(node.count, draft.count);
    for (unsigned i = 0; i < gpus; i++) {
        unsigned instances = MAX(node.gpu[i].instances, draft.gpu[i].instances);
        copy_if_changed(node.instance[i], draft.instance[i], instances * sizeof(struct device));
    }
    copy_if_changed(node.gpu, draft.gpu, gpus * sizeof(struct device));
    copy_if_changed(&node, &draft, offsetof(struct node, gpu));
}

static void add_made_instances(void);

static void read_node(void) {
    const char *path = getenv("FAKE_NVML");
    FILE *file = path ? fopen(path, "r") : NULL;
    char line[4200];
    if (!file) give_up("cannot read the file that FAKE_NVML names", path ? path : "it is not set");
    clear_draft();
    strcpy(draft.driver, "580.65.06");
    for (int i = 0; i < GPUS * GPUS; i++) draft.level[i / GPUS][i % GPUS] = 50;
    while (fgets(line, sizeof line, file)) {
        line[strcspn(line, "\n")] = 0;
        if (!read_line(line + strspn(line, " \t"))) give_up("cannot understand", line);
    }
    fclose(file);
    add_made_instances();
    publish_draft();
    fputs(draft.print, stdout);
    fflush(stdout);
}

static void wait_out(const struct delay *delay) {
    if (delay->seconds > 0 && *delay->marker) {
        FILE *marker = fopen(delay->marker, "w");
        if (!marker) give_up("cannot create", delay->marker);
        fclose(marker);
    }
    for (double left = delay->seconds; left > 0 && !(*delay->marker && access(delay->marker, F_OK)); left -= 0.01)
        usleep(10000);
}

static int ruling(const struct rules *rules, const char *function) {
    for (int i = 0; i < rules->count; i++)
        if (!strcmp(rules->rule[i].function, function)) return rules->rule[i].code;
    return OK;
}

static void crash(void) {
    prctl(PR_SET_DUMPABLE, 0);
    signal(SIGSEGV, SIG_DFL);
    raise(SIGSEGV);
}

static int check(const struct device *device, const char *function) {
    if (device && !strcmp(device->slow, function)) usleep(device->slow_seconds * 1e6);
    int code = initialised ? ruling(&node.rules, function) : UNINITIALIZED;
    if (!code && device) code = ruling(&device->rules, function);
    if (code == CRASH) crash();
    return code;
}

/* Returns from the calling function if the file says that it fails, or with `code` unless `holds`. */
#define ENTER(device, holds, code) \
    do { int failure = check(device, __func__); if (failure || !(holds)) return failure ? failure : code; } while (0)

#include "mig.h"

static int give_text(const char *text, char *out, unsigned size) {
    return (unsigned)snprintf(out, size, "%s", text) < size ? OK : TOO_SMALL;
}

int nvmlInit_v2(void) {
    read_node();
    wait_out(&node.init_delay);
    if (*node.hold && open(node.hold, O_RDONLY | O_NOCTTY) < 0) give_up("cannot open", node.hold);
    initialised = !node.init_error;
    return node.init_error;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    read_node();
    wait_out(&node.delay);
    if (node.crash) crash();
    ENTER(NULL, 1, OK);
    *count = node.count;
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct device **out) {
    ENTER(NULL, index < node.count, INVALID);
    if (!node.gpu[index].error) *out = &node.gpu[index];
    return node.gpu[index].error;
}

int nvmlDeviceGetUUID(struct device *d, char *out, unsigned size) {
    char marker[PATH]; /* A copy, because the node is read again while this waits. */
    int file = open(strcpy(marker, d->hang), O_WRONLY | O_APPEND);
    if (file >= 0 && (write(file, ".", 1) != 1 || close(file))) give_up("cannot write", marker);
    while (!access(marker, F_OK)) usleep(10000);
    ENTER(d, 1, OK);
    return give_text(d->uuid, out, size);
}

int nvmlDeviceGetPciInfo_v3(struct device *d, struct pci *out) { ENTER(d, 1, OK); *out = d->pci; return OK; }
int nvmlDeviceGetMinorNumber(struct device *d, unsigned *out) { ENTER(d, 1, OK); *out = d->minor; return OK; }

#ifndef SPARSE
int nvmlShutdown(void) { initialised = 0; return OK; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { ENTER(NULL, 1, OK); return give_text(node.driver, out, size); }
int nvmlSystemGetNVMLVersion(char *out, unsigned size) { read_node(); snprintf(out, size, "13.%s", node.driver); return OK; }
int nvmlDeviceGetName(struct device *d, char *out, unsigned size) { ENTER(d, 1, OK); return give_text(d->name, out, size); }

int nvmlDeviceGetMemoryInfo_v2(struct device *d, struct memory *out) {
    ENTER(d, d->mib, UNSUPPORTED);
    if (out->version != VERSION(*out, 2)) return INVALID;
    unsigned long long reserved = MIB(d->reading[RESERVED].value), used = MIB(d->reading[USED].value);
    *out = (struct memory){ out->version, MIB(d->mib), reserved, MIB(d->mib) - reserved - used, used };
    return OK;
}

int nvmlDeviceGetMemoryLimits_v1(struct device *d, struct get_limits *out) {
    ENTER(d, *d->limits, NO_FUNCTION);
    if (!is_cgroup(out->cgroup)) return INVALID;
    out->used = 0;
    return nearest_limit(d->limits, out->cgroup, &out->soft, &out->hard) ? OK : UNSUPPORTED;
}

/* It does not look at the cgroup's controllers. A limit that is cleared keeps its entry. */
int nvmlDeviceSetMemoryLimits_v1(struct device *d, struct set_limits *in) {
    char parent[CGROUP_PATH];
    ENTER(d, *d->limits, NO_FUNCTION);
    if (geteuid()) return NO_PERMISSION;
    if (!is_cgroup(in->cgroup) || in->soft > in->hard) return INVALID;
    snprintf(parent, sizeof parent, "%s", in->cgroup);
    if (!to_parent(parent)) return UNSUPPORTED;
    FILE *entry = open_entry(d->limits, in->cgroup, "w");
    if (!entry || fprintf(entry, "%llu %llu\n", in->soft, in->hard) < 0 || fclose(entry)) give_up("cannot write to", d->limits);
    return OK;
}

int nvmlDeviceGetCudaComputeCapability(struct device *d, int *major, int *minor) {
    ENTER(d, d->capability[0], UNSUPPORTED);
    *major = d->capability[0], *minor = d->capability[1];
    return OK;
}

int nvmlDeviceGetTopologyCommonAncestor(struct device *a, struct device *b, unsigned *out) {
    ENTER(a, a != b, INVALID);
    *out = node.level[a - node.gpu][b - node.gpu];
    return OK;
}

#define LINK(d, n) ENTER(d, n < d->links, d->links ? INVALID : UNSUPPORTED)
int nvmlDeviceGetNvLinkState(struct device *d, unsigned n, unsigned *out) { LINK(d, n); *out = d->link[n].active; return OK; }
int nvmlDeviceGetNvLinkVersion(struct device *d, unsigned n, unsigned *out) { LINK(d, n); *out = 4; return OK; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(struct device *d, unsigned n, struct pci *out) { LINK(d, n); *out = d->link[n].remote; return OK; }
int nvmlDeviceGetNvLinkRemoteDeviceType(struct device *d, unsigned n, unsigned *out) { LINK(d, n); *out = d->link[n].to_switch ? 2 : 0; return OK; }

/* Field 147 is the number of links that end at a switch,
   146 the far port of the link in `scope`, and 165 its state. */
static struct number field_of(const struct device *d, unsigned id, unsigned scope) {
    struct number number = { .given = 1, .type = 1 };
    if (id == 147)
        for (unsigned n = 0; n < d->links; n++) number.value += d->link[n].to_switch;
    else if (id == 146 && scope < d->links && d->link[scope].port.given)
        number = d->link[scope].port;
    else if (id == 165 && scope < d->links)
        number.value = d->link[scope].asleep ? 2 : d->link[scope].active;
    else if (id < FIELDS && d->field[id].given)
        number = d->field[id];
    else
        number.code = UNSUPPORTED;
    return number;
}

int nvmlDeviceGetFieldValues(struct device *d, int count, struct field *fields) {
    ENTER(d, 1, OK);
    for (struct field *f = fields; f < fields + count; f++) {
        struct number number = field_of(d, f->id, f->scope);
        f->type = number.type, f->code = number.code;
        f->value.ull = ~0ull; /* Only the member that the type names is defined. */
        switch (number.type) {
        case 0: f->value.d = number.value; break;
        case 1: f->value.ui = number.value; break;
        case 2: f->value.ul = number.value; break;
        case 3: f->value.ull = number.value; break;
        case 4: f->value.sll = number.value; break;
        case 5: f->value.si = number.value; break;
        case 6: f->value.us = number.value; break;
        }
    }
    return OK;
}

int nvmlDeviceGetMaxMigDeviceCount(struct device *d, unsigned *out) { ENTER(d, 1, OK); *out = d->has_mig ? SLOTS : 0; return OK; }
int nvmlDeviceGetGpuInstanceId(struct device *d, unsigned *out) { ENTER(d, d->gi != NONE, UNSUPPORTED); *out = d->gi; return OK; }
int nvmlDeviceGetComputeInstanceId(struct device *d, unsigned *out) { ENTER(d, d->ci != NONE, UNSUPPORTED); *out = d->ci; return OK; }

int nvmlDeviceGetMigDeviceHandleByIndex(struct device *d, unsigned slot, struct device **out) {
    ENTER(d, slot % 2 && slot / 2 < d->instances, NOT_FOUND);
    *out = &node.instance[d - node.gpu][slot / 2];
    return OK;
}

static int give_processes(const struct processes *from, unsigned *count, struct process *out) {
    unsigned room = *count;
    *count = from->count;
    if (room < from->count) return TOO_SMALL;
    if (from->count) memcpy(out, from->list, from->count * sizeof *out);
    return OK;
}

#define LIST(function, kind) \
    int function(struct device *d, unsigned *count, struct process *out) { ENTER(d, 1, OK); return give_processes(&d->kind, count, out); }
LIST(nvmlDeviceGetComputeRunningProcesses_v2, compute)
LIST(nvmlDeviceGetComputeRunningProcesses_v3, compute)
LIST(nvmlDeviceGetMPSComputeRunningProcesses_v2, mps)
LIST(nvmlDeviceGetMPSComputeRunningProcesses_v3, mps)
LIST(nvmlDeviceGetGraphicsRunningProcesses_v2, graphics)
LIST(nvmlDeviceGetGraphicsRunningProcesses_v3, graphics)

#define READ(d, which, to) do { ENTER(d, d->reading[which].given, UNSUPPORTED); to = d->reading[which].value; return OK; } while (0)
int nvmlDeviceGetUtilizationRates(struct device *d, unsigned *out) { READ(d, UTILISATION, *out); }
int nvmlDeviceGetTemperature(struct device *d, unsigned sensor, unsigned *out) { if (sensor) return INVALID; READ(d, TEMPERATURE, *out); }
int nvmlDeviceGetPowerUsage(struct device *d, unsigned *out) { READ(d, POWER, *out); }
int nvmlDeviceGetCurrentClocksThrottleReasons(struct device *d, unsigned long long *out) { READ(d, THROTTLE, *out); }
int nvmlDeviceGetGpuFabricInfo(struct device *d, struct fabric *out) { out->status = d->reading[FABRIC_STATUS].value; READ(d, FABRIC, out->state); }
int nvmlDeviceGetDisplayActive(struct device *d, unsigned *out) { READ(d, DISPLAY, *out); }
int nvmlDeviceGetPersistenceMode(struct device *d, unsigned *out) { READ(d, PERSISTENCE, *out); }
int nvmlDeviceGetUnrepairableMemoryFlag_v1(struct device *d, unsigned *out) { READ(d, UNREPAIRABLE, *out); }

int nvmlDeviceGetSramEccErrorStatus(struct device *d, struct sram *out) {
    if (out->version != VERSION(*out, 1)) return WRONG_VERSION;
    READ(d, SRAM_THRESHOLD, out->exceeded);
}

int nvmlDeviceGetRepairStatus(struct device *d, struct repair *out) {
    ENTER(d, d->reading[CHANNEL_REPAIR].given || d->reading[TPC_REPAIR].given, UNSUPPORTED);
    if (out->version != VERSION(*out, 1)) return WRONG_VERSION;
    out->channel = d->reading[CHANNEL_REPAIR].value, out->tpc = d->reading[TPC_REPAIR].value;
    return OK;
}

int nvmlDeviceGetGpuFabricInfoV(struct device *d, struct fabric_v3 *out) {
    if (out->version != VERSION(*out, 3)) return WRONG_VERSION;
    out->status = d->reading[FABRIC_STATUS].value, out->summary = d->reading[FABRIC_HEALTH].value;
    READ(d, FABRIC, out->state);
}

int nvmlDeviceGetTotalEccErrors(struct device *d, unsigned uncorrected, unsigned aggregate, unsigned long long *out) {
    if (aggregate) return UNSUPPORTED;
    READ(d, uncorrected ? UNCORRECTED : CORRECTED, *out);
}

int nvmlDeviceGetProcessUtilization(struct device *d, struct sample *out, unsigned *count, unsigned long long since) {
    unsigned room = *count;
    ENTER(d, d->samples, d->has_samples ? NOT_FOUND : UNSUPPORTED);
    *count = d->samples;
    if (room < d->samples) return TOO_SMALL;
    for (unsigned i = 0; i < d->samples; i++) out[i] = d->sample[i], out[i].time = since + 1;
    return OK;
}

int nvmlDeviceGetSupportedEventTypes(struct device *d, unsigned long long *out) { ENTER(d, 1, OK); *out = *d->events ? 0x1f : 0; return OK; }
int nvmlEventSetCreate(struct event_set **out) { ENTER(NULL, 1, OK); *out = calloc(1, sizeof **out); return OK; }
int nvmlEventSetFree(struct event_set *set) { if (set->file) fclose(set->file); free(set); return OK; }

/* A set takes one GPU. */
int nvmlDeviceRegisterEvents(struct device *d, unsigned long long types, struct event_set *set) {
    ENTER(d, *d->events && !set->file, UNSUPPORTED);
    is_watched[d - node.gpu] = 1;
    *set = (struct event_set){ fopen(d->events, "a+"), d, types };
    if (!set->file || fseek(set->file, 0, SEEK_END)) give_up("cannot open", d->events);
    return OK;
}

int nvmlEventSetWait_v2(struct event_set *set, struct event *out, unsigned milliseconds) {
    char line[TEXT];
    for (unsigned waited = 0; waited < milliseconds; waited += 5, usleep(5000))
        for (clearerr(set->file); fgets(line, sizeof line, set->file);) {
            *out = (struct event){ .device = set->device, .gi = NONE, .ci = NONE };
            if (sscanf(line, "%llu %llu %u %u", &out->type, &out->data, &out->gi, &out->ci) < 2) give_up("cannot understand", line);
            if (out->type & set->types) return OK;
        }
    return TIMEOUT;
}
#endif
