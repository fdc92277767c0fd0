#include "threads.h"

#include <immintrin.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

/* Entry points of the OpenMP runtime that torch has loaded. A second runtime's threads would compete with its. */
static void (*start_team)(void (*)(void *), void *, unsigned threads, unsigned flags);
static int (*most_threads)(void), (*thread_number)(void);

/* Softmax's tails are subnormal, and some CPUs take a hundred times as long over those. */
#define SUBNORMALS_ARE_ZERO 0x8040

#define MOST_SHARES 64

/* Each thread has a share of neighbouring tasks, and helps with the others' once that is done. So from one kernel to
 * the next it mostly meets the same tokens, which are still in its cache. */
typedef struct {
    _Alignas(64) atomic_int_fast64_t next;
    int64_t end;
} share;

typedef struct {
    task_function *function;
    const void *job;
    size_t scratch_bytes;
    share *shares;
    int64_t count;
    atomic_int failed;
} queue;

EXPORT void ft_use_threads(void (*team)(void (*)(void *), void *, unsigned, unsigned), int (*count)(void), int (*number)(void)) {
    start_team = team;
    most_threads = count;
    thread_number = number;
}

int64_t thread_count(void) { return most_threads(); }

typedef struct {
    void *start;
    size_t bytes;
} memory;

static _Thread_local memory areas[AREAS];
static pthread_key_t at_thread_exit;

static void free_areas(void *own) {
    for (memory *held = own; held < (memory *)own + AREAS; held++) free(held->start);
}

__attribute__((constructor)) static void watch_threads(void) { pthread_key_create(&at_thread_exit, free_areas); }

void *reserve(area which, size_t bytes) {
    memory *held = &areas[which];
#ifdef __SANITIZE_ADDRESS__
    held->bytes = 0; /* An area of just the size that was asked for shows each overrun. */
#endif
    if (bytes > held->bytes || !held->start) {
        pthread_setspecific(at_thread_exit, areas);
        free(held->start);
        *held = (memory){NULL, bytes};
        if (posix_memalign(&held->start, 64, bytes)) *held = (memory){NULL, 0};
    }
    return held->start;
}

static void work(void *argument) {
    queue *tasks = argument;
    void *scratch = reserve(FOR_TASK, tasks->scratch_bytes);
    if (!scratch) {
        tasks->failed = 1;
        return;
    }
    unsigned modes = _mm_getcsr();
    _mm_setcsr(modes | SUBNORMALS_ARE_ZERO);
    for (int64_t turn = 0, own = thread_number(); turn < tasks->count; turn++) {
        share *s = &tasks->shares[(own + turn) % tasks->count];
        for (int64_t task; s->next < s->end && (task = s->next++) < s->end;) tasks->function(tasks->job, task, scratch);
    }
    _mm_setcsr(modes);
}

int run_tasks(task_function *function, const void *job, int64_t count, size_t scratch_bytes) {
    share shares[MOST_SHARES];
    queue tasks = {function, job, scratch_bytes, shares, thread_count() < MOST_SHARES ? thread_count() : MOST_SHARES, 0};
    for (int64_t i = 0; i < tasks.count; i++) {
        atomic_init(&shares[i].next, count * i / tasks.count);
        shares[i].end = count * (i + 1) / tasks.count;
    }
    if (count > 1) start_team(work, &tasks, 0, 0);
    else work(&tasks);
    return tasks.failed;
}
