#pragma once

// A session's codec decides what is kept of its cache, and how the rows get into the trie and back
// out. Each codec lives in a folder beside this file, and is listed in registry.inc:
//
//   exact/   keeps every byte, and predicts rows from earlier ones or with a profile;
//   lossy/   quantises rows in a profile's basis;
//   model/   keeps every byte, and predicts rows by running the model;
//   tokens/  keeps only the tokens, from which an engine computes the cache again.
//
// SessionWriter, SessionReader and compaction know a codec only through its traits and the
// interface below, whose defaults are what the exact codec does. docs/contributing.md shows how to
// add one.

#include "format/trie/prefix_trie.h"

namespace kvtrie {

// This describes a cache that a codec is asked to take.
struct CodecInput {
  Archive& archive;
  Runtime& runtime;
  const CodingOptions& options;
  const SessionInfo& info;
  const CacheLayout& layout;
  // This is a function, since a stored session's tokens must be decoded first.
  std::function<std::vector<Token>()> read_tokens;
};

enum class CodecFit : uint8_t { kFits, kUnfit, kNeedsProfile };

// This describes a section of a file that is to be stored.
struct SectionJob {
  ArchiveWriter& archive;
  Runtime& runtime;
  const Source& file;
  SectionSource& source;
  const SectionPlan& plan;
  std::span<const Token> tokens;
  const SessionInfo& info;
};

// Decodes a section whose segments each depend on all the rows before them.
class PathDecoder {
 public:
  virtual ~PathDecoder() = default;
  // Chooses the path that `block` refers to. It decodes nothing yet.
  virtual void follow(const Session& session, std::span<const Piece> pieces) = 0;
  // Returns a block of one of the path's pieces, which is valid until the next call.
  virtual const LoadedBlock& block(size_t piece, size_t band) = 0;
};

class SessionCodec {
 public:
  explicit SessionCodec(const CodecTraits& its_traits) : traits(its_traits) {}
  virtual ~SessionCodec() = default;

  virtual CodecFit fit(const CodecInput& /*input*/) const { return CodecFit::kFits; }
  // Returns whether a cache of this layout would be coded with the profile in `options`, which has
  // one.
  virtual bool uses_profile(const CodingOptions& options, const CacheLayout& layout) const {
    return options.profile->profile().fits(layout, options.level);
  }

  // Stores all of the section's rows, and extends `path` along them. Only for the exact codec may
  // it have rows already. Returns whether any of them were the decoded rows of a lossy session.
  virtual bool store_section(const SectionJob& job, SectionPath& path) const {
    insert_exact(job.archive, job.runtime, job.source, job.plan, job.source.section().rows, path);
    return false;
  }
  // A section for which this is true is read through the codec's PathDecoder. The segments of any
  // other section are decoded in parallel.
  virtual bool decodes_in_order(size_t /*section*/) const { return false; }
  virtual std::unique_ptr<PathDecoder> make_path_decoder(Archive& /*archive*/,
                                                         Runtime& /*runtime*/) const {
    return nullptr;
  }

  // A codec that keeps no tokens in the trie codes them into the session's record with these two.
  virtual Bytes encode_tokens(Runtime& /*runtime*/, const SessionInfo& /*info*/,
                              std::span<const Token> /*tokens*/) const {
    return {};
  }
  virtual std::vector<Token> decode_tokens(Runtime& /*runtime*/, const Session& /*session*/) const {
    return {};
  }

  const CodecTraits traits;
};

const SessionCodec& session_codec(Codec codec);

// Returns the codec that users mean by that name and level. Throws if there is none.
Codec codec_named(std::string_view name, std::optional<int> level);
// Returns the codecs' names, each once.
std::vector<std::string> codec_names();

}  // namespace kvtrie
