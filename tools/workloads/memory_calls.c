/* Threads that make random memory calls, and check every page against a model.
 *
 *     cc -O2 -pthread memory_calls.c -o memory_calls && ./memory_calls FOLDER
 *
 * It fills 64 MiB, creates FOLDER/ready, and waits for FOLDER/go, which holds a seed and a style.
 * It then makes calls until FOLDER/stop exists, reads all of its memory, and writes "ok CALLS" or
 * the first wrong page to FOLDER/result. Each thread has buffers of its own, so the program has no
 * race, but the kernel hands the addresses that one thread vacates to the others.
 *
 *   moves      Moves and forks with almost no touch, so most pages move while they are missing.
 *   forks      Reads, writes, forks, and every call but growth and MREMAP_DONTUNMAP.
 *   growth     Reads, writes, and every call but fork. A buffer is touched where it has grown.
 *   untouched  No fork, and no touch after growth.
 *   hostile    The same with forks, and with MADV_WIPEONFORK set and cleared around them.
 *
 * In the last two styles the pager may be unable to tell the order of two calls. It then has to end
 * the replica.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PAGE = 4096, THREADS = 8, BUFFERS = 16, FIRST_PAGES = 128, MAX_PAGES = 192 };
enum { WRITABLE = PROT_READ | PROT_WRITE, PRIVATE = MAP_PRIVATE | MAP_ANONYMOUS };

struct buffer {
    atomic_int busy; /* Set while the memory and the model may disagree. */
    char *start;
    size_t pages;
    uint64_t labels[MAX_PAGES]; /* What each page holds. 0 stands for zeros. */
};

struct thread {
    struct buffer *buffers;
    uint64_t chance;
    int generation;         /* How many forks lie between this process and the first. */
    atomic_int *is_forking; /* Shared with its children: the first process is still inside fork. */
};

typedef void call(struct thread *, struct buffer *);

static struct buffer buffers[THREADS][BUFFERS];
static call *const *style;
static int touches_growth, wipes_beside_threads;
static atomic_int stopping;
static atomic_long calls;

static void report(const char *text) {
    char draft[32];
    snprintf(draft, sizeof draft, "draft-%d", gettid());
    int fd = open(draft, O_WRONLY | O_CREAT, 0644);
    if (write(fd, text, strlen(text)) > 0 && link(draft, "result") != 0)
        perror("result"); /* Only the first report is kept. */
}

static void fail(const char *what, const void *address) {
    char text[200];
    snprintf(text, sizeof text, "%s at %p in process %d (errno %d)", what, address, getpid(), errno);
    report(text);
    _exit(1);
}

static uint64_t scramble(uint64_t value) {
    value = (value ^ value >> 31) * 0xBF58476D1CE4E5B9;
    return (value ^ value >> 29) * 0x94D049BB133111EB;
}

static size_t below(struct thread *self, size_t limit) {
    return (scramble(++self->chance) >> 24) % limit;
}

static uint64_t word(uint64_t label, size_t index) { return label ? scramble(label + index) : 0; }

static void *checked(void *address) {
    if (address == MAP_FAILED)
        fail("a call failed", NULL);
    return address;
}

static void advise(struct buffer *b, int advice) {
    if (madvise(b->start, b->pages * PAGE, advice))
        fail("madvise failed", b->start);
}

static void put(struct buffer *b, size_t page, uint64_t label) {
    uint64_t *words = (uint64_t *)(b->start + page * PAGE);
    for (size_t index = 0; index < PAGE / 8; index++)
        words[index] = word(label, index);
    b->labels[page] = label;
}

static void check(struct buffer *b, size_t page) {
    uint64_t *words = (uint64_t *)(b->start + page * PAGE);
    for (size_t index = 0; index < PAGE / 8; index++)
        if (words[index] != word(b->labels[page], index))
            fail(words[index] ? "wrong bytes" : "zeros in place of data", words);
}

static void forget(struct buffer *b, size_t first, size_t count) {
    memset(b->labels + first, 0, count * sizeof *b->labels);
}

