// Preloaded into a daemon and its children: makes writes under SHIM_FOLDER fail, moves the clock, and stops replicas.
// All those processes and the test share the figures in the file SHIM_FILE.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

// In the order of `Figure` in shim.rs.
static struct { _Atomic long writes, allowed, error, failures, seconds, freezes; } *shared;
static const char *folder;

__attribute__((constructor)) static void start(int count, char **arguments) {
    int file = syscall(SYS_openat, AT_FDCWD, getenv("SHIM_FILE"), O_RDWR);
    folder = getenv("SHIM_FOLDER");
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (shared->freezes && count > 1 && strcmp(arguments[1], "serve") == 0) raise(SIGSTOP);
}

// A full disk still lets a file be removed, or opened if it is there: those calls need no room.
static int fails(const char *path, int needs_room) {
    if (!shared || strncmp(path, folder, strlen(folder)) != 0) return 0;
    int error = shared->error;
    if (needs_room) shared->writes++;
    if (!error || shared->writes <= shared->allowed || (error == ENOSPC && !needs_room)) return 0;
    shared->failures++;
    errno = error;
    return 1;
}

static int file_fails(int file) {
    char link[32], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    // The test's own record of the log is spared.
    return file > STDERR_FILENO && readlink(link, path, sizeof path - 1) > 0 && fails(path, 1);
}

static int is_new(const char *path) { return access(path, F_OK) != 0; }

#define REAL(name) ((typeof(&name))dlsym(RTLD_NEXT, #name))
#define GUARD(type, name, parameters, arguments, failure) \
    type name parameters { return (failure) ? -1 : REAL(name) arguments; }

GUARD(ssize_t, write, (int f, const void *b, size_t n), (f, b, n), file_fails(f))
GUARD(ssize_t, writev, (int f, const struct iovec *v, int n), (f, v, n), file_fails(f))
GUARD(ssize_t, pwrite64, (int f, const void *b, size_t n, off64_t at), (f, b, n, at), file_fails(f))
GUARD(ssize_t, pwrite, (int f, const void *b, size_t n, off_t at), (f, b, n, at), file_fails(f))
GUARD(int, ftruncate64, (int f, off64_t n), (f, n), file_fails(f))
GUARD(int, fsync, (int f), (f), file_fails(f))
GUARD(int, fdatasync, (int f), (f), file_fails(f))
GUARD(int, mkdir, (const char *p, mode_t m), (p, m), is_new(p) && fails(p, 1))
GUARD(int, rename, (const char *a, const char *p), (a, p), fails(p, 1))
GUARD(int, symlink, (const char *a, const char *p), (a, p), is_new(p) && fails(p, 1))
GUARD(int, unlink, (const char *p), (p), fails(p, 0))

#define GUARD_OPEN(name) \
    int name(const char *path, int flags, ...) { \
        va_list rest; \
        va_start(rest, flags); \
        int mode = va_arg(rest, int); \
        va_end(rest); \
        if ((flags & O_ACCMODE) != O_RDONLY && fails(path, (flags & O_CREAT) && is_new(path))) return -1; \
        return REAL(name)(path, flags, mode); \
    }

GUARD_OPEN(open)
GUARD_OPEN(open64)

int clock_gettime(clockid_t clock, struct timespec *time) {
    int result = syscall(SYS_clock_gettime, clock, time);
    if (shared && clock == CLOCK_REALTIME) time->tv_sec += shared->seconds;
    return result;
}
