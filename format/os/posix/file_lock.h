#pragma once

namespace kvtrie {

// Takes the writer's lock of an open file (spec, "Committing"), which ends when the file is closed.
// Returns 0 or an error number. That is EWOULDBLOCK if `wait` is not set and another has the lock.
int lock_exclusively(int descriptor, bool wait);

// Returns whether the file is on SMB, where a lock makes others' reads of the locked bytes fail.
bool has_mandatory_locks(int descriptor);

}  // namespace kvtrie
