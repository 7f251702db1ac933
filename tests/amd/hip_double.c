/* A stand-in for libamdhip64. Device memory is host memory, and a kernel that would run is written to a log.
   It refuses what HIP's documentation forbids. DOUBLE_CHIPS names the GPUs, and DOUBLE_LOG the file. */
#include <elf.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_DEVICE = 101, INVALID_IMAGE = 200,
       INVALID_HANDLE = 400, ILLEGAL_STATE = 401, NOT_FOUND = 500, NOT_READY = 600, CAPTURE_UNSUPPORTED = 900 };
enum { MEMORY = 64 << 20, SHARED = 65536, MOST = 4096 };

typedef struct { char text[1 << 16]; int running; } Graph;
typedef struct { Graph *capture; } Stream;
typedef struct { char name[64]; unsigned words; } Function;
typedef struct { int timed, recorded, done, time; } Event;

static struct { char *start; size_t size; } blocks[MOST];
static size_t used;
static int launches, idle_count, captures, planted_code;
static char planted[64];
static __thread int last_error, device;

#define REQUIRE(condition, code) if (!(condition)) return last_error = (code)
#define ENTER if (!strcmp(planted, __func__)) return planted[0] = 0, last_error = planted_code

static void note(const char *format, ...) {
    FILE *log = fopen(getenv("DOUBLE_LOG"), "a");
    va_list values;
    va_start(values, format);
    vfprintf(log, format, values);
    va_end(values);
    fclose(log);
}

/* The next call of that name fails. */
void plant(const char *name, int code) { strcpy(planted, name), planted_code = code; }
size_t bytes_in_use(void) { return used; }

static const char *chip(int index) {
    static __thread char name[256];
    const char *rest = getenv("DOUBLE_CHIPS");
    for (int length; sscanf(rest, "%255s%n", name, &length) == 1; rest += length)
        if (!index--) return name;
    return NULL;
}

int hipGetLastError(void) { int error = last_error; last_error = 0; return error; }
const char *hipGetErrorString(int code) { return code == OUT_OF_MEMORY ? "out of memory" : "the double's words"; }

int hipGetDeviceCount(int *count) {
    ENTER;
    for (*count = 0; chip(*count); ++*count) {}
    REQUIRE(*count, NO_DEVICE);
    return 0;
}

int hipSetDevice(int index) { REQUIRE(chip(index), INVALID_DEVICE); device = index; return 0; }

#ifndef ROCM_5
int hipGetDevicePropertiesR0600(char *properties, int index) {
    REQUIRE(chip(index), INVALID_DEVICE);
    strcpy(properties, "Test double");
    *(size_t *)(properties + 288) = MEMORY;
    *(size_t *)(properties + 296) = SHARED;
    *(int *)(properties + 388) = 10 + index;
    strcpy(properties + 1160, chip(index));
    return 0;
}
#endif

int hipMalloc(void **address, size_t size) {
    int i = 0;
    while (i < MOST && blocks[i].start) i++;
    REQUIRE(i < MOST && used + size <= MEMORY, OUT_OF_MEMORY);
    *address = blocks[i].start = aligned_alloc(256, (size + 255) / 256 * 256);
    used += blocks[i].size = size;
    note("allocate %d %zu %zu\n", device, (size_t)*address, size);
    return 0;
}

int hipFree(char *address) {
    for (int i = 0; i < MOST; i++)
        if (blocks[i].start == address) return free(address), used -= blocks[i].size, blocks[i].start = NULL, 0;
    return last_error = INVALID_VALUE;
}

static int on_device(const char *address, size_t size) {
    for (int i = 0; i < MOST; i++)
        if (blocks[i].start && blocks[i].start <= address && address + size <= blocks[i].start + blocks[i].size)
            return 1;
    return 0;
}

int hipHostMalloc(void **address, size_t size, unsigned flags) {
    REQUIRE(flags & 2, INVALID_VALUE); /* Mapped. */
    *address = memset(malloc(size), 0xFF, size);
    return 0;
}
int hipHostGetDevicePointer(void **address, void *host, unsigned flags) {
    REQUIRE(!flags, INVALID_VALUE);
    *address = host;
    return 0;
}

int hipMemcpyWithStream(char *to, char *from, size_t size, int kind, Stream *stream) {
    ENTER;
    REQUIRE(!(stream && stream->capture), CAPTURE_UNSUPPORTED);
    REQUIRE(on_device(to, size) == (kind == 1) && on_device(from, size) == (kind == 2), INVALID_VALUE);
    memcpy(to, from, size);
    return 0;
}
int hipMemcpyDtoHAsync(char *to, char *from, size_t size, Stream *stream) {
    return hipMemcpyWithStream(to, from, size, 2, stream);
}

