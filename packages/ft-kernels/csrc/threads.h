/* Running tasks on torch's own threads. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* A function that Python calls. Those that return an int give 0, or 1 if memory ran out. */
#define EXPORT __attribute__((visibility("default")))

/* `scratch` is the running thread's own, aligned to 64 bytes. Any thread may take any task. */
typedef void task_function(const void *job, int64_t task, void *scratch);

int run_tasks(task_function *function, const void *job, int64_t count, size_t scratch_bytes);
int64_t thread_count(void);

/* Each thread keeps these areas from call to call, so that they stay in its cache. They end with the thread. */
typedef enum { FOR_TASK, FOR_CALL, AREAS } area;

/* At least `bytes`, aligned to 64, or NULL. What the area held is lost. */
void *reserve(area which, size_t bytes);

/* Takes the next part of a scratch area, which needs 64 spare bytes for each part. */
static inline void *carve(void **scratch, size_t bytes) {
    void *part = *scratch;
    *scratch = (char *)part + (bytes + 63) / 64 * 64;
    return part;
}
