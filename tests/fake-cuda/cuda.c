/*
 * A fake libcuda.so.1, with the signatures and versioned names of cuda.h.
 *
 *     cc -shared -fPIC -o libcuda.so.1 cuda.c
 *
 * It interprets the PTX that it is given, as far as the self-test's kernel needs. While it has a
 * context, its process is in the file that FAKE_NVML names, so that the fake NVML lists it.
 *
 * A copy between GPUs moves nothing and returns at once. Waiting for it takes as long as it would at
 * 25 GB/s, or at 2 GB/s through the host if peer access is not enabled.
 *
 * Faults:
 *     sees-all        it needs no node to reach a GPU
 *     wrong-device    it gives another UUID
 *     not-ready       cuInit fails, as without a fabric manager
 *     no-compiler     it cannot compile PTX
 *     wrong-result    one result has a flipped bit
 *     crash, hang     a launch does that
 *     other-pid       NVML lists the process under a number that nobody has
 *     no-pid          NVML lists it under a number that no process can have
 *     little-memory   NVML lists it with 1 MiB
 *     never-busy      NVML lists it as idle
 *     never-leaves    NVML still lists it after its end
 *     unlisted        NVML does not list it
 *     ignores-cap     it allocates beyond its cgroup's limit
 *     cap-refuses     it allocates nothing under a limit
 *     widens-link     the GPU's PCIe link becomes x16 under load
 *     slow-link       copies from GPU 0 to GPU 1 run at 1 GB/s
 *     no-peers        no GPU can reach another's memory
 *     copy-fails      a copy between GPUs fails
 */

#include <stdint.h>
#include <sys/prctl.h>

#include "../fake-nvml/limits.h"
#include "node.h"

enum {
    SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE, INVALID_CONTEXT = 201,
    PEER_ACCESS_UNSUPPORTED = 217, PEER_ACCESS_ALREADY_ENABLED = 704, LAUNCH_FAILED = 719,
    INVALID_PTX = 218, JIT_COMPILER_NOT_FOUND = 221, NOT_FOUND = 500, ILLEGAL_ADDRESS = 700, SYSTEM_NOT_READY = 802,
};
enum { CONTEXT_MIB = 520, LAST_PID = (1 << 22) - 1, NAMES = 64, STEPS = 64, WORD = 32 };
#define BASE 0x7f0000000000ull

struct uuid { char bytes[16]; };

static struct gpu *visible[GPUS], *current;
static int visible_count = -1;
static char before[GPUS * LINES];
static size_t allocated, sizes[GPUS];
static char reaches[GPUS][GPUS];
static double copying_seconds;

/* Registers, parameters, labels and literals are all just names with a value. */
static struct { char name[WORD]; uint64_t value; } names[NAMES];
static struct { char operation[WORD]; uint64_t *guard, *operand[4]; } steps[STEPS];
static struct { uint64_t *value; int is_wide; } parameters[4];
static unsigned name_count, step_count, parameter_count, blocks, threads;
static char entry[WORD];

static void replace_node(const char *text) {
    char draft[PATH];
    snprintf(draft, sizeof draft, "%s.cuda", getenv("FAKE_NVML"));
    FILE *file = fopen(draft, "w");
    if (!file || fputs(text, file) < 0 || fclose(file) || rename(draft, getenv("FAKE_NVML"))) abort();
}

static void tell_nvml(void) {
    static char text[sizeof before + PATH];
    FILE *file = fopen(getenv("FAKE_NVML"), "r");
    if (!file || !fread(before, 1, sizeof before - 1, file) || fclose(file)) abort();
    const char *next = strstr(strstr(before, current->uuid), "\ngpu ");
    int split = next ? next - before : (int)strlen(before);
    unsigned pid = has_fault("other-pid") ? LAST_PID : has_fault("no-pid") ? 2 * LAST_PID : getpid();
    unsigned mib = CONTEXT_MIB + (allocated >> 20);
    snprintf(text, sizeof text, "%.*s\nprocess %u %u\nbusy %u %u\nused %u\nutilisation 100\npower 300000\n%s", split, before,
             pid, has_fault("little-memory") ? 1 : mib, pid, has_fault("never-busy") ? 0 : 97, mib, before + split);
    replace_node(text);
    if (has_fault("widens-link")) {
        snprintf(text, sizeof text, "%s/sys/bus/pci/devices/%s/current_link_width", getenv("FAKE_ROOT"), current->pci);
        if (!(file = fopen(text, "r+")) || fputs("16", file) < 0 || fclose(file)) abort();
    }
}

