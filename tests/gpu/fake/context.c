/* The fake driver's thread within a workload. This file is included by driver.c.
 *
 * Video memory is a file outside the process. A checkpoint really moves it into a new anonymous
 * mapping and closes the devices, and a restore really reads that mapping and removes it. States and
 * error codes are those that driver 580 gives. A file `faults/VERB` makes the next such call fail.
 * Like the real thread, this one runs while another holds Python's GIL.
 */
#include <pthread.h>
#include <sys/mman.h>
#include <sys/prctl.h>

enum { RUNNING, LOCKED, CHECKPOINTED, FAILED };
enum { ILLEGAL_STATE = 401, NOT_READY = 600, NOT_SUPPORTED = 801 };

static const struct { const char *verb; int from, to; } moves[] = {
    {"lock", RUNNING, LOCKED}, {"checkpoint", LOCKED, CHECKPOINTED},
    {"restore", CHECKPOINTED, LOCKED}, {"unlock", LOCKED, RUNNING},
};

static volatile int state;
static pthread_mutex_t computing = PTHREAD_MUTEX_INITIALIZER;
static int opens_all, is_unsupported, devices[10], device_count, recorded_count, own_index;
static struct gpu recorded[8];
static char *saved;
static size_t video_size;
char fake_gpu[96], fake_video[4096]; /* The UUID of the GPU in use, and the video memory's file. */

/* A container can open only the GPUs that it has a node for. */
static int is_in_reach(struct gpu *g) {
    char node[32];
    snprintf(node, sizeof node, "/dev/nvidia%d", g->minor);
    return !getenv("FAKE_GPU_CONTAINER") || !access(node, F_OK);
}

/* Return the GPU of a list that has this UUID. */
static struct gpu *find(struct gpu *list, int length, const char *uuid) {
    for (struct gpu *g = list; g < list + length; g++)
        if (!strcmp(g->uuid, uuid)) return g;
    return NULL;
}

int fake_open(const char *name) { return open(path_of("dev", name), O_RDWR | O_CREAT, 0600); }

static void attach(struct gpu *own, const char *content) {
    char node[32];
    strcpy(fake_gpu, own->uuid);
    own_index = own - gpus;
    strcpy(fake_video, path_of("video", "XXXXXX"));
    FILE *file = fdopen(mkstemp(fake_video), "w");
    fwrite(content, 1, video_size, file);
    fclose(file);
    devices[0] = fake_open("nvidiactl");
    devices[1] = fake_open("nvidia-uvm");
    device_count = 2;
    for (struct gpu *g = gpus; g < gpus + count; g++) {
        snprintf(node, sizeof node, "nvidia%d", g->minor);
        if (g == own || (opens_all && is_in_reach(g))) devices[device_count++] = fake_open(node);
    }
}

static int has_shareable_memory(void) {
    char line[4096];
    int found = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps)) found |= strstr(line, "memfd:video") != NULL;
    fclose(maps);
    return found;
}

static int checkpoint(void) {
    if (is_unsupported || has_shareable_memory()) return NOT_SUPPORTED;
    saved = mmap(NULL, video_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    FILE *file = fopen(fake_video, "r");
    if (fread(saved, 1, video_size, file) != video_size) abort();
    fclose(file);
    unlink(fake_video);
    load();
    recorded_count = 0;
    for (struct gpu *g = gpus; g < gpus + count; g++)
        if (is_in_reach(g)) recorded[recorded_count++] = *g;
    while (device_count) close(devices[--device_count]);
    return 0;
}

/* Pairs must map every recorded GPU, open or not, to a GPU of its own of the same model. */
static int restore(char **words, int word_count) {
    struct gpu *own = NULL;
    int olds = 0, news = 0;
    load();
    if (word_count && word_count != 2 * recorded_count) return INVALID_VALUE;
    for (int pair = 0; pair < recorded_count; pair++) {
        const char *from = word_count ? words[2 * pair] : recorded[pair].uuid;
        struct gpu *old = find(recorded, recorded_count, from);
        struct gpu *new = find(gpus, count, word_count ? words[2 * pair + 1] : from);
        if (!old || !new || !is_in_reach(new) || strcmp(old->model, new->model)) return INVALID_VALUE;
        if (olds & 1 << (old - recorded) || news & 1 << (new - gpus)) return INVALID_VALUE;
        olds |= 1 << (old - recorded);
        news |= 1 << (new - gpus);
        if (!strcmp(old->uuid, fake_gpu)) own = new;
    }
    attach(own, saved);
    munmap(saved, video_size);
    return 0;
}

/* Take the first of the comma-separated faults that are planned for a verb. */
static void take_fault(const char *verb, char fault[256]) {
    FILE *file = fopen(path_of("faults", verb), "r");
    *fault = 0;
    if (!file) return;
    fault[fread(fault, 1, 255, file)] = 0;
    fclose(file);
    char *later = strchr(fault, ',');
    if (!later) {
        unlink(path_of("faults", verb));
        return;
    }
    *later = 0;
    fputs(later + 1, file = fopen(path_of("faults", verb), "w"));
    fclose(file);
}

static int call(const char *verb, char **words, int word_count) {
    char fault[256];
    int code = 0, next = state;
    take_fault(verb, fault);
    for (int move = 0; move < 4; move++)
        if (!strcmp(verb, moves[move].verb)) {
            if (state != moves[move].from) return ILLEGAL_STATE;
            next = moves[move].to;
        }
    while (!strcmp(fault, "hang")) pause();
    if (!strcmp(fault, "busy")) {
        usleep(atoi(words[0]) ? atoi(words[0]) * 1000 : -1);
        return NOT_READY;
    }
    if (sscanf(fault, "fatal %d", &code) == 1) state = FAILED;
    if (code || (code = atoi(fault))) return code;
    if (!strcmp(verb, "checkpoint") && (code = checkpoint())) return code;
    if (!strcmp(verb, "restore") && (code = restore(words, word_count))) return code;
    pthread_mutex_lock(&computing);
    state = next;
    pthread_mutex_unlock(&computing);
    /* With "late", the state has already changed, but the reply waits until the test allows it. */
    while (!strcmp(fault, "late") && access(path_of("faults", "over"), F_OK)) usleep(10000);
    return 0;
}

static void *serve(void *requests) {
    char line[1024], *words[20], *rest;
    prctl(PR_SET_NAME, "cuda00001400006");
    while (fgets(line, sizeof line, requests)) {
        int length = 0;
        for (rest = line; (words[length] = strtok_r(rest, " \n", &rest));) length++;
        int code = call(words[1], words + 2, length - 2);
        dprintf(REPLIES, "%s %d %d\n", words[0], code, state);
    }
    return NULL;
}

/* Return the descriptor of /dev/nvidia-uvm. */
int fake_start(const char *content, size_t size, int all, int unsupported) {
    pthread_t thread;
    struct gpu *first = gpus;
    video_size = size, opens_all = all, is_unsupported = unsupported;
    for (load(); !is_in_reach(first);) first++;
    attach(first, content);
    pthread_create(&thread, NULL, serve, fdopen(REQUESTS, "r"));
    return devices[1];
}

void fake_begin_work(void) {
    for (; pthread_mutex_lock(&computing), state != RUNNING; usleep(1000))
        pthread_mutex_unlock(&computing);
}

void fake_end_work(void) { pthread_mutex_unlock(&computing); }
