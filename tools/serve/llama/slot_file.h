#pragma once

#include "tools/formats/import.h"
#include "tools/serve/llama/llama_client.h"

namespace kvtrie {

// A file in the server's slot folder that only this user can read. It is locked while it lives, and
// removed with this object.
class SlotFile {
 public:
  explicit SlotFile(const std::filesystem::path& folder);
  ~SlotFile();
  SlotFile(const SlotFile&) = delete;
  SlotFile& operator=(const SlotFile&) = delete;

  // Those that a killed proxy left.
  static void remove_strays(const std::filesystem::path& folder);

  File& file() { return *file_; }
  // Has the server write it, and checks that it is whole. Empty if the slot is. Throws
  // kInvalidArgument if the server saves to another folder, or to none.
  std::optional<Import> save_from(const LlamaClient& client, uint32_t slot);
  // Once it is written whole, as the server aborts on a file that is cut short.
  void restore_into(const LlamaClient& client, uint32_t slot, uint32_t tokens);

 private:
  std::string publish();

  std::unique_ptr<File> file_;
  bool published_ = false;
};

}  // namespace kvtrie
