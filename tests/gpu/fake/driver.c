/* The caller's side of a fake NVIDIA driver: both libcuda.so.1 and libnvidia-ml.so.1.
 *
 * The real CUDA bindings load it. As in the real driver, a call on a process is a message to a
 * thread in that process: see context.c. The worker's GPUs are listed in $FAKE_GPU/gpus.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, NOT_INITIALIZED = 3, NO_DEVICE = 100, OPERATING_SYSTEM = 304 };
enum { REQUESTS = 900, REPLIES = 903 };

static struct gpu { char uuid[96], model[96]; unsigned long long free; int mig, mps, minor; } gpus[8];
static char version[32];
static unsigned count;
static int initialized;

static const char *path_of(const char *folder, const char *name) {
    static __thread char path[4096];
    snprintf(path, sizeof path, "%s/%s/%s", getenv("FAKE_GPU"), folder, name);
    return path;
}

static int load(void) {
    FILE *file = fopen(path_of(".", "gpus"), "r");
    if (!file) return 0;
    count = 0;
    if (fscanf(file, "%31s", version) == 1)
        for (struct gpu *g = gpus; count < 8; g++, count++)
            if (fscanf(file, "%95s %llu %d %d %d %95[^\n]",
                       g->uuid, &g->free, &g->mig, &g->mps, &g->minor, g->model) != 6)
                break;
    fclose(file);
    return 1;
}

static int ask(int pid, const char *request, int *value) {
    char path[64], reply[64];
    int code = OPERATING_SYSTEM, ignored, caller = 0;
    snprintf(path, sizeof path, "/proc/%d/fd", pid);
    if (access(path, F_OK)) return OPERATING_SYSTEM;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", pid, REQUESTS);
    if (access(path, F_OK)) return NOT_INITIALIZED;
    int out = open(path, O_WRONLY | O_NONBLOCK);
    snprintf(path, sizeof path, "/proc/%d/fd/%d", pid, REPLIES);
    FILE *in = fdopen(open(path, O_RDONLY | O_NONBLOCK), "r");
    if (in && out >= 0) {
        flock(out, LOCK_EX);
        fcntl(fileno(in), F_SETFL, 0);
        dprintf(out, "%d %s\n", getpid(), request);
        /* A caller that was killed has left its reply behind. */
        while (caller != getpid() && fgets(reply, sizeof reply, in))
            sscanf(reply, "%d %d %d", &caller, &code, value ? value : &ignored);
    }
    if (in) fclose(in);
    close(out);
    return caller == getpid() ? code : OPERATING_SYSTEM;
}

struct restore_args { unsigned char (*pairs)[32]; unsigned count; };

int cuInit(unsigned flags) { return (initialized = load() && count) ? 0 : NO_DEVICE; }
int cuDriverGetVersion(int *number) { *number = 13000; return 0; }
int cuCheckpointProcessGetState(int pid, int *state) { return ask(pid, "state", state); }
int cuCheckpointProcessCheckpoint(int pid, void *args) { return ask(pid, "checkpoint", NULL); }
int cuCheckpointProcessUnlock(int pid, void *args) { return ask(pid, "unlock", NULL); }

int cuCheckpointProcessLock(int pid, unsigned *timeout) {
    char request[32];
    snprintf(request, sizeof request, "lock %u", timeout ? *timeout : 0);
    return ask(pid, request, NULL);
}

int cuCheckpointProcessRestore(int pid, struct restore_args *args) {
    char request[1024] = "restore", *end = request + strlen(request);
    if (!initialized) return NOT_INITIALIZED;
    if (args && args->count > 8) return INVALID_VALUE;
    for (unsigned pair = 0; args && pair < args->count; pair++)
        for (int byte = 0; byte < 32; byte++) {
            int at = byte % 16;
            const char *before = !at ? " GPU-" : at >= 4 && at <= 10 && at % 2 == 0 ? "-" : "";
            end += sprintf(end, "%s%02x", before, args->pairs[pair][byte]);
        }
    return ask(pid, request, NULL);
}

#include "context.c"
#include "memory.c"

int cuGetProcAddress_v2(const char *name, void **function, int wanted, long flags, int *status) {
    char newer[128];
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    snprintf(newer, sizeof newer, "%s_v2", name);
    *function = dlsym(library, newer) ?: dlsym(library, name);
    if (status) *status = !*function;
    return 0;
}

int nvmlInit_v2(void) { return load() ? 0 : 9; }
int nvmlShutdown(void) { return 0; }
const char *nvmlErrorString(int code) { return "Driver Not Loaded"; }
int nvmlSystemGetDriverVersion(char *text, int size) { strcpy(text, version); return 0; }
int nvmlDeviceGetCount_v2(unsigned *number) { *number = count; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct gpu **g) { *g = gpus + index; return 0; }
int nvmlDeviceGetMinorNumber(struct gpu *g, unsigned *minor) { *minor = g->minor; return 0; }
int nvmlDeviceGetMigMode(struct gpu *g, unsigned *now, unsigned *next) { *now = g->mig; return 0; }
int nvmlDeviceGetUUID(struct gpu *g, char *text, int size) { strcpy(text, g->uuid); return 0; }
int nvmlDeviceGetName(struct gpu *g, char *text, int size) { strcpy(text, g->model); return 0; }
int nvmlDeviceGetMemoryInfo(struct gpu *g, long long *memory) { memory[1] = g->free; return 0; }

/* Lines of $FAKE_GPU/clients: a GPU's index, a pid and its bytes. Without it, "not supported". */
struct client { unsigned pid; unsigned long long memory; unsigned instances[2]; };

int nvmlDeviceGetComputeRunningProcesses_v3(struct gpu *g, unsigned *n, struct client *list) {
    FILE *file = fopen(path_of(".", "clients"), "r");
    if (!file) return 3;
    *n = 0;
    for (int index; fscanf(file, "%d %u %llu", &index, &list[*n].pid, &list[*n].memory) == 3;)
        *n += gpus + index == g;
    fclose(file);
    return 0;
}

int nvmlDeviceGetMPSComputeRunningProcesses_v3(struct gpu *g, unsigned *n, unsigned *pid) {
    *n = g->mps != 0;
    *pid = g->mps;
    return 0;
}
