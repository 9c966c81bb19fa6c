// Loaded into a build's programs by LD_PRELOAD. Reports each file that a tool opens to read.
//
// Records are appended to the file that KERNELPKG_OBSERVED names, each in one write:
//
//     TOOL \0 SIZE INODE MTIME CTIME \0 PATH \0
//
// The middle field describes the very file that was opened. It is empty if PATH names no file.

#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

char* getenv(const char*);

enum { LONGEST_PATH = 4096, CANNOT_REPORT = 125 };

// Only these report. What a shell or a compiler's wrapper reads is not a module's input.
static const char* const TOOLS[] = {
    "cc1", "cc1plus", "lto1",     "collect2", "g++",   "gcc",       "c++",    "as",
    "ld",  "nvcc",    "cudafe++", "cicc",     "ptxas", "fatbinary", "nvlink",
};

static int report = -1;
static const char* tool;

// Finds the tool among the words of this program's name, as in x86_64-linux-gnu-ld.bfd.
__attribute__((constructor)) static void start(void) {
  char program[LONGEST_PATH] = "", *rest;
  const char* path = getenv("KERNELPKG_OBSERVED");
  if (!path || readlink("/proc/self/exe", program, sizeof program - 1) < 0) return;
  for (char* word = basename(program); (word = strtok_r(word, "-._ ", &rest)); word = NULL)
    for (size_t index = 0; index < sizeof TOOLS / sizeof *TOOLS; index++)
      if (strcmp(word, TOOLS[index]) == 0) tool = TOOLS[index];
  if (tool) report = syscall(SYS_openat, AT_FDCWD, path, O_WRONLY | O_APPEND | O_CLOEXEC);
}

static long long nanoseconds(struct timespec time) {
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void note(int folder, const char* path, int opened) {
  char record[2 * LONGEST_PATH + 128], stamp[96] = "", parent[LONGEST_PATH + 1] = "", link[32];
  struct stat file;
  int saved = errno, size;
  if (report >= 0 && path) {
    if (opened >= 0 && fstat(opened, &file) == 0 && !S_ISDIR(file.st_mode))
      sprintf(stamp, "%lld %llu %lld %lld", (long long)file.st_size,
              (unsigned long long)file.st_ino, nanoseconds(file.st_mtim),
              nanoseconds(file.st_ctim));
    if (folder != AT_FDCWD && *path != '/') {
      sprintf(link, "/proc/self/fd/%d", folder);
      if ((size = readlink(link, parent, LONGEST_PATH - 1)) > 0) parent[size] = '/';
    }
    size = 1 + sprintf(record, "%s%c%s%c%s%.4095s", tool, 0, stamp, 0, parent, path);
    if (write(report, record, size) != size) _exit(CANNOT_REPORT);
  }
  errno = saved;
}

#define NEXT(name) \
  static __typeof__(name)* next; \
  if (!next) next = (__typeof__(name)*)dlsym(RTLD_NEXT, #name)

#define OPEN(name, folder, parameters, ...) \
  int name parameters { \
    NEXT(name); \
    va_list rest; \
    va_start(rest, flags); \
    int opened = next(__VA_ARGS__, flags, va_arg(rest, int)); \
    va_end(rest); \
    if (!(flags & (O_WRONLY | O_CREAT | O_TRUNC))) note(folder, path, opened); \
    return opened; \
  }

#define FOPEN(name) \
  FILE* name(const char* path, const char* mode) { \
    NEXT(name); \
    FILE* opened = next(path, mode); \
    if (*mode == 'r') note(AT_FDCWD, path, opened ? fileno(opened) : -1); \
    return opened; \
  }

OPEN(open, AT_FDCWD, (const char* path, int flags, ...), path)
OPEN(open64, AT_FDCWD, (const char* path, int flags, ...), path)
OPEN(openat, folder, (int folder, const char* path, int flags, ...), folder, path)
OPEN(openat64, folder, (int folder, const char* path, int flags, ...), folder, path)
FOPEN(fopen)
FOPEN(fopen64)

// What a program that was built with _FORTIFY_SOURCE calls.
int __open_2(const char* path, int flags) { return open(path, flags, 0); }
int __open64_2(const char* path, int flags) { return open64(path, flags, 0); }
int __openat_2(int at, const char* path, int flags) { return openat(at, path, flags, 0); }
int __openat64_2(int at, const char* path, int flags) { return openat64(at, path, flags, 0); }
