/* The fake driver's virtual memory calls. This file is included by driver.c.
 *
 * An allocation is a memfd, and a device address is an ordinary address. So touching memory that is
 * unmapped or read-only ends the process. As with driver 580, new memory lives as long as any
 * descriptor or mapping, and what was imported can't be exported. Unlike there, it starts dirty.
 * While $FAKE_GPU/faults/NAME exists, the call of that name fails with the code in that file.
 * If there is no number in it, the call creates faults/waiting, and waits until NAME is removed.
 */
enum { INVALID_CONTEXT = 201, GRANULE = 2 << 20, IMPORTED = 1 << 30 };
enum { RESERVED = MAP_PRIVATE | MAP_ANONYMOUS }; /* The real driver gives no MAP_NORESERVE either. */
typedef unsigned long long word;

static __thread word contexts[8];
static __thread int depth;

static int begin(const char *name) {
    int code = 0;
    while (state != RUNNING) usleep(1000);
    FILE *file = fopen(path_of("faults", name), "re");
    if (file && fscanf(file, "%d", &code) != 1) {
        close(creat(path_of("faults", "waiting"), 0600));
        while (!access(path_of("faults", name), F_OK)) usleep(1000);
    }
    if (file) fclose(file);
    return code;
}

#define BEGIN() do { int code = begin(__func__); if (code) return code; } while (0)
#define BEGIN_IN_CONTEXT() do { BEGIN(); if (!contexts[depth]) return INVALID_CONTEXT; } while (0)

static const char *uuid_of(int device) {
    return gpus[own_index + device].uuid;
}

int cuDeviceGetCount(int *number) { *number = count; return 0; }
int cuDevicePrimaryCtxRetain(word *context, int device) { BEGIN(); *context = device + 1; return 0; }
int cuCtxSetCurrent(word context) { contexts[depth] = context; return 0; }
int cuCtxPushCurrent_v2(word context) { contexts[++depth] = context; return 0; }
int cuCtxPopCurrent_v2(word *context) { *context = contexts[depth--]; return 0; }
int cuCtxSynchronize(void) { BEGIN_IN_CONTEXT(); return 0; }
int cuMemHostRegister_v2(void *start, size_t size, unsigned flags) { BEGIN_IN_CONTEXT(); return 0; }

int cuDeviceGetUuid_v2(unsigned char *bytes, int device) {
    for (const char *text = uuid_of(device) + 4; *text; text += 2) {
        text += *text == '-';
        sscanf(text, "%2hhx", bytes++);
    }
    return 0;
}

int cuMemAddressReserve(char **address, size_t size, size_t alignment, word wanted, word flags) {
    char *start = mmap(NULL, size + GRANULE, PROT_NONE, RESERVED, -1, 0);
    *address = start + -(word)start % GRANULE;
    return start == MAP_FAILED ? INVALID_VALUE : 0;
}

int cuMemCreate(word *handle, size_t size, int *properties, word flags) {
    char name[128];
    BEGIN();
    if (!size || size % GRANULE || properties[0] != 1 || properties[1] != 1 || properties[2] != 1)
        return INVALID_VALUE;
    snprintf(name, sizeof name, "video-%s", uuid_of(properties[3]));
    int fd = memfd_create(name, MFD_CLOEXEC);
    if (ftruncate(fd, size)) return OPERATING_SYSTEM;
    for (size_t at = 0; at < size; at += GRANULE / 8)
        if (pwrite(fd, "dirt", 4, at) < 0) return OPERATING_SYSTEM;
    *handle = fd;
    return 0;
}

int cuMemRelease(word handle) { BEGIN(); return close(handle & ~IMPORTED) ? INVALID_VALUE : 0; }

int cuMemExportToShareableHandle(int *fd, word handle, int type, word flags) {
    BEGIN();
    return type != 1 || (*fd = fcntl(handle, F_DUPFD_CLOEXEC, 0)) < 0 ? INVALID_VALUE : 0;
}

int cuMemImportFromShareableHandle(word *handle, long fd, int type) {
    BEGIN();
    int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    *handle = copy | IMPORTED;
    return type != 1 || copy < 0 ? INVALID_VALUE : 0;
}

int cuMemMap(void *address, size_t size, size_t offset, word handle, word flags) {
    BEGIN();
    if (offset || size != lseek(handle & ~IMPORTED, 0, SEEK_END)) return INVALID_VALUE;
    return mmap(address, size, PROT_NONE, MAP_SHARED | MAP_FIXED, handle & ~IMPORTED, 0) != address;
}

int cuMemUnmap(void *address, size_t size) {
    BEGIN();
    return mmap(address, size, PROT_NONE, RESERVED | MAP_FIXED, -1, 0) != address;
}

int cuMemSetAccess(void *address, size_t size, int *access, size_t number) {
    BEGIN();
    return number != 1 || access[0] != 1 || mprotect(address, size, access[2]) ? INVALID_VALUE : 0;
}

int cuMemsetD8_v2(void *address, unsigned char value, size_t size) {
    BEGIN_IN_CONTEXT();
    memset(address, value, size);
    return 0;
}

int cuMemcpyHtoD_v2(void *address, void *host, size_t size) {
    BEGIN_IN_CONTEXT();
    memcpy(address, host, size);
    return 0;
}

int cuMemcpyDtoH_v2(void *host, void *address, size_t size) {
    BEGIN_IN_CONTEXT();
    memcpy(host, address, size);
    return 0;
}
