#include "format/os/windows/naming.h"

#include <fmt/format.h>
#include <sddl.h>

#include <array>
#include <cstring>
#include <random>
#include <vector>

#include "format/os/internal.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

// A virus scanner opens a new file for a moment, and may not let it be renamed meanwhile.
constexpr int kMostAttempts = 40;
constexpr DWORD kAttemptDelayMs = 50;
// These are FILE_RENAME_FLAG_REPLACE_IF_EXISTS and FILE_RENAME_FLAG_POSIX_SEMANTICS.
constexpr DWORD kReplaceEvenIfOpen = 1 | 2;

fs::path temporary_name_beside(const fs::path& path) {
  std::random_device random;
  return folder_of(path) / fmt::format(".kvtrie-{:08x}{:08x}.tmp", random(), random());
}

fs::path aside_name(const fs::path& path) { return fs::path(path) += ".kvtrie-replaced"; }

// Returns the rights that a text of the Security Descriptor Definition Language gives.
void* rights_from(const std::string& text) {
  void* rights = nullptr;
  ConvertStringSecurityDescriptorToSecurityDescriptorA(text.c_str(), SDDL_REVISION_1, &rights,
                                                       nullptr);
  return rights;
}

// Returns rights for this user, the owner, administrators and the system, or null if there is no
// telling who the user is.
void* private_rights() {
  static void* const kRights = []() -> void* {
    HANDLE token = nullptr;
    OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &token);
    const Handle owner(token);
    alignas(TOKEN_USER) std::array<char, sizeof(TOKEN_USER) + SECURITY_MAX_SID_SIZE> user{};
    DWORD size = 0;
    char* id = nullptr;
    if (GetTokenInformation(token, TokenUser, user.data(), user.size(), &size) == FALSE ||
        ConvertSidToStringSidA(reinterpret_cast<TOKEN_USER*>(user.data())->User.Sid, &id) == FALSE)
      return nullptr;
    const std::string text = fmt::format("D:P(A;;FA;;;{})(A;;FA;;;OW)(A;;FA;;;BA)(A;;FA;;;SY)", id);
    LocalFree(id);
    return rights_from(text);
  }();
  return kRights;
}

// A share may know the user by another id, so there a file gets the rights of its folder.
bool is_on_share(const fs::path& path) {
  std::wstring volume(fs::absolute(path).native().size() + MAX_PATH, 0);
  return GetVolumePathNameW(path.c_str(), volume.data(), static_cast<DWORD>(volume.size())) !=
             FALSE &&
         GetDriveTypeW(volume.c_str()) == DRIVE_REMOTE;
}

// Only one process of this machine is between the steps of a replacement at a time, whichever user
// runs it. The system releases the mutex of a process that dies.
class ReplacementLock {
 public:
  ReplacementLock() {
    constexpr DWORD kUse = SYNCHRONIZE | MUTEX_MODIFY_STATE;
    static void* const kForEveryone = rights_from(fmt::format("D:(A;;{:#x};;;WD)", kUse));
    SECURITY_ATTRIBUTES rights{.nLength = sizeof rights, .lpSecurityDescriptor = kForEveryone};
    mutex_ = Handle(CreateMutexExW(&rights, L"Global\\kvtrie-replacement", 0, kUse));
    if (mutex_) WaitForSingleObject(mutex_.get(), INFINITE);
  }
  ~ReplacementLock() {
    if (mutex_) ReleaseMutex(mutex_.get());
  }
  ReplacementLock(const ReplacementLock&) = delete;
  ReplacementLock& operator=(const ReplacementLock&) = delete;

  bool is_held() const { return static_cast<bool>(mutex_); }

 private:
  Handle mutex_;
};

template <class Attempt>
DWORD despite_scanners(const Attempt& attempt) {
  for (int attempts = 1;; ++attempts, Sleep(kAttemptDelayMs)) {
    const DWORD error = attempt();
    if (error != ERROR_SHARING_VIOLATION || attempts == kMostAttempts) return error;
  }
}

DWORD move_file(const fs::path& from, const fs::path& to, DWORD flags = 0) {
  return despite_scanners([&] {
    return error_of(MoveFileExW(from.c_str(), to.c_str(), flags | MOVEFILE_WRITE_THROUGH));
  });
}

