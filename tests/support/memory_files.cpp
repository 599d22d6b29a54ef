#include "tests/support/memory_files.h"

#include <algorithm>
#include <set>

#include "codec/error.h"

namespace kvtrie::test {
namespace {

namespace fs = std::filesystem;
constexpr uint64_t kDiskSectorBytes = 512;

[[noreturn]] void fail_call(std::string_view call, const fs::path& path) {
  fail(ErrorKind::kIo, "cannot {} {}: injected fault", call, path.string());
}

}  // namespace

class MemoryFiles::OpenFile final : public File {
 public:
  OpenFile(MemoryFiles& system, std::shared_ptr<Node> node, fs::path path)
      : system_(system), node_(std::move(node)), path_(std::move(path)) {}
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile() override {
    if (holds_lock_) node_->locked = false;
  }

  const fs::path& path() const override { return path_; }

  FileStatus status() const override {
    const std::scoped_lock lock(system_.mutex_);
    system_.begin_call("examine", path_);
    return {.inode = node_->inode, .size_bytes = node_->data.size(), .changed_ns = node_->version};
  }

  void read(uint64_t offset, ByteSpan bytes) const override {
    const std::scoped_lock lock(system_.mutex_);
    system_.begin_call("read", path_);
    if (offset + bytes.size() > node_->data.size())
      fail(ErrorKind::kIo, "{} changed while it was being read", path_.string());
    MemorySource(node_->data).read(offset, bytes);
  }

  void write(uint64_t offset, ByteView bytes) override {
    const std::scoped_lock lock(system_.mutex_);
    const bool fails = system_.next_call_fails("write", offset + bytes.size() > node_->data.size());
    if (fails)
      bytes = bytes.first(system_.calls_ == system_.failing_call_ + 1 ? bytes.size() / 2 : 0);
    if (!bytes.empty()) change({.offset = offset, .bytes = Bytes(bytes.begin(), bytes.end())});
    if (fails) fail_call("write", path_);
  }

  void allocate(uint64_t size_bytes) override { truncate(size_bytes); }

  void truncate(uint64_t size_bytes) override {
    const std::scoped_lock lock(system_.mutex_);
    system_.begin_call("resize", path_, size_bytes > node_->data.size());
    change({.offset = size_bytes, .bytes = {}});
  }

  bool punch_hole(uint64_t offset, uint64_t size_bytes) override {
    const std::scoped_lock lock(system_.mutex_);
    system_.begin_call("free space in", path_);
    if (system_.has_holes_ && offset < node_->data.size())
      change({.offset = offset, .bytes = Bytes(std::min(size_bytes, node_->data.size() - offset))});
    return system_.has_holes_;
  }

  void set_modified(int64_t /*time_ns*/) override {}
  void copy_permissions_of(const fs::path& other) override { system_.begin_call("examine", other); }
  void start_sync() override {}

  void sync() override {
    const std::scoped_lock lock(system_.mutex_);
    if (system_.next_call_fails("sync", node_->data.size() > node_->durable.size())) {
      // Linux marks the pages clean all the same, so a later sync does not write them.
      if (system_.fault_ != Fault::kForGood)
        std::erase_if(node_->unsynced, [](const Change& c) { return !c.bytes.empty(); });
      fail_call("sync", path_);
    }
    for (const Change& change : std::exchange(node_->unsynced, {})) apply(change, node_->durable);
  }

  bool lock(bool wait) override {
    system_.begin_call("lock", path_);
    if (node_->locked && wait)
      fail(ErrorKind::kIo, "{} is locked, and waiting would never end", path_.string());
    if (node_->locked) return false;
    holds_lock_ = node_->locked = true;
    return true;
  }

  bool publish(bool replace) override {
    system_.begin_call("create", path_, true);
    if (!replace && system_.names_.contains(path_)) return false;
    system_.names_[path_] = node_;
    return true;
  }

 private:
  void change(Change change) {
    apply(change, node_->data);
    node_->unsynced.push_back(std::move(change));
    ++node_->version;
  }

