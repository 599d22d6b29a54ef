#pragma once

#include "tools/formats/import.h"
#include "tools/serve/llama/llama_client.h"

namespace kvtrie {

// A slot file lies in the server's slot folder, and only this user can read it. It is removed with
// this object, and is locked until then, which tells other proxies that it is in use.
class SlotFile {
 public:
  explicit SlotFile(const std::filesystem::path& folder);
  ~SlotFile();
  SlotFile(const SlotFile&) = delete;
  SlotFile& operator=(const SlotFile&) = delete;

  // Removes the slot files that a killed proxy left in the folder.
  static void remove_stale(const std::filesystem::path& folder);

  File& file() { return *file_; }
  // Has the server write the file, and checks that it is whole. Returns nothing if the slot is
  // empty. Throws kInvalidArgument if the server saves to another folder, or to none.
  std::optional<Import> save_from(const LlamaClient& client, uint32_t slot);
  // Has the server load the file. It must be whole, as the server aborts on one that is cut short.
  void restore_into(const LlamaClient& client, uint32_t slot, uint32_t tokens);

 private:
  std::string publish();

  std::unique_ptr<File> file_;
  bool published_ = false;
};

}  // namespace kvtrie