DWORD replace_even_if_open(const fs::path& from, const fs::path& to) {
  const Handle file = open_existing(from, DELETE);
  if (!file) return GetLastError();
  const std::wstring name = fs::absolute(to).native();
  const size_t name_bytes = name.size() * sizeof(wchar_t);
  std::vector<char> request(sizeof(FILE_RENAME_INFO) + name_bytes);
  auto* const info = reinterpret_cast<FILE_RENAME_INFO*>(request.data());
  info->Flags = kReplaceEvenIfOpen;
  info->FileNameLength = static_cast<DWORD>(name_bytes);
  std::memcpy(request.data() + offsetof(FILE_RENAME_INFO, FileName), name.data(), name_bytes);
  return error_of(SetFileInformationByHandle(file.get(), FileRenameInfoEx, info,
                                             static_cast<DWORD>(request.size())));
}

// Clears up after a replacement that was cut short. The caller holds the ReplacementLock. If the
// name has been taken since, nothing tells which file matters, so the old one is kept too.
void settle(const fs::path& path) {
  const fs::path aside = aside_name(path);
  if (GetFileAttributesW(aside.c_str()) == INVALID_FILE_ATTRIBUTES) return;
  DWORD error = move_file(aside, path);
  for (int number = 1; error == ERROR_ALREADY_EXISTS || error == ERROR_FILE_EXISTS; ++number)
    error = move_file(aside, fs::path(path) += fmt::format(".kvtrie-old-{}", number));
}

}  // namespace

Handle create_temporary_file(const fs::path& path, fs::path& name) {
  name = temporary_name_beside(path);
  SECURITY_ATTRIBUTES rights{
      .nLength = sizeof rights,
      .lpSecurityDescriptor = is_on_share(name) ? nullptr : private_rights()};
  Handle file(CreateFileW(name.c_str(), GENERIC_READ | GENERIC_WRITE, kShareAll, &rights,
                          CREATE_NEW, FILE_FLAG_OVERLAPPED, nullptr));
  if (!file) fail_io("create", path);
  return file;
}

void sweep_temporary_files(const fs::path& folder) {
  if (!is_first_visit(folder)) return;
  WIN32_FIND_DATAW found{};
  const HANDLE search = FindFirstFileW((folder / ".kvtrie-????????????????.tmp").c_str(), &found);
  if (search == INVALID_HANDLE_VALUE) return;
  do {
    // This shares the file with nobody, so it fails if another has it open.
    const Handle removed(CreateFileW(
        (folder / found.cFileName).c_str(), GENERIC_READ | DELETE, 0, nullptr, OPEN_EXISTING,
        FILE_FLAG_DELETE_ON_CLOSE | FILE_FLAG_OPEN_REPARSE_POINT, nullptr));
  } while (FindNextFileW(search, &found) != FALSE);
  FindClose(search);
}

DWORD rename_if_free(const fs::path& from, const fs::path& to) {
  const ReplacementLock lock;
  settle(to);
  const DWORD error = move_file(from, to);
  return error == ERROR_FILE_EXISTS ? ERROR_ALREADY_EXISTS : error;
}

DWORD replace_file(const fs::path& from, const fs::path& to) {
  const ReplacementLock lock;
  settle(to);
  DWORD error = despite_scanners([&] { return replace_even_if_open(from, to); });
  if (!is_unsupported(error)) return error;
  error = error_of(
      MoveFileExW(from.c_str(), to.c_str(), MOVEFILE_REPLACE_EXISTING | MOVEFILE_WRITE_THROUGH));
  // A file that is open gives one of these errors, and so does a folder, which must stay.
  std::error_code ignored;
  if ((error != ERROR_ACCESS_DENIED && error != ERROR_SHARING_VIOLATION) || !lock.is_held() ||
      !fs::is_regular_file(to, ignored))
    return error;
  error = move_file(to, aside_name(to));
  if (error == 0) error = move_file(from, to);
  if (error == 0) remove_file(aside_name(to));
  settle(to);
  return error;
}

// Off NTFS, a removed file keeps its name until its last reader has closed it. So it first gets
// another.
DWORD remove_file(const fs::path& path) {
  if (std::error_code ignored; fs::is_directory(path, ignored)) return ERROR_ACCESS_DENIED;
  const fs::path name = temporary_name_beside(path);
  if (const DWORD error = move_file(path, name)) return error;
  const DWORD error = despite_scanners([&] { return error_of(DeleteFileW(name.c_str())); });
  if (error != 0) move_file(name, path);
  return error;
}

DWORD open_by_name(const fs::path& path, DWORD access, DWORD flags, Handle& file) {
  const auto attempt = [&] {
    Handle opened = open_existing(path, access, flags);
    const DWORD error = opened ? 0 : GetLastError();
    file = std::move(opened);
    return error;
  };
  if (const DWORD error = despite_scanners(attempt); !is_missing(error)) return error;
  const ReplacementLock lock;
  settle(path);
  return attempt();
}

}  // namespace kvtrie
