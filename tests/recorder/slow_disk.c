/* Makes the recorder's drain thread wait SLOW_DISK_MS before each of its writes. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier) */
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
__attribute__((visibility("default"))) ssize_t pwrite(int descriptor, const void* data, size_t size,
                                                      off_t offset) {
  char thread[16] = "";
  const char* delay = getenv("SLOW_DISK_MS");
  if (delay != NULL && prctl(PR_GET_NAME, thread) == 0 && strcmp(thread, "rankscope-drain") == 0) {
    usleep((useconds_t)strtol(delay, NULL, 10) * 1000);
  }
  return syscall(SYS_pwrite64, descriptor, data, size, offset);
}
