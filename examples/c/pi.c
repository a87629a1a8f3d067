/* Estimates pi by throwing darts, and survives lost nodes with no library: only files and variables. */
#define _POSIX_C_SOURCE 200809L
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { STEPS = 1000, DARTS_PER_STEP = 1000000 };

static struct { uint64_t random, hits; } state;

static void fail(const char *what) {
    perror(what);
    exit(1);
}

static long number(const char *variable) {
    const char *value = getenv(variable);
    return value ? atol(value) : 0;
}

static double uniform(void) {
    state.random = state.random * 6364136223846793005u + 1442695040888963407u;
    return (double)(state.random >> 11) / (1ull << 53);
}

/* The step to go on from: 0 on a first run, when the variable is unset. */
static long restore(void) {
    const char *folder = getenv("OUTLAST_RESTORE_DIR");
    if (!folder) return 0;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/state", folder);
    FILE *file = fopen(path, "rb");
    if (!file || fread(&state, sizeof state, 1, file) != 1) fail(path);
    fclose(file);
    return number("OUTLAST_RESTORE_STEP");
}

/* Write into STEP.tmp, close everything, and rename it to STEP. From then on it is outlast's. */
static void save(const char *folder, long step) {
    char draft[PATH_MAX], path[PATH_MAX + 8], final[PATH_MAX];
    snprintf(draft, sizeof draft, "%s/%ld.tmp", folder, step);
    snprintf(path, sizeof path, "%s/state", draft);
    snprintf(final, sizeof final, "%s/%ld", folder, step);
    if (mkdir(draft, 0700)) fail(draft);
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(&state, sizeof state, 1, file) != 1 || fclose(file)) fail(path);
    if (rename(draft, final)) fail(final);
}

int main(void) {
    const char *save_folder = getenv("OUTLAST_SAVE_DIR"), *due_file = getenv("OUTLAST_DUE_FILE");
    long rank = number("OUTLAST_RANK"), every = number("OUTLAST_EVERY_STEPS");
    state.random = (uint64_t)rank + 1;

    for (long step = restore() + 1; step <= STEPS; step++) {
        for (int dart = 0; dart < DARTS_PER_STEP; dart++) {
            double x = uniform(), y = uniform();
            state.hits += x * x + y * y < 1;
        }
        /* The due file stays until every rank has saved one and the same step. */
        if (save_folder && ((every && step % every == 0) || access(due_file, F_OK) == 0)) save(save_folder, step);
    }

    char name[32];
    snprintf(name, sizeof name, "pi-%ld.txt", rank);
    FILE *result = fopen(name, "w");
    if (!result) fail(name);
    fprintf(result, "%.9f from %" PRIu64 " hits\n", 4.0 * (double)state.hits / STEPS / DARTS_PER_STEP, state.hits);
    return fclose(result) != 0;
}
