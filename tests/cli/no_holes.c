// Preloaded into a program, this makes every file system one that cannot punch holes.

#include <errno.h>
#include <sys/types.h>

int fallocate(int descriptor, int mode, off_t offset, off_t size) {
  errno = EOPNOTSUPP;
  return -1;
}

int fallocate64(int descriptor, int mode, off_t offset, off_t size) {
  return fallocate(descriptor, mode, offset, size);
}
