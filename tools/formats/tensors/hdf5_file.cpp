#include "tools/formats/tensors/hdf5_file.h"

#include <nlohmann/json.hpp>

#include "codec/error.h"
#include "format/os/child_process.h"
#include "format/os/module_path.h"

namespace kvtrie {
namespace {

using Json = nlohmann::json;

// The HDF5 specification puts the signature at offset 0, 512, 1024, 2048 and so on.
constexpr std::string_view kSignature = "\x89HDF\r\n\x1a\n";
constexpr uint64_t kSmallestUserBlockBytes = 512;
// Deflate expands at most 1,032 times. A file that claims more could only fill the scratch disk.
constexpr uint64_t kMaxExpansion = 1032;

// Returns the helper's answer, which is no object if it failed or crashed.
Json ask_helper(const char* job, const Json& request, const std::vector<const Source*>& files) {
  const std::string input = request.dump(-1, ' ', false, Json::error_handler_t::replace);
  const std::filesystem::path helper = module_path(KVTRIE_HDF5_HELPER);
  if (std::error_code ignored; !std::filesystem::exists(helper, ignored)) {
    fail(ErrorKind::kUnsupported,
         "this build of kvtrie has no HDF5; use safetensors, or a released package of kvtrie");
  }
  return Json::parse(run_helper({helper.string(), job}, input, files), nullptr, false);
}

[[noreturn]] void fail_in_scratch(std::string_view action) {
  fail(ErrorKind::kIo, "cannot {} an HDF5 file in {}; set TMPDIR to another folder", action,
       scratch_path().parent_path().string());
}

std::unique_ptr<File> create_scratch(std::string_view action) try {
  return local_file_system().create(scratch_path());
} catch (const Error&) {
  fail_in_scratch(action);
}

}  // namespace

bool looks_like_hdf5(const Source& file) {
  Bytes found(kSignature.size());
  for (uint64_t at = 0; at + found.size() <= file.size();
       at = std::max(2 * at, kSmallestUserBlockBytes)) {
    file.read(at, found);
    if (text_of(found) == kSignature) return true;
  }
  return false;
}

Hdf5File::Hdf5File(const Source& file)
    : file_(file), file_bytes_(file.size()), size_bytes_(file_bytes_) {
  if (file.descriptor() < 0) fail(ErrorKind::kCorrupt, "it is given as bytes, not as a file");
  const Json answer = ask_helper("describe", {}, {&file});
  if (!answer.is_object()) fail(ErrorKind::kCorrupt, "the HDF5 library cannot read it");
  const auto tensor_of = [](const Json& entry, uint64_t offset) {
    return Tensor{.dtype = entry.at("dtype"),
                  .shape = entry.at("shape"),
                  .offset = offset,
                  .size_bytes = entry.at("size")};
  };
  for (const auto& [name, entry] : answer.items()) {
    if (entry.contains("offset")) content_.tensors[name] = tensor_of(entry, entry.at("offset"));
  }
  content_.check(kSignature.size(), file_bytes_);
  uint64_t allowed_bytes = kMaxExpansion * file_bytes_;
  for (const auto& [name, entry] : answer.items()) {
    if (entry.contains("offset")) continue;
    const Tensor& tensor = content_.tensors[name] = tensor_of(entry, size_bytes_);
    size_bytes_ += tensor.size_bytes;
    Encoded& dataset = encoded_[tensor.offset] = {.index = entry.at("index")};
    for (const Json& chunk : entry.at("chunks"))
      dataset.chunks.push_back({.offset = chunk.at(0), .size_bytes = chunk.at(1)});
    if (entry.contains("missing_filter")) {
      dataset.obstacle =
          fmt::format("the dataset '{}' needs the HDF5 filter {}, which kvtrie lacks", name,
                      entry.at("missing_filter").get<std::string>());
    } else if (tensor.size_bytes > allowed_bytes) {
      dataset.obstacle = fmt::format("the dataset '{}' claims far more than the file holds", name);
    } else {
      allowed_bytes -= tensor.size_bytes;
    }
  }
  content_.check(kSignature.size(), size_bytes_);
}

const std::vector<Extent>& Hdf5File::chunks_of(const Tensor& tensor) const {
  return encoded_.at(tensor.offset).chunks;
}

std::string Hdf5File::obstacle(const Tensor& tensor) const {
  return is_encoded(tensor) ? encoded_.at(tensor.offset).obstacle : std::string();
}

void Hdf5File::prefetch(std::span<const uint64_t> offsets) const {
  const std::scoped_lock lock(mutex_);
  std::map<uint64_t, const Encoded*> wanted;
  for (const uint64_t offset : offsets) {
    if (offset < file_bytes_ || offset >= size_bytes_) continue;
    const auto& [start, dataset] = *std::prev(encoded_.upper_bound(offset));
    if (!dataset.obstacle.empty()) fail(ErrorKind::kCorrupt, "{}", dataset.obstacle);
    if (!dataset.is_decoded) wanted[start] = &dataset;
  }
  if (wanted.empty()) return;
  if (!scratch_) scratch_ = create_scratch("decode");
  Json request = Json::array();
  for (const auto& [start, dataset] : wanted)
    request.push_back({{"index", dataset->index}, {"offset", start - file_bytes_}});
  const Json answer = ask_helper("decode", request, {&file_, scratch_.get()});
  if (!answer.is_object()) fail(ErrorKind::kCorrupt, "the HDF5 library cannot decode its datasets");
  if (answer.at("written") != true) fail_in_scratch("decode");
  for (const auto& [start, dataset] : wanted) dataset->is_decoded = true;
}

void Hdf5File::read(uint64_t offset, ByteSpan bytes) const {
  if (bytes.empty()) return;
  if (offset < file_bytes_ || offset >= size_bytes_) return file_.read(offset, bytes);
  prefetch({&offset, 1});
  scratch_->read(offset - file_bytes_, bytes);
}

// The helper lays out a file with holes for the data, and sends what lies between them.
Sink& begin_hdf5(TensorFile& content, const OpenSink& open) {
  Json wanted{{"attributes", content.metadata}, {"datasets", Json::object()}};
  for (const auto& [name, tensor] : content.tensors)
    wanted["datasets"][name] = {{"dtype", tensor.dtype}, {"shape", tensor.shape}};
  const std::unique_ptr<File> frame = create_scratch("lay out");
  const Json answer = ask_helper("create", wanted, {frame.get()});
  if (!answer.is_object()) fail_in_scratch("lay out");
  for (auto& [name, tensor] : content.tensors) tensor.offset = answer.at("offsets").at(name);
  Sink& file = open(answer.at("size"));
  for (const Json& part : answer.at("parts")) file.write(part.at(0), part.at(1).get<Bytes>());
  return file;
}

}  // namespace kvtrie