static void read_one(struct thread *self, struct buffer *b) { check(b, below(self, b->pages)); }

static void write_one(struct thread *self, struct buffer *b) {
    put(b, below(self, b->pages), scramble(self->chance));
}

static void drop(struct thread *self, struct buffer *b) {
    size_t first = below(self, b->pages), count = 1 + below(self, b->pages - first) / 16;
    if (madvise(b->start + first * PAGE, count * PAGE, MADV_DONTNEED))
        fail("madvise failed", b->start);
    forget(b, first, count);
}

static void move_with(struct buffer *b, size_t pages, int flags) {
    void *target = checked(mmap(NULL, pages * PAGE, PROT_NONE, PRIVATE, -1, 0));
    flags |= MREMAP_MAYMOVE | MREMAP_FIXED;
    b->start = checked(mremap(b->start, b->pages * PAGE, pages * PAGE, flags, target));
    b->pages = pages;
}

static void move(struct thread *self, struct buffer *b) {
    move_with(b, b->pages - (b->pages > 1 && !below(self, 8)), 0);
}

static void move_and_keep(struct thread *self, struct buffer *b) {
    struct buffer left = {.start = b->start, .pages = b->pages};
    move_with(b, b->pages, MREMAP_DONTUNMAP);
    if (touches_growth && !below(self, 4))
        read_one(self, &left);
    munmap(left.start, left.pages * PAGE);
}

/* Move the first pages over the whole of another buffer's, and leave a fresh buffer behind. */
static void move_over(struct thread *self, struct buffer *b) {
    struct buffer *other = self->buffers + below(self, BUFFERS);
    if (other == b || other->pages != b->pages)
        return;
    other->busy = 1;
    size_t size = b->pages * PAGE;
    checked(mremap(b->start, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, other->start));
    memcpy(other->labels, b->labels, sizeof b->labels);
    b->start = checked(mmap(NULL, size, WRITABLE, PRIVATE, -1, 0));
    forget(b, 0, b->pages);
    other->busy = 0;
}

static void grow(struct thread *self, struct buffer *b) {
    size_t old = b->pages, pages = old + below(self, MAX_PAGES - old + 1);
    b->start = checked(mremap(b->start, old * PAGE, pages * PAGE, MREMAP_MAYMOVE));
    b->pages = pages;
    forget(b, old, pages - old);
    if (touches_growth && pages > old)
        check(b, old);
}

static void shrink(struct thread *self, struct buffer *b) {
    size_t pages = b->pages - below(self, b->pages) / (b->pages > FIRST_PAGES ? 3 : 24);
    if (below(self, 2))
        checked(mremap(b->start, b->pages * PAGE, pages * PAGE, 0));
    else if (pages < b->pages)
        munmap(b->start + pages * PAGE, (b->pages - pages) * PAGE);
    b->pages = pages;
}

static void replace(struct thread *self, struct buffer *b) {
    if (below(self, 8))
        return;
    checked(mmap(b->start, b->pages * PAGE, WRITABLE, PRIVATE | MAP_FIXED, -1, 0));
    forget(b, 0, b->pages);
}

static void protect(struct thread *self, struct buffer *b) {
    size_t page = below(self, b->pages);
    mprotect(b->start + page * PAGE, PAGE, PROT_READ);
    check(b, page);
    mprotect(b->start + page * PAGE, PAGE, WRITABLE);
}

static void step(struct thread *self);

/* The child checks the buffers that no thread was changing at the moment of the fork. */
static void be_child(struct thread *self) {
    self->generation++;
    for (struct buffer *b = *buffers; b < *buffers + THREADS * BUFFERS; b++)
        if (!b->busy && !below(self, 3))
            read_one(self, b);
    for (int left = 6; left; left--)
        step(self);
    _exit(0);
}

