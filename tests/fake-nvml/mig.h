/*
 * The fake library's MIG instances that are made and destroyed at run time. nvml.c includes this,
 * and describes the lines that turn it on.
 *
 * A GPU's state is a file, so it outlasts the process as the driver's does. Removing the file is a
 * reboot. Its first line is the current and the pending mode. Each further line is a GPU instance:
 * its profile's id, its start, and 1 if it has its compute instance. It has at most one, whose id is 0.
 *
 * If that file has a neighbour whose name ends in .changes, each change first adds a line to it:
 * [TIME, ID], with the monotonic clock's microseconds and the GPU instance's id, or 0 for the mode.
 */

#include <time.h>

enum { MEMORY_SLICES = 8, PLACES = 15, KINDS = 18, COMPUTE_KINDS = 9 };

struct placement { unsigned start, size; };
struct profile_info { unsigned id, p2p, slices, most, multiprocessors, engines[5]; unsigned long long mib; };
struct profile_info_v2 { unsigned version, id, p2p, slices, most, multiprocessors, engines[5]; unsigned long long mib; char name[96]; };
struct gi_info { void *device; unsigned id, profile; struct placement placement; };
struct ci_profile_info { unsigned id, slices, most, multiprocessors, engines[5]; };
struct ci_info { void *device, *gi; unsigned id, profile; struct placement placement; };

/* GPU instances are kept by id. The driver numbers the whole card 0, its halves 1 and 2, and so on. */
struct split { int mode, pending; struct { const struct profile *profile; unsigned start; int has_ci; } gi[PLACES]; };

/* A handle of a GPU instance or of its compute instance points in here, so it is reused as the id is. */
static char handles[GPUS][PLACES];
static struct device *gpu_of(const char *handle) { return &node.gpu[(handle - handles[0]) / PLACES]; }
static unsigned id_of(const char *handle) { return (handle - handles[0]) % PLACES; }
static unsigned place(const struct profile *p, unsigned start) { return MEMORY_SLICES / p->size - 1 + start / p->size; }

static const struct profile *profile_by_id(const struct device *d, unsigned id) {
    for (unsigned i = 0; i < d->profiles; i++)
        if (d->profile[i].id == id) return &d->profile[i];
    return NULL;
}

static struct split load_split(const struct device *d) {
    struct split split = { .mode = d->mig, .pending = d->mig };
    FILE *file = *d->mig_state ? fopen(d->mig_state, "r") : NULL;
    unsigned id, start;
    int has_ci;
    if (!file) return split;
    if (fscanf(file, "%d %d", &split.mode, &split.pending) != 2) give_up("cannot understand", d->mig_state);
    while (fscanf(file, "%u %u %d", &id, &start, &has_ci) == 3) {
        const struct profile *p = profile_by_id(d, id);
        if (!p || start >= MEMORY_SLICES) give_up("cannot understand", d->mig_state);
        unsigned at = place(p, start);
        split.gi[at].profile = p, split.gi[at].start = start, split.gi[at].has_ci = has_ci;
    }
    fclose(file);
    return split;
}

static void note_changes(const struct device *d, const struct split *split) {
    char path[PATH + 16];
    snprintf(path, sizeof path, "%s.changes", d->mig_state);
    int file = open(path, O_WRONLY | O_APPEND);
    if (file < 0) return;
    struct split old = load_split(d);
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    for (int i = 0; i < PLACES; i++) {
        int differs = old.gi[i].profile != split->gi[i].profile || old.gi[i].has_ci != split->gi[i].has_ci;
        if (differs || (!i && old.mode != split->mode)) dprintf(file, "[%lld, %d]\n", now.tv_sec * 1000000ll + now.tv_nsec / 1000, i);
    }
    close(file);
}

static int save_split(const struct device *d, const struct split *split) {
    char next[PATH + 8];
    note_changes(d, split);
    snprintf(next, sizeof next, "%s.next", d->mig_state);
    FILE *file = fopen(next, "w");
    if (!file) give_up("cannot write", next);
    fprintf(file, "%d %d\n", split->mode, split->pending);
    for (int i = 0; i < PLACES; i++)
        if (split->gi[i].profile) fprintf(file, "%u %u %d\n", split->gi[i].profile->id, split->gi[i].start, split->gi[i].has_ci);
    if (fclose(file) || rename(next, d->mig_state)) give_up("cannot write", d->mig_state);
    return OK;
}

