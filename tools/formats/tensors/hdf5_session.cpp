#include "tools/formats/tensors/hdf5_session.h"

#include <algorithm>

#include "format/records/row_io.h"
#include "tools/formats/tensors/tensor_cache.h"

namespace kvtrie {
namespace {

// Rows and arrays are copied in pieces of the size of the largest block, which bounds the memory.
constexpr uint64_t kPieceBytes = kMaxBlockBytes;

// The archive gave back the bytes that were packed, so a fault in them is no damage of its own.
template <class Work>
void blaming_the_file(const std::string& name, const Work& work) try {
  work();
} catch (const Error& error) {
  if (error.kind() != ErrorKind::kCorrupt) throw;
  fail(ErrorKind::kUnsupported, "'{}' cannot be read as tensors: {}", name, error.what());
}

}  // namespace

bool Hdf5Session::is_needed_for(const Session& session) {
  return session.info.format == "hdf5" && !session.info.is_tokens_only() &&
         session.layout.sections.size() == (session.layout.has_tokens ? 1U : 0U);
}

Hdf5Session::Hdf5Session(SessionReader& reader, const Session& session)
    : name_(session.info.name), unpacked_(local_file_system().create(scratch_path())) {
  unpacked_->allocate(session.info.source_bytes);
  naming_damage("'" + name_ + "'", [&] { reader.unpack(session, *unpacked_); });
  blaming_the_file(name_, [&] {
    const Hdf5File& file = decoded_.emplace(*unpacked_);
    const TensorCache cache = read_plain_cache(file.content(), file);
    layout_ = layout_of(cache, file.content(), file.size());
    for (const Tensor* const tensor : cache.tensors()) {
      if (const std::string why = file.obstacle(*tensor); !why.empty())
        fail(ErrorKind::kCorrupt, "{}", why);
    }
    // Other arrays of floats would be taken for recurrent states.
    std::set<uint64_t> states;
    for (const Tensor* const state : cache.states) states.insert(state->offset);
    std::erase_if(layout_.arrays,
                  [&](const Array& array) { return !states.contains(array.offset); });
  });
  layout_.has_tokens = session.layout.has_tokens;
  if (layout_.has_tokens)
    layout_.sections.insert(layout_.sections.begin(), session.layout.sections.front());
}

void Hdf5Session::read_rows(size_t section, uint32_t first_row, const Section& target,
                            Sink& sink) const {
  const Section& source = layout_.sections[section];
  std::vector<uint64_t> wanted;
  for (size_t p = 0; p < source.planes.size(); ++p) {
    if (target.planes[p].shape.row_bytes != 0) wanted.push_back(source.planes[p].offset);
  }
  blaming_the_file(name_, [&] { decoded_->prefetch(wanted); });
  Bytes rows;
  for (size_t p = 0; p < source.planes.size(); ++p) {
    const size_t row_bytes = target.planes[p].shape.row_bytes;
    if (row_bytes == 0) continue;
    const auto step = static_cast<uint32_t>(kPieceBytes / row_bytes);
    for (uint32_t row = 0; row < target.rows; row += step) {
      rows.resize(std::min(step, target.rows - row) * row_bytes);
      gather_rows(*decoded_, source, source.planes[p], first_row + row, rows);
      scatter_rows(sink, target, target.planes[p], row, rows);
    }
  }
}

void Hdf5Session::read_array(size_t array, uint64_t offset, Sink& sink) const {
  const Array& source = layout_.arrays[array];
  blaming_the_file(name_, [&] { decoded_->prefetch({&source.offset, 1}); });
  Bytes piece;
  for (uint64_t done = 0; done < source.size_bytes; done += piece.size()) {
    piece.resize(std::min(kPieceBytes, source.size_bytes - done));
    decoded_->read(source.offset + done, piece);
    sink.write(offset + done, piece);
  }
}

}  // namespace kvtrie
