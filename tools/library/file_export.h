#pragma once

#include "tools/formats/llama/slot_conversion.h"
#include "tools/formats/tensor_export.h"
#include "tools/library/model_spec.h"
#include "tools/library/notices.h"

namespace kvtrie {

// How a file is to differ from the one that was packed. With nothing set, it does not.
struct ExportSettings {
  std::optional<std::string> format;  // This is one of kExportFormats.
  std::optional<uint32_t> prefix_tokens;
  // The rest are for slot files. `sample` is any one that the target server wrote.
  std::optional<uint32_t> streams;
  std::optional<bool> transposed;
  std::optional<std::string> sample;
};

constexpr std::array kExportFormats{"safetensors", "hdf5", "ggsq2", "ggsq3", "ggsq4"};

// Makes files of sessions: as they were packed, as plain tensors, or as another server's slots.
class FileExport {
 public:
  // Checks the settings, and reads the sample. The model must outlive this object.
  FileExport(const ExportSettings& settings, const ModelSpec& model, FileSystem& files,
             Notices notices);

  bool converts() const { return converts_; }
  // Throws if the session has no rows, or if the result would be wrong.
  void write(SessionReader& reader, const Session& session, const OpenSink& open) const;

 private:
  void read_sample(const std::string& path, FileSystem& files);

  const ModelSpec& model_;
  Notices notices_;
  bool converts_;
  std::optional<TensorFormat> tensors_;
  SlotConversion slot_;
};

}  // namespace kvtrie