static void fork_and_wait(struct thread *self, struct buffer *b) {
    if (self->generation > 1 || below(self, 4))
        return;
    /* If a child sets MADV_WIPEONFORK before its parent's fork has returned, the pager can't tell
     * that from a flag that was set at the fork, and that a parent's thread has since cleared. */
    int may_wipe = wipes_beside_threads || (self->generation && !*self->is_forking);
    int is_wiped = may_wipe && !below(self, self->generation ? 3 : 40), status;
    if (is_wiped)
        advise(b, MADV_WIPEONFORK);
    if (!self->generation)
        *self->is_forking = 1;
    pid_t child = fork();
    if (!self->generation && child)
        *self->is_forking = 0;
    if (is_wiped && child >= 0)
        advise(b, MADV_KEEPONFORK);
    if (child == 0) {
        forget(b, 0, is_wiped ? b->pages : 0);
        b->busy = 0;
        read_one(self, b);
        be_child(self);
    }
    if (child < 0 || waitpid(child, &status, 0) != child || status)
        fail("a child failed", NULL);
}

static call *const moves[] = {move, move, move, move, move, move, drop, fork_and_wait, NULL};
static call *const forks[] = {read_one, write_one, drop,    drop,    move,          move,
                              move_over, shrink,   replace, protect, fork_and_wait, NULL};
static call *const growth[] = {read_one, write_one, drop,    move,    move_over,     grow,
                               grow,     shrink,    replace, protect, move_and_keep, NULL};
static call *const untouched[] = {grow, grow, shrink, move, drop, move_over, move_and_keep, NULL};
static call *const hostile[] = {grow, grow, shrink, move, drop, replace, fork_and_wait, NULL};

static void step(struct thread *self) {
    size_t count = 0;
    while (style[count])
        count++;
    struct buffer *b = self->buffers + below(self, BUFFERS);
    b->busy = 1;
    style[below(self, count)](self, b);
    b->busy = 0;
}

static void *run(void *self) {
    for (; !stopping; calls++)
        step(self);
    return NULL;
}

static void wait_for(const char *name) {
    while (access(name, F_OK))
        usleep(5000);
}

int main(int count, char **words) {
    if (count != 2 || chdir(words[1]))
        return fputs("usage: memory_calls FOLDER\n", stderr), 2;
    for (size_t number = 0; number < THREADS * BUFFERS; number++) {
        /* Buffers that are adjacent in memory belong to different threads. */
        struct buffer *b = &buffers[number % THREADS][number / THREADS];
        b->start = checked(mmap(NULL, FIRST_PAGES * PAGE, WRITABLE, PRIVATE, -1, 0));
        for (b->pages = 0; b->pages < FIRST_PAGES; b->pages++)
            put(b, b->pages, scramble(1 + number * MAX_PAGES + b->pages));
    }
    close(creat("ready", 0644));
    wait_for("go");

    char text[32];
    unsigned long seed;
    FILE *order = fopen("go", "r");
    if (!order || fscanf(order, "%lu %31s", &seed, text) != 2)
        fail("go needs a seed and a style", NULL);
    style = !strcmp(text, "moves")    ? moves
            : !strcmp(text, "forks")  ? forks
            : !strcmp(text, "growth") ? growth
            : !strcmp(text, "hostile") ? hostile
                                       : untouched;
    touches_growth = style == growth;
    wipes_beside_threads = style == hostile;
    pthread_t handles[THREADS];
    struct thread threads[THREADS];
    atomic_int *flags = checked(mmap(NULL, PAGE, WRITABLE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    for (int number = 0; number < THREADS; number++) {
        uint64_t chance = scramble(1 + seed * THREADS + number);
        threads[number] = (struct thread){buffers[number], chance, 0, flags + number};
        pthread_create(handles + number, NULL, run, threads + number);
    }
    wait_for("stop");
    stopping = 1;
    for (int number = 0; number < THREADS; number++)
        pthread_join(handles[number], NULL);

    for (struct buffer *b = *buffers; b < *buffers + THREADS * BUFFERS; b++)
        for (size_t page = 0; page < b->pages; page++)
            check(b, page);
    snprintf(text, sizeof text, "ok %ld", calls);
    report(text);
    pause();
}