/* Like HIP, it takes only a linked code object, and it may read the image again later. */
int hipModuleLoadData(const void **module, const Elf64_Ehdr *image) {
    ENTER;
    REQUIRE(image->e_type == ET_DYN && image->e_machine == EM_AMDGPU, INVALID_IMAGE);
    note("load %d %u\n", device, image->e_flags & 0xFF);
    *module = image;
    return 0;
}

/* The number of arguments comes from the kernel's descriptor, whose third word is their size. */
int hipModuleGetFunction(Function **function, const char *image, const char *name) {
    const Elf64_Ehdr *header = (const void *)image;
    const Elf64_Shdr *sections = (const void *)(image + header->e_shoff);
    char wanted[80];
    snprintf(wanted, sizeof wanted, "%s.kd", name);
    for (const Elf64_Shdr *table = sections; table < sections + header->e_shnum; table++)
        for (size_t at = 0; table->sh_type == SHT_DYNSYM && at < table->sh_size; at += sizeof(Elf64_Sym)) {
            const Elf64_Sym *symbol = (const void *)(image + table->sh_offset + at);
            if (strcmp(image + sections[table->sh_link].sh_offset + symbol->st_name, wanted)) continue;
            const Elf64_Shdr *home = sections + symbol->st_shndx;
            *function = malloc(sizeof(Function));
            snprintf((*function)->name, sizeof (*function)->name, "%s", name);
            (*function)->words = ((const unsigned *)(image + home->sh_offset + symbol->st_value - home->sh_addr))[2] / 8;
            return 0;
        }
    return last_error = NOT_FOUND;
}

int hipModuleLaunchKernel(Function *function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                          unsigned threads_z, unsigned shared, Stream *stream, long **arguments, void **extra) {
    ENTER;
    REQUIRE(x && y * z * threads_y * threads_z == 1 && threads <= 1024 && shared <= SHARED && !extra, INVALID_VALUE);
    REQUIRE((size_t)x * threads < 1ul << 32, INVALID_VALUE);
    char line[4096], *end = line + sprintf(line, "kernel %s %u %u %u", function->name, x, threads, shared);
    for (unsigned i = 0; i < function->words; i++) end += sprintf(end, " %ld", *arguments[i]);
    strcpy(end, "\n");
    if (stream && stream->capture) strcat(stream->capture->text, line);
    else launches++, note("launch %d %zu\n%s", device, (size_t)stream, line);
    return 0;
}

int hipStreamCreateWithFlags(Stream **stream, unsigned flags) { *stream = calloc(1, sizeof(Stream)); return 0; }
int hipStreamIsCapturing(Stream *stream, int *status) { *status = stream && stream->capture; return 0; }
int hipStreamSynchronize(Stream *stream) { ENTER; REQUIRE(!(stream && stream->capture), CAPTURE_UNSUPPORTED); return 0; }
int hipDeviceSynchronize(void) { ENTER; REQUIRE(!captures, CAPTURE_UNSUPPORTED); idle_count++; return 0; }

int hipStreamBeginCapture(Stream *stream, int mode) {
    REQUIRE(stream, CAPTURE_UNSUPPORTED);
    REQUIRE(!stream->capture, ILLEGAL_STATE);
    stream->capture = calloc(1, sizeof(Graph)), captures++;
    return 0;
}
int hipStreamEndCapture(Stream *stream, Graph **graph) {
    REQUIRE(stream && stream->capture, ILLEGAL_STATE);
    *graph = stream->capture, stream->capture = NULL, captures--;
    return 0;
}
int hipGraphInstantiateWithFlags(Graph **executable, Graph *graph, unsigned long long flags) {
    ENTER;
    *executable = memcpy(malloc(sizeof(Graph)), graph, sizeof(Graph));
    note("instantiate\n");
    return 0;
}
int hipGraphDestroy(Graph *graph) { free(graph); return 0; }
int hipGraphLaunch(Graph *graph, Stream *stream) {
    graph->running = idle_count + 1;
    note("graph %d %zu\n%s", device, (size_t)stream, graph->text);
    return 0;
}
int hipGraphExecDestroy(Graph *graph) {
    note("destroy %s\n", graph->running > idle_count ? "running" : "idle");
    free(graph);
    return 0;
}

/* Each launch takes 3 ms. */
int hipEventCreateWithFlags(Event **event, unsigned flags) {
    *event = calloc(1, sizeof(Event)), (*event)->timed = !(flags & 2);
    return 0;
}
int hipEventRecord(Event *event, Stream *stream) {
    event->recorded = 1, event->done = 0, event->time = 3 * launches;
    return 0;
}
int hipEventSynchronize(Event *event) { event->done = 1; return 0; }
int hipEventElapsedTime(float *time, Event *start, Event *end) {
    REQUIRE(start->recorded && end->recorded && start->timed && end->timed, INVALID_HANDLE);
    REQUIRE(end->done, NOT_READY);
    *time = end->time - start->time;
    return 0;
}
int hipEventDestroy(Event *event) { free(event); return 0; }
