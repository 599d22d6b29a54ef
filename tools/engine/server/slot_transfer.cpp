#include "tools/engine/server/slot_transfer.h"

#include "tools/formats/cache_format.h"

namespace kvtrie {

// The server writes into the file that is already there, so the file keeps its private mode.
std::optional<Import> save_slot(const LlamaClient& client, uint32_t slot, SlotFile& file) {
  const SlotSave saved = client.save(slot, file.publish());
  file.trim_claim();
  const std::filesystem::path& path = file.file().path();
  if (saved.size_bytes == 0) {
    fail(ErrorKind::kCorrupt,
         "the server could not write {}; it needs room there, and must run as this user",
         path.string());
  }
  if (file.file().size() == 0) {
    fail(ErrorKind::kInvalidArgument, Remedy::kGiveItsSlotFolder,
         "the server saved {} to another folder than {}", path.filename().string(),
         path.parent_path().string());
  }
  if (saved.tokens == 0) return std::nullopt;
  Import import = import_file(file.file());
  if (file.file().size() != saved.size_bytes || import.info.cut_short)
    fail(ErrorKind::kCorrupt, "the server's file is cut short");
  if (!import.llama)
    fail(ErrorKind::kUnsupported, "the server's file is in a layout that kvtrie does not know");
  const std::vector<CellGroup>& groups = import.llama->body.front().groups;
  const auto end_of = [](const PositionRun& run) { return run.first_position + run.count; };
  if (import.llama->tokens != saved.tokens || groups.size() != 1 || groups.front().cells == 0 ||
      (import.llama->media == 0 && end_of(groups.front().runs.back()) != saved.tokens))
    fail(ErrorKind::kCorrupt, "the cells in the server's file do not agree with its tokens");
  return import;
}

void restore_slot(const LlamaClient& client, uint32_t slot, SlotFile& file, uint32_t tokens) {
  if (const uint32_t restored = client.restore(slot, file.publish()); restored != tokens) {
    client.erase(slot);
    fail(ErrorKind::kUnsupported, "the server took {} of its {} tokens", restored, tokens);
  }
}

}  // namespace kvtrie
