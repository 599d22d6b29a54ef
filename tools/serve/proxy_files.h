// Each running proxy keeps a locked file in the folder ARCHIVE.serving. Through those, proxies
// share a size limit, and `forget` reaches them all. That needs no port and no key: whoever may
// write the files may change the archive anyway.
#pragma once

#include "format/os/file.h"
#include "tools/http/http.h"
#include "tools/library/disk_budget.h"

namespace kvtrie {

std::filesystem::path serving_folder(const std::filesystem::path& archive);

// This is how a proxy has cleared its server.
enum class Cleared : uint8_t { kFailed, kRestarted, kSlotsErased };

// This is a proxy's own file. Any thread may use it.
class ProxyFile final : public ClaimBoard {
 public:
  // Throws if the file cannot be created.
  ProxyFile(const std::filesystem::path& archive, const std::filesystem::path& slot_folder);
  ~ProxyFile() override;
  ProxyFile(const ProxyFile&) = delete;
  ProxyFile& operator=(const ProxyFile&) = delete;

  void post(const DiskClaims& own) override;
  std::vector<DiskClaims> read_others() override;

  // Returns the number of an order to clear the server, if there is one that has had no answer.
  std::optional<int64_t> open_order() const;
  void answer(int64_t order, Cleared cleared);
  // Returns whether the command that gave the last order may still be at work.
  bool is_forgetting() const;

 private:
  std::unique_ptr<File> file_;
};

// Orders the archive's proxies to store what their servers hold, and then to clear those. While
// this object lives, they begin no training.
class ClearingOrder {
 public:
  // This also removes the slot files that killed proxies have left.
  explicit ClearingOrder(const std::filesystem::path& archive);
  ~ClearingOrder();
  ClearingOrder(const ClearingOrder&) = delete;
  ClearingOrder& operator=(const ClearingOrder&) = delete;

  size_t proxies() const { return files_.size(); }

  // Returns the answers, of which a proxy that ends meanwhile gives none. `check` is called
  // regularly, and may throw.
  std::vector<Cleared> wait(const std::function<void()>& check);

 private:
  int64_t number_;
  std::vector<std::unique_ptr<File>> files_;
};

}  // namespace kvtrie
