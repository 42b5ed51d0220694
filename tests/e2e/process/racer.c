/* Forks that coincide with something else, while all of the heap is still missing.
 *
 *     racer FOLDER
 *
 * After FOLDER/ready it waits for FOLDER/go, which names a race. It runs that ROUNDS times, and
 * writes "right" or "wrong" to FOLDER/result.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PAGE = 4096, SLOT = 1 << 20, ROUNDS = 48, DATA = 0x5A };

static char *heap;

static char *slot(long round) { return heap + round * SLOT; }

static int has_succeeded(pid_t child) {
    int status;
    return waitpid(child, &status, 0) == child && !status;
}

static pid_t fork_to_expect(long round, char value) {
    pid_t child = fork();
    if (!child)
        _exit(slot(round)[SLOT / 2] != value);
    return child;
}

static void *drop(void *round) {
    usleep(100);
    madvise(slot((long)round), SLOT, MADV_DONTNEED);
    return NULL;
}

/* In either order, the child has zeros. */
static int drop_what_is_wiped(long round) {
    pthread_t thread;
    madvise(slot(round), SLOT, MADV_WIPEONFORK);
    pthread_create(&thread, NULL, drop, (void *)round);
    int is_right = has_succeeded(fork_to_expect(round, 0));
    return !pthread_join(thread, NULL) && is_right;
}

static int wipe_after_fork(long round) {
    pid_t child = fork_to_expect(round, DATA);
    madvise(slot(round), SLOT, MADV_WIPEONFORK);
    return has_succeeded(child);
}

static void *drop_for_ever(void *page) {
    while (!madvise(page, PAGE, MADV_DONTNEED))
        continue;
    return NULL;
}

static int exec_among_calls(long round) {
    pid_t child = fork();
    if (child)
        return has_succeeded(child);
    for (pthread_t thread, number = 0; number < 4; number++)
        pthread_create(&thread, NULL, drop_for_ever, heap + number * PAGE);
    usleep(5000 + round * 100);
    execl("/bin/true", "true", NULL);
    _exit(1);
}

static int kill_a_forker(long round) {
    pid_t child = fork();
    while (!child)
        if (!fork()) {
            usleep(50000);
            _exit(0);
        }
    usleep(15000 + round * 200);
    kill(child, SIGKILL);
    return !has_succeeded(child) && slot(round)[0] == DATA;
}

/* No event says which process a grandchild comes from, and its uncle is always inside `clone`. */
static int fork_beside_spawns(long round) {
    if (!round && !fork())
        for (pid_t child;; has_succeeded(child))
            posix_spawn(&child, "/bin/true", NULL, NULL, (char *[]){"true", NULL}, environ);
    pid_t child = fork();
    if (child)
        return has_succeeded(child);
    madvise(slot(round), SLOT, MADV_WIPEONFORK);
    usleep(2000);
    _exit(!has_succeeded(fork_to_expect(round, 0)));
}

int main(int count, char **words) {
    if (count != 2 || chdir(words[1]))
        return 2;
    heap = mmap(NULL, ROUNDS * SLOT, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memset(heap, DATA, ROUNDS * SLOT);
    close(creat("ready", 0644));

    char name[32];
    FILE *order;
    while (!(order = fopen("go", "r")))
        usleep(5000);
    if (fscanf(order, "%31s", name) != 1)
        return 2;
    int (*race)(long) = !strcmp(name, "drop")   ? drop_what_is_wiped
                        : !strcmp(name, "wipe") ? wipe_after_fork
                        : !strcmp(name, "exec") ? exec_among_calls
                        : !strcmp(name, "kill") ? kill_a_forker
                                                : fork_beside_spawns;
    int is_right = 1;
    for (long round = 0; round < ROUNDS; round++)
        is_right &= race(round);
    dprintf(creat("result", 0644), is_right ? "right" : "wrong");
    pause();
}
