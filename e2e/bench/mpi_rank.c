/* One MPI rank. Usage: mpi_rank SECONDS OP:BYTES...  The method is in docs/benchmarks.md. */
#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WARMUP = 2, MIN_SAMPLES = 7, MAX_SAMPLES = 2000 };
enum op { ALLREDUCE, BROADCAST, ALLGATHER };
static int rank, ranks;

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static void measure(const char *name, long bytes, double seconds) {
    enum op op = !strcmp(name, "allreduce") ? ALLREDUCE
               : !strcmp(name, "broadcast") ? BROADCAST : ALLGATHER;
    int n = bytes / 4, calls = bytes <= 4096 ? 16 : 1, blocks = op == ALLGATHER ? ranks : 1;
    float *buf = aligned_alloc(4096, (bytes * blocks + 4095) / 4096 * 4096);
    float growth = powf(ranks, calls - 1);
    static double times[MAX_SAMPLES];
    int samples = -WARMUP, wrong = 0, more = 1;
    double start = MPI_Wtime();

    while (more) {
        for (int b = 0; b < blocks; b++)
            for (int i = 0; i < n; i++) buf[(long)b * n + i] = (i & 255) + rank + 1;
        MPI_Barrier(MPI_COMM_WORLD);
        double t = MPI_Wtime();
        for (int c = 0; c < calls; c++) {
            if (op == ALLREDUCE)
                MPI_Allreduce(MPI_IN_PLACE, buf, n, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
            else if (op == BROADCAST)
                MPI_Bcast(buf, n, MPI_FLOAT, 0, MPI_COMM_WORLD);
            else
                MPI_Allgather(MPI_IN_PLACE, 0, MPI_FLOAT, buf, n, MPI_FLOAT, MPI_COMM_WORLD);
        }
        t = (MPI_Wtime() - t) / calls;
        MPI_Barrier(MPI_COMM_WORLD);
        for (int b = 0; b < blocks; b++)
            for (int i = 0; i < n; i++) {
                float want = op == ALLREDUCE
                    ? (ranks * (i & 255) + ranks * (ranks + 1) / 2) * growth : (i & 255) + b + 1;
                wrong |= !(fabsf(buf[(long)b * n + i] - want) <= 1e-5f * want);
            }
        if (samples >= 0) times[samples] = t;
        samples++;
        more = samples < MIN_SAMPLES || (samples < MAX_SAMPLES && MPI_Wtime() - start < seconds);
        MPI_Allreduce(MPI_IN_PLACE, &more, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
    }
    MPI_Allreduce(MPI_IN_PLACE, times, samples, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
    qsort(times, samples, sizeof *times, ascending);
    if (rank == 0)
        printf("{\"op\": \"%s\", \"bytes\": %ld, \"median_us\": %.3f, \"p90_us\": %.3f, "
               "\"samples\": %d, \"correct\": %s}\n", name, bytes, times[samples / 2] * 1e6,
               times[samples * 9 / 10] * 1e6, samples, wrong ? "false" : "true");
    fflush(stdout);
    free(buf);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int i = 2; i < argc; i++) {
        char name[16];
        long bytes;
        if (sscanf(argv[i], "%15[a-z]:%ld", name, &bytes) != 2) MPI_Abort(MPI_COMM_WORLD, 2);
        measure(name, bytes, atof(argv[1]));
    }
    return MPI_Finalize();
}
