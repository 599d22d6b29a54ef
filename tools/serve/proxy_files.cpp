#include "tools/serve/proxy_files.h"

#include <random>
#include <thread>

#include "format/records/session.h"
#include "tools/engine/server/slot_folder.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// A file has these 64-bit words, and then the path of the proxy's slot folder. `forget` writes the
// first two, and the proxy all others. An order's number is the time at which it was given.
enum Word : uint8_t { kOrdered, kReleased, kCleared, kAnswered, kFirstClaim };
constexpr size_t kClaimWords = 5;
constexpr uint64_t kPathOffset = (kFirstClaim + kClaimWords) * sizeof(int64_t);

// A command that has not released the proxies after this long is taken to have been killed.
constexpr std::chrono::nanoseconds kLongestForgetting = 1h;
constexpr auto kAnswerInterval = 20ms;

// The last proxy to end removes the folder, perhaps just as another starts.
constexpr int kMostAttempts = 3;

int64_t read_word(const File& file, Word word) {
  std::array<int64_t, 1> value{};
  file.read(word * sizeof(int64_t), writable_bytes_of(value));
  return value[0];
}

void write_word(File& file, Word word, int64_t value) {
  file.write(word * sizeof(int64_t), bytes_of(std::array{value}));
}

// Returns the files of the running proxies but `own`. With `sweeps`, those of the others are
// removed, together with their slot files. Throws if one is another user's.
std::vector<std::unique_ptr<File>> running_proxies(const fs::path& folder, const fs::path& own,
                                                   bool sweeps) {
  std::vector<std::unique_ptr<File>> files;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const fs::path& path = entry.path();
    if (path == own || path.extension() != ".proxy") continue;
    std::unique_ptr<File> file;
    try {
      file = local_file_system().open(path, Access::kWrite);
    } catch (const Error&) {
      if (own.empty() && fs::exists(path, ignored)) throw;
      continue;
    }
    if (file->size() < kPathOffset) continue;
    if (!file->lock(false)) {
      files.push_back(std::move(file));
    } else if (sweeps) {
      Bytes slot_folder(file->size() - kPathOffset);
      file->read(kPathOffset, slot_folder);
      remove_stale_slot_files(text_of(slot_folder));
      fs::remove(path, ignored);
    }
  }
  return files;
}

}  // namespace

fs::path serving_folder(const fs::path& archive) {
  return fs::weakly_canonical(fs::absolute(archive)) += ".serving";
}

ProxyFile::ProxyFile(const fs::path& archive, const fs::path& slot_folder) {
  const fs::path folder = serving_folder(archive);
  std::random_device random;
  const fs::path path = folder / fmt::format("{:08x}{:08x}.proxy", random(), random());
  running_proxies(folder, path, true);
  for (int attempt = 1;; ++attempt) {
    try {
      std::error_code ignored;
      fs::create_directory(folder, ignored);
      file_ = local_file_system().create(path);
      file_->write(kPathOffset, bytes_of(slot_folder.string()));
      file_->lock(true);
      file_->publish(true);
      return;
    } catch (const Error&) {
      if (attempt == kMostAttempts) throw;
    }
  }
}

ProxyFile::~ProxyFile() {
  std::error_code ignored;
  fs::remove(file_->path(), ignored);
  const fs::path folder = file_->path().parent_path();
  file_.reset();
  fs::remove(folder, ignored);
}

// The bytes are there already, so only a failing disk stops this, and the archive tells of that.
void ProxyFile::post(const DiskClaims& own) try {
  const std::array<uint64_t, kClaimWords> words{
      own.file_bytes, own.reserved_bytes, own.occupied_bytes,
      static_cast<uint64_t>(own.measured_ns), own.growth_bytes};
  file_->write(kFirstClaim * sizeof(int64_t), bytes_of(words));
} catch (const Error&) {
  return;
}

std::vector<DiskClaims> ProxyFile::read_others() {
  std::vector<DiskClaims> claims;
  for (const auto& file : running_proxies(file_->path().parent_path(), file_->path(), false)) {
    std::array<uint64_t, kClaimWords> words{};
    file->read(kFirstClaim * sizeof(int64_t), writable_bytes_of(words));
    claims.push_back({.file_bytes = words[0],
                      .reserved_bytes = words[1],
                      .occupied_bytes = words[2],
                      .measured_ns = static_cast<int64_t>(words[3]),
                      .growth_bytes = words[4]});
  }
  return claims;
}

std::optional<int64_t> ProxyFile::open_order() const {
  const int64_t order = read_word(*file_, kOrdered);
  return order != read_word(*file_, kAnswered) ? std::optional(order) : std::nullopt;
}

void ProxyFile::answer(int64_t order, Cleared cleared) {
  write_word(*file_, kCleared, static_cast<int64_t>(cleared));
  write_word(*file_, kAnswered, order);
}

bool ProxyFile::is_forgetting() const {
  const int64_t order = read_word(*file_, kOrdered);
  return read_word(*file_, kReleased) < order && now_ns() < order + kLongestForgetting.count();
}

ClearingOrder::ClearingOrder(const fs::path& archive)
    : number_(now_ns()), files_(running_proxies(serving_folder(archive), {}, true)) {
  remove_stale_slot_files(archive.string() + ".slots");
  std::error_code ignored;
  if (files_.empty()) fs::remove(serving_folder(archive), ignored);
}

ClearingOrder::~ClearingOrder() {
  try {
    for (const auto& file : files_)
      write_word(*file, kReleased, std::max(number_, read_word(*file, kReleased)));
  } catch (const Error&) {
    return;  // The order lapses by itself.
  }
}

// Another command's later order serves for this one too.
std::vector<Cleared> ClearingOrder::wait(const std::function<void()>& check) {
  std::vector<Cleared> answers;
  for (std::vector<bool> is_done(files_.size()); std::ranges::count(is_done, false) != 0;
       std::this_thread::sleep_for(kAnswerInterval)) {
    check();
    for (size_t i = 0; i < files_.size(); ++i) {
      File& file = *files_[i];
      if (is_done[i]) continue;
      const bool has_answered = read_word(file, kAnswered) >= number_;
      if (has_answered) answers.push_back(static_cast<Cleared>(read_word(file, kCleared)));
      is_done[i] = has_answered || file.lock(false);
      if (!is_done[i] && read_word(file, kOrdered) < number_) write_word(file, kOrdered, number_);
    }
  }
  return answers;
}

}  // namespace kvtrie
