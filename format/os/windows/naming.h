#pragma once

// This is how files get and change their names on Windows.
//
// A new file has the temporary name .kvtrie-XXXXXXXXXXXXXXXX.tmp until it is published. Its process
// keeps it open all that time, so one that nobody has open was left by a process that died.
//
// NTFS replaces a file in one step even while it is open. FAT, exFAT and most network shares do
// not, so there the old file first steps aside as NAME.kvtrie-replaced. If the process dies before
// the new one has the name, whoever next misses NAME moves the old file back.

#include "format/os/windows/handle.h"

namespace kvtrie {

// Creates a file in the folder of `path` that only this user and administrators may open, and sets
// `name` to its temporary name. Throws on failure.
Handle create_temporary_file(const std::filesystem::path& path, std::filesystem::path& name);
// Removes the temporary files that dead processes left in the folder.
void sweep_temporary_files(const std::filesystem::path& folder);

// These return 0 or an error number. The first gives ERROR_ALREADY_EXISTS if the name is taken.
DWORD rename_if_free(const std::filesystem::path& from, const std::filesystem::path& to);
DWORD replace_file(const std::filesystem::path& from, const std::filesystem::path& to);
DWORD remove_file(const std::filesystem::path& path);
// Opens a file or a folder as `open_existing` does. One that seems to be missing may only have
// stepped aside, so this waits for a replacement that is under way, or undoes one that was cut
// short.
DWORD open_by_name(const std::filesystem::path& path, DWORD access, DWORD flags, Handle& file);

}  // namespace kvtrie