__attribute__((destructor)) static void leave(void) {
    if (*before && !has_fault("never-leaves")) replace_node(before);
}

/* Numbers count among the GPUs that can be opened, and the list ends at the first unknown entry. */
int cuInit(unsigned flags) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    if (flags) return INVALID_VALUE;
    if (has_fault("not-ready")) return SYSTEM_NOT_READY;
    read_gpus(getenv("FAKE_NVML"));
    visible_count = 0;
    for (unsigned i = 0; !list && i < gpu_count; i++) visible[visible_count++] = &gpus[i];
    for (char *word = list ? strtok(strdup(list), ",") : NULL; word; word = strtok(NULL, ",")) {
        unsigned i = 0;
        if (sscanf(word, "%u", &i) != 1)
            while (i < gpu_count && strcmp(gpus[i].uuid, word)) i++;
        if (i >= gpu_count) break;
        visible[visible_count++] = &gpus[i];
    }
    return visible_count ? SUCCESS : NO_DEVICE;
}

#define REQUIRE(holds, code) do { if (visible_count < 1) return NOT_INITIALIZED; if (!(holds)) return code; } while (0)
#define REQUIRE_DEVICE(device) REQUIRE(device >= 0 && device < visible_count, INVALID_DEVICE)

int cuGetErrorName(int error, const char **name) {
    *name = error == SYSTEM_NOT_READY ? "CUDA_ERROR_SYSTEM_NOT_READY"
          : error == JIT_COMPILER_NOT_FOUND ? "CUDA_ERROR_JIT_COMPILER_NOT_FOUND" : NULL;
    return *name ? SUCCESS : INVALID_VALUE;
}

int cuDeviceGetCount(int *count) { REQUIRE(count, INVALID_VALUE); *count = visible_count; return SUCCESS; }
int cuDeviceGet(int *device, int ordinal) { REQUIRE_DEVICE(ordinal); *device = ordinal; return SUCCESS; }

int cuDeviceGetUuid_v2(struct uuid *uuid, int device) {
    REQUIRE_DEVICE(device);
    const char *digits = visible[device]->uuid + strlen("GPU");
    for (int i = 0; i < 16; i++, digits += 2) {
        digits += *digits == '-';
        if (sscanf(digits, "%2hhx", (unsigned char *)&uuid->bytes[i]) != 1) abort();
    }
    uuid->bytes[15] ^= has_fault("wrong-device");
    return SUCCESS;
}

int cuDevicePrimaryCtxRetain(void **context, int device) { REQUIRE_DEVICE(device); *context = visible[device]; return SUCCESS; }
int cuCtxSetCurrent(void *context) { REQUIRE(1, SUCCESS); current = context; return SUCCESS; }

int cuCtxSynchronize(void) {
    REQUIRE(current, INVALID_CONTEXT);
    if (blocks || copying_seconds) usleep(blocks ? 4000 : copying_seconds * 1e6);
    copying_seconds = 0;
    return SUCCESS;
}

/* -1 for what is no context. */
static int ordinal_of(const void *context) {
    int ordinal = visible_count - 1;
    while (ordinal >= 0 && visible[ordinal] != context) ordinal--;
    return ordinal;
}

static unsigned long long buffer_of(int ordinal) { return BASE + ((unsigned long long)ordinal << 40); }

int cuCtxEnablePeerAccess(void *peer_context, unsigned flags) {
    int own = ordinal_of(current), peer = ordinal_of(peer_context);
    REQUIRE(own >= 0 && peer >= 0 && own != peer, INVALID_CONTEXT);
    REQUIRE(!flags, INVALID_VALUE);
    REQUIRE(!has_fault("no-peers"), PEER_ACCESS_UNSUPPORTED);
    REQUIRE(!reaches[own][peer], PEER_ACCESS_ALREADY_ENABLED);
    reaches[own][peer] = 1;
    return SUCCESS;
}

