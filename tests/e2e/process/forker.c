/* A preloading server in small: forks of one process that shares 32 MiB with them.
 *
 *     forker FOLDER CHILDREN
 *
 * It forks CHILDREN children and a grandchild, each of which changes one page. After FOLDER/ready
 * it takes orders from FOLDER/order: "c" forks more children, and "f" forks with changed flags.
 * SIGUSR1 makes any of the processes check its heap. All report to FOLDER/said.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PAGE = 4096, SIZE = 32 << 20, SMALL = 1 << 20, WORDS = PAGE / 8 };

static uint64_t *heap, *wiped, *kept, *left_out;
static size_t own_page = SIZE; /* The page that this process has changed, if any. */

static uint64_t word(size_t index) {
    uint64_t value = (index + 1) * 0xBF58476D1CE4E5B9;
    return (value ^ value >> 29) * 0x94D049BB133111EB;
}

/* At a fixed address, so that there is room to grow. */
static uint64_t *filled(uintptr_t address, size_t size) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    uint64_t *words = mmap((void *)address, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    for (size_t index = 0; index < size / 8; index++)
        words[index] = word(index);
    return words;
}

static int holds(const uint64_t *words, size_t size, int is_data) {
    for (size_t index = 0; index < size / 8; index++)
        if (words[index] != (is_data && index / WORDS != own_page ? word(index) : 0))
            return 0;
    return 1;
}

static void say(const char *what, int is_right) {
    int fd = open("said", O_WRONLY | O_CREAT | O_APPEND, 0644);
    dprintf(fd, "%s:%s\n", what, is_right ? "right" : "wrong");
    close(fd);
}

static void check(int signal) { say("heap", holds(heap, SIZE, signal)); }

static void be_idle(size_t page) {
    own_page = page;
    memset(heap + page * WORDS, 0, PAGE);
    say("child", heap[(page + 1000) * WORDS] == word((page + 1000) * WORDS));
    for (;;)
        pause();
}

static void fork_children(int count) {
    for (int number = 0; number < count; number++)
        if (!fork())
            be_idle(number * 397 + (number || fork() ? 0 : 6000));
}

/* None of these calls has an event. */
static void fork_with_flags(void) {
    madvise(wiped, SMALL, MADV_WIPEONFORK);
    madvise(kept, SMALL, MADV_KEEPONFORK);
    madvise(left_out + SMALL / 8, SMALL, MADV_DONTFORK);
    pid_t child = fork();
    if (!child) {
        int has_grown = mremap(left_out, SMALL, 2 * SMALL, 0) == left_out;
        say("dontfork", has_grown && holds(left_out + SMALL / 8, SMALL, 0));
        say("wipeonfork", holds(wiped, SMALL, 0));
        say("keeponfork", holds(kept, SMALL, 1));
        _exit(0);
    }
    waitpid(child, NULL, 0);
    say("parent", holds(wiped, SMALL, 1) && holds(left_out, 2 * SMALL, 1));
}

int main(int count, char **words) {
    if (count != 3 || chdir(words[1]))
        return 2;
    heap = filled(0x100000000000, SIZE);
    wiped = filled(0x200000000000, SMALL);
    kept = filled(0x210000000000, SMALL);
    left_out = filled(0x220000000000, 2 * SMALL);
    madvise(kept, SMALL, MADV_WIPEONFORK);
    signal(SIGUSR1, check);
    fork_children(atoi(words[2]));
    close(creat("ready", 0644));
    for (;; usleep(5000)) {
        char order = 0;
        int fd = open("order", O_RDONLY);
        if (fd >= 0 && read(fd, &order, 1) == 1)
            unlink("order");
        close(fd);
        if (order == 'c')
            fork_children(8);
        else if (order == 'f')
            fork_with_flags();
    }
}