/* Gives each GPU of the draft the MIG devices of its state. */
static void add_made_instances(void) {
    for (unsigned index = 0; index < draft.count; index++) {
        struct device *gpu = &draft.gpu[index];
        struct split split = load_split(gpu);
        for (unsigned i = 0; i < PLACES && gpu->instances < SLOTS / 2; i++) {
            if (!split.gi[i].has_ci) continue;
            struct device *instance = &draft.instance[index][gpu->instances++];
            *instance = (struct device){ .gi = i, .mib = split.gi[i].profile->mib };
            snprintf(instance->uuid, TEXT, "MIG-%.64s-%u", gpu->uuid, i);
            snprintf(instance->name, TEXT, "%.56s MIG %s", gpu->name, split.gi[i].profile->name);
        }
    }
}

#ifndef SPARSE
/* These declare `d` and `split`, and return unless the GPU is in MIG mode, or has that instance. */
#define IN_MIG_MODE(d) struct split split = load_split(d); ENTER(d, *d->mig_state && split.mode, UNSUPPORTED)
#define WITHIN(handle) struct device *d = gpu_of(handle); unsigned id = id_of(handle); IN_MIG_MODE(d); if (!split.gi[id].profile) return INVALID

static int is_used(const struct device *d, unsigned gi) {
    for (unsigned i = 0; i < d->compute.count; i++)
        if (d->compute.list[i].gi == gi) return 1;
    return 0;
}

int nvmlDeviceGetMigMode(struct device *d, unsigned *now, unsigned *next) {
    ENTER(d, d->has_mig, UNSUPPORTED);
    struct split split = load_split(d);
    *now = split.mode, *next = split.pending;
    return OK;
}

int nvmlDeviceSetMigMode(struct device *d, unsigned mode, int *activation) {
    ENTER(d, *d->mig_state, UNSUPPORTED);
    if (mode > 1) return INVALID;
    struct split split = load_split(d);
    int is_busy = d->compute.count || d->graphics.count || (d->activation == BY_RESET && is_watched[d - node.gpu]);
    for (int i = 0; i < PLACES; i++) is_busy |= split.gi[i].profile != NULL;
    *activation = split.mode == (int)mode ? OK : is_busy ? IN_USE : d->activation == BY_REBOOT ? RESET_REQUIRED : OK;
    split.pending = mode;
    if (*activation == OK) split.mode = mode;
    return save_split(d, &split);
}

static int give_profile(const struct device *d, unsigned kind, const struct profile **out) {
    for (*out = d->profile; *out < d->profile + d->profiles; ++*out)
        if ((*out)->kind == kind) return OK;
    return kind < KINDS ? UNSUPPORTED : INVALID;
}

int nvmlDeviceGetGpuInstanceProfileInfo(struct device *d, unsigned kind, struct profile_info *out) {
    const struct profile *p;
    ENTER(d, 1, OK);
    int code = give_profile(d, kind, &p);
    if (!code) *out = (struct profile_info){ .id = p->id, .slices = p->slices, .most = p->most, .mib = p->mib };
    return code;
}

int nvmlDeviceGetGpuInstanceProfileInfoV(struct device *d, unsigned kind, struct profile_info_v2 *out) {
    const struct profile *p;
    IN_MIG_MODE(d);
    int code = out->version == VERSION(*out, 2) ? give_profile(d, kind, &p) : INVALID;
    if (code) return code;
    *out = (struct profile_info_v2){ out->version, .id = p->id, .slices = p->slices, .most = p->most, .mib = p->mib };
    snprintf(out->name, sizeof out->name, "MIG %s", p->name);
    return OK;
}

int nvmlDeviceGetGpuInstancePossiblePlacements_v2(struct device *d, unsigned profile, struct placement *out, unsigned *count) {
    const struct profile *p = profile_by_id(d, profile);
    ENTER(d, p, INVALID);
    *count = 0;
    for (unsigned start = 0; start < MEMORY_SLICES; start++) {
        if (!(p->starts >> start & 1)) continue;
        if (out) out[*count] = (struct placement){ start, p->size };
        ++*count;
    }
    return OK;
}