int cuMemcpyPeer(unsigned long long to, void *to_context, unsigned long long from, void *from_context, size_t bytes) {
    int receiver = ordinal_of(to_context), sender = ordinal_of(from_context);
    REQUIRE(receiver >= 0 && sender >= 0, INVALID_CONTEXT);
    REQUIRE(to == buffer_of(receiver) && bytes <= sizes[receiver], INVALID_VALUE);
    REQUIRE(from == buffer_of(sender) && bytes <= sizes[sender], INVALID_VALUE);
    REQUIRE(!has_fault("copy-fails"), LAUNCH_FAILED);
    int is_slow = has_fault("slow-link") && visible[sender]->index == 0 && visible[receiver]->index == 1;
    copying_seconds += bytes / (is_slow ? 1e9 : reaches[sender][receiver] ? 25e9 : 2e9);
    return SUCCESS;
}

static uint64_t *named(const char *name) {
    for (unsigned i = 0; i < name_count; i++)
        if (!strcmp(names[i].name, name)) return &names[i].value;
    snprintf(names[name_count].name, WORD, "%s", name);
    names[name_count].value = strtoull(name, NULL, 10);
    return &names[name_count++].value;
}

int cuModuleLoadData(void **module, const void *image) {
    static const char GAPS[] = " ,;()[]";
    char *rest = strdup(image), *line, *word;
    REQUIRE(current, INVALID_CONTEXT);
    if (has_fault("no-compiler")) return JIT_COMPILER_NOT_FOUND;
    while ((line = strsep(&rest, "\n"))) {
        if (!(word = strtok(line, GAPS)) || strchr("/{}", *word)) continue;
        if (*word == '.') {
            for (; word; word = strtok(NULL, GAPS)) {
                if (!strcmp(word, ".entry")) snprintf(entry, WORD, "%s", strtok(NULL, GAPS));
                if (strcmp(word, ".param")) continue;
                parameters[parameter_count].is_wide = !strcmp(strtok(NULL, GAPS), ".u64");
                parameters[parameter_count++].value = named(strtok(NULL, GAPS));
            }
        } else if (strchr(word, ':')) {
            *named(strsep(&word, ":")) = step_count;
        } else {
            if (*word == '@') steps[step_count].guard = named(word + 1), word = strtok(NULL, GAPS);
            snprintf(steps[step_count].operation, WORD, "%s", word);
            for (int i = 0; (word = strtok(NULL, GAPS)); i++) steps[step_count].operand[i] = named(word);
            step_count++;
        }
    }
    *module = steps;
    return *entry ? SUCCESS : INVALID_PTX;
}

int cuModuleGetFunction(void **function, void *module, const char *name) {
    REQUIRE(module == steps && !strcmp(name, entry), NOT_FOUND);
    *function = entry;
    return SUCCESS;
}

static int passes_misc_down(const char *cgroup) {
    char text[CGROUP_PATH + 32];
    snprintf(text, sizeof text, "%s/cgroup.subtree_control", cgroup);
    FILE *file = fopen(text, "r");
    int passes = file && fgets(text, sizeof text, file) && strstr(text, "misc") && !strstr(text, "-misc");
    if (file) fclose(file);
    return passes;
}

/* The driver charges a process to the nearest cgroup that has the misc controller. */
static unsigned long long own_limit(void) {
    char line[CGROUP_PATH], own[PATH] = "", root[PATH], point[PATH], table[PATH], at[CGROUP_PATH] = "", parent[CGROUP_PATH];
    const char *given = strstr(current->lines, "\nlimits ");
    unsigned long long soft, hard;
    if (!given || sscanf(given, "\nlimits %1023[^\n]", table) != 1) return NO_LIMIT;
    FILE *cgroups = fopen("/proc/self/cgroup", "r"), *mounts = fopen("/proc/self/mountinfo", "r");
    while (fgets(line, sizeof line, cgroups)) sscanf(line, "0::%1023[^\n]", own);
    while (fgets(line, sizeof line, mounts))
        if (strstr(line, " - cgroup2 ") && sscanf(line, "%*s %*s %*s %1023s %1023s", root, point) == 2)
            snprintf(at, sizeof at, "%s%s", point, own + (root[1] ? strlen(root) : 0));
    fclose(cgroups), fclose(mounts);
    while (to_parent(strcpy(parent, at)) && !passes_misc_down(parent)) strcpy(at, parent);
    return nearest_limit(table, at, &soft, &hard) ? hard : NO_LIMIT;
}