  MemoryFiles& system_;
  std::shared_ptr<Node> node_;
  fs::path path_;
  bool holds_lock_ = false;
};

MemoryFiles::MemoryFiles(const MemoryFiles& other)
    : inodes_(other.inodes_), has_holes_(other.has_holes_) {
  std::map<const Node*, std::shared_ptr<Node>> copies;
  const auto copy = [&](const Names& from, Names& to) {
    for (const auto& [path, node] : from) {
      std::shared_ptr<Node>& twin = copies[node.get()];
      if (!twin) twin = std::make_shared<Node>(*node);
      twin->locked = false;
      to[path] = twin;
    }
  };
  copy(other.names_, names_);
  copy(other.durable_names_, durable_names_);
}

void MemoryFiles::apply(const Change& change, Bytes& data) {
  const uint64_t end = change.offset + change.bytes.size();
  if (change.bytes.empty() || end > data.size()) data.resize(end);
  std::ranges::copy(change.bytes, data.data() + change.offset);
}

std::shared_ptr<MemoryFiles::Node> MemoryFiles::new_node() {
  auto node = std::make_shared<Node>();
  node->inode = ++inodes_;
  return node;
}

void MemoryFiles::put(const std::string& path, Bytes bytes) {
  std::shared_ptr<Node>& node = names_[path];
  if (!node) node = new_node();
  node->durable = node->data = std::move(bytes);
  node->unsynced.clear();
  ++node->version;
  durable_names_[path] = node;
}

std::vector<std::string> MemoryFiles::names() const {
  std::vector<std::string> paths;
  for (const auto& [path, node] : names_) paths.push_back(path);
  return paths;
}

void MemoryFiles::fail_at(size_t call, Fault fault) {
  calls_ = 0;
  failing_call_ = call;
  fault_ = fault;
}

bool MemoryFiles::next_call_fails(std::string_view call, bool needs_space) {
  const std::scoped_lock lock(mutex_);
  if (auto hook = std::exchange(hook_, {})) {
    hook(call);
    hook_ = std::move(hook);
  }
  const size_t number = calls_++;
  if (fault_ == Fault::kOnce) return number == failing_call_;
  return number >= failing_call_ && (fault_ == Fault::kForGood || needs_space);
}

void MemoryFiles::begin_call(std::string_view call, const fs::path& path, bool needs_space) {
  if (next_call_fails(call, needs_space)) fail_call(call, path);
}

void MemoryFiles::cut_power(std::mt19937_64& random) {
  std::set<std::string> paths;
  for (const Names* const list : {&names_, &durable_names_}) {
    for (const auto& [path, node] : *list) paths.insert(path);
  }
  Names survivors;
  for (const std::string& path : paths) {
    const Names& version = random() % 2 == 0 ? names_ : durable_names_;
    if (version.contains(path)) survivors[path] = version.at(path);
  }
  for (const auto& [path, node] : survivors) {
    for (const Change& change : std::exchange(node->unsynced, {})) {
      if (change.bytes.empty() && random() % 2 == 0) apply(change, node->durable);
      for (uint64_t done = 0, size = 0; done < change.bytes.size(); done += size) {
        size = std::min(change.bytes.size() - done,
                        kDiskSectorBytes - (change.offset + done) % kDiskSectorBytes);
        Change sector{.offset = change.offset + done,
                      .bytes = Bytes(&change.bytes[done], &change.bytes[done] + size)};
        const uint64_t fate = random() % 4;
        if (fate == 0)
          std::generate(sector.bytes.begin() + static_cast<ptrdiff_t>(random() % size),
                        sector.bytes.end(), std::ref(random));
        if (fate != 1) apply(sector, node->durable);
      }
    }
    node->data = node->durable;
  }
  durable_names_ = names_ = survivors;
  stop_failing();
}

std::unique_ptr<File> MemoryFiles::open(const fs::path& path, Access /*access*/) {
  begin_call("open", path);
  if (!names_.contains(path))
    fail(ErrorKind::kIo, "cannot open {}: No such file or directory", path.string());
  return std::make_unique<OpenFile>(*this, names_.at(path), path);
}

std::unique_ptr<File> MemoryFiles::create(const fs::path& path) {
  begin_call("create", path, true);
  return std::make_unique<OpenFile>(*this, new_node(), path);
}

std::optional<FileStatus> MemoryFiles::status(const fs::path& path) {
  begin_call("examine", path);
  if (!names_.contains(path)) return std::nullopt;
  const Node& node = *names_.at(path);
  return FileStatus{
      .inode = node.inode, .size_bytes = node.data.size(), .changed_ns = node.version};
}

void MemoryFiles::remove(const fs::path& path) {
  begin_call("remove", path);
  names_.erase(path);
}

void MemoryFiles::rename(const fs::path& from, const fs::path& to) {
  begin_call("create", to);
  names_[to] = names_.at(from);
  names_.erase(from);
  // A rename is one step, so a power cut never leaves the file under both names.
  durable_names_.erase(from);
}

void MemoryFiles::sync_name(const fs::path& path) {
  begin_call("sync", path);
  durable_names_.erase(path);
  if (names_.contains(path)) durable_names_[path] = names_.at(path);
}

uint64_t MemoryFiles::free_bytes_beside(const fs::path& path) {
  begin_call("examine", path);
  return free_bytes_;
}

}  // namespace kvtrie::test