int nvmlDeviceCreateGpuInstanceWithPlacement(struct device *d, unsigned profile, const struct placement *at, char **out) {
    IN_MIG_MODE(d);
    const struct profile *p = profile_by_id(d, profile);
    unsigned slices = 0, all_slices = 0, alike = 0;
    if (!p || at->start >= MEMORY_SLICES || !(p->starts >> at->start & 1) || at->size != p->size) return INVALID;
    for (unsigned i = 0; i < d->profiles; i++) all_slices = MAX(all_slices, d->profile[i].slices);
    for (int i = 0; i < PLACES; i++) {
        const struct profile *other = split.gi[i].profile;
        if (!other) continue;
        if (split.gi[i].start < at->start + at->size && at->start < split.gi[i].start + other->size) return NO_RESOURCES;
        slices += other->slices, alike += other == p;
    }
    if (slices + p->slices > all_slices || alike >= p->most) return NO_RESOURCES;
    unsigned id = place(p, at->start);
    split.gi[id].profile = p, split.gi[id].start = at->start;
    *out = &handles[d - node.gpu][id];
    return save_split(d, &split);
}

int nvmlDeviceGetGpuInstances(struct device *d, unsigned profile, char **out, unsigned *count) {
    IN_MIG_MODE(d);
    const struct profile *p = profile_by_id(d, profile);
    if (!p) return INVALID;
    *count = 0;
    for (int i = 0; i < PLACES; i++)
        if (split.gi[i].profile == p) out[(*count)++] = &handles[d - node.gpu][i];
    return OK;
}

int nvmlDeviceGetGpuInstanceById(struct device *d, unsigned id, char **out) {
    IN_MIG_MODE(d);
    if (id >= PLACES || !split.gi[id].profile) return NOT_FOUND;
    *out = &handles[d - node.gpu][id];
    return OK;
}

int nvmlGpuInstanceGetInfo(char *gi, struct gi_info *out) {
    WITHIN(gi);
    *out = (struct gi_info){ d, id, split.gi[id].profile->id, { split.gi[id].start, split.gi[id].profile->size } };
    return OK;
}

int nvmlGpuInstanceDestroy(char *gi) {
    WITHIN(gi);
    if (split.gi[id].has_ci || is_used(d, id)) return IN_USE;
    split.gi[id].profile = NULL;
    return save_split(d, &split);
}

/* A compute profile's id is its constant. The first five have 1, 2, 3, 4 and 7 slices. */
static unsigned compute_slices(unsigned kind) { return kind < 4 ? kind + 1 : kind == 4 ? 7 : NONE; }

int nvmlGpuInstanceGetComputeInstanceProfileInfo(char *gi, unsigned kind, unsigned engines, struct ci_profile_info *out) {
    WITHIN(gi);
    unsigned slices = compute_slices(kind), all = split.gi[id].profile->slices;
    if (kind >= COMPUTE_KINDS || engines) return INVALID;
    if (slices > all) return UNSUPPORTED;
    *out = (struct ci_profile_info){ .id = kind, .slices = slices, .most = all / slices, .multiprocessors = 16 * slices };
    return OK;
}

int nvmlGpuInstanceCreateComputeInstance(char *gi, unsigned profile, char **out) {
    WITHIN(gi);
    if (compute_slices(profile) > split.gi[id].profile->slices) return UNSUPPORTED;
    if (compute_slices(profile) < split.gi[id].profile->slices) give_up("cannot fake", "a compute instance that is not whole");
    if (split.gi[id].has_ci) return NO_RESOURCES;
    split.gi[id].has_ci = 1;
    *out = gi;
    return save_split(d, &split);
}

int nvmlGpuInstanceGetComputeInstances(char *gi, unsigned profile, char **out, unsigned *count) {
    WITHIN(gi);
    *count = split.gi[id].has_ci && compute_slices(profile) == split.gi[id].profile->slices;
    if (*count) *out = gi;
    return OK;
}

int nvmlGpuInstanceGetComputeInstanceById(char *gi, unsigned ci, char **out) {
    WITHIN(gi);
    *out = gi;
    return !ci && split.gi[id].has_ci ? OK : NOT_FOUND;
}

int nvmlComputeInstanceGetInfo_v2(char *ci, struct ci_info *out) {
    WITHIN(ci);
    unsigned slices = split.gi[id].profile->slices;
    *out = (struct ci_info){ d, ci, 0, MIN(slices - 1, 4), { 0, slices } };
    return split.gi[id].has_ci ? OK : INVALID;
}

int nvmlComputeInstanceDestroy(char *ci) {
    WITHIN(ci);
    if (!split.gi[id].has_ci) return INVALID;
    if (is_used(d, id)) return IN_USE;
    split.gi[id].has_ci = 0;
    return save_split(d, &split);
}
#endif
