/* Threads that never leave malloc and OpenSSL. Each keeps its first values after a restore.
 *
 * A thread knows of the restore by the file that the first argument names. That exists before the
 * replica runs, so the values are the replica's very first: no client could come earlier. */
#include <openssl/rand.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { THREADS = 4 };
static pthread_barrier_t seeded;

static unsigned long draw(void) {
    unsigned long *value = malloc(4096), copy;
    if (RAND_priv_bytes((unsigned char *)value, 4096) != 1)
        abort();
    copy = *value;
    free(value);
    return copy;
}

static void *work(void *restored) {
    draw();
    pthread_barrier_wait(&seeded);
    while (access(restored, F_OK))
        draw();
    dprintf(1, "drew %016lx\n", draw());
    return NULL;
}

int main(int count, char **arguments) {
    pthread_t thread;
    pthread_barrier_init(&seeded, NULL, THREADS + 1);
    for (int i = 0; i < THREADS; i++)
        pthread_create(&thread, NULL, work, arguments[1]);
    pthread_barrier_wait(&seeded);
    dprintf(1, "seeded\n");
    pause();
}