int cuMemAlloc_v2(unsigned long long *address, size_t bytes) {
    REQUIRE(current, INVALID_CONTEXT);
    unsigned long long limit = has_fault("ignores-cap") ? NO_LIMIT : own_limit();
    if (bytes + ((size_t)CONTEXT_MIB << 20) > limit || (limit != NO_LIMIT && has_fault("cap-refuses"))) return OUT_OF_MEMORY;
    *address = buffer_of(ordinal_of(current)), allocated = sizes[ordinal_of(current)] = bytes;
    if (!has_fault("unlisted") && !*before) tell_nvml();
    return SUCCESS;
}

/* It only notes the launch. The kernel runs when its results are fetched, which keeps a load cheap. */
int cuLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                   unsigned block_z, unsigned shared_bytes, void *stream, void **given, void **extra) {
    REQUIRE(function == entry && grid_y * grid_z * block_y * block_z == 1 && block_x <= 1024, INVALID_VALUE);
    REQUIRE(!shared_bytes && !stream && !extra, INVALID_VALUE);
    if (has_fault("crash")) leave(), prctl(PR_SET_DUMPABLE, 0), abort();
    while (has_fault("hang")) pause();
    for (unsigned i = 0; i < parameter_count; i++)
        *parameters[i].value = parameters[i].is_wide ? *(uint64_t *)given[i] : *(uint32_t *)given[i];
    blocks = grid_x, threads = block_x;
    return SUCCESS;
}

static int run_thread(char *memory, size_t bytes) {
    for (unsigned at = 0; at < step_count;) {
        const char *operation = steps[at].operation;
        uint64_t **o = steps[at].operand, *guard = steps[at++].guard;
#define IS(name) (*operation == *name && !strcmp(operation, name))
        if (guard && !*guard) continue;
        else if (IS("mad.lo.u32")) *o[0] = (uint32_t)(*o[1] * *o[2] + *o[3]);
        else if (IS("shr.u32")) *o[0] = *o[1] >> *o[2];
        else if (IS("xor.b32")) *o[0] = *o[1] ^ *o[2];
        else if (IS("sub.u32")) *o[0] = (uint32_t)(*o[1] - *o[2]);
        else if (IS("setp.ne.u32")) *o[0] = *o[1] != *o[2];
        else if (IS("bra")) at = *o[0];
        else if (IS("mov.u32") || IS("ld.param.u32") || IS("ld.param.u64") || IS("cvta.to.global.u64")) *o[0] = *o[1];
        else if (IS("mul.wide.u32")) *o[0] = *o[1] * *o[2];
        else if (IS("add.u64")) *o[0] = *o[1] + *o[2];
        else if (IS("ret")) return SUCCESS;
        else if (!IS("st.global.u32")) return INVALID_PTX;
        else if (*o[0] < BASE || *o[0] - BASE + 4 > allocated) return ILLEGAL_ADDRESS;
        else if (*o[0] - BASE + 4 <= bytes) *(uint32_t *)(memory + (*o[0] - BASE)) = *o[1];
    }
    return INVALID_PTX;
}

int cuMemcpyDtoH_v2(void *to, unsigned long long from, size_t bytes) {
    REQUIRE(from == BASE && bytes <= allocated, INVALID_VALUE);
    for (unsigned place = 0; place < blocks * threads; place++) {
        *named("%ctaid.x") = place / threads, *named("%ntid.x") = threads, *named("%tid.x") = place % threads;
        int error = run_thread(to, bytes);
        if (error) return error;
    }
    ((char *)to)[bytes - 1] ^= has_fault("wrong-result");
    return SUCCESS;
}
