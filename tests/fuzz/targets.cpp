#include "tests/fuzz/targets.h"

#include <cmath>
#include <cstdlib>

#include "format/compact/live_records.h"
#include "format/compact/rewrite.h"
#include "format/session/verify.h"
#include "tests/support/bases.h"
#include "tests/support/blocks.h"
#include "tests/support/echoes.h"
#include "tests/support/models.h"
#include "tests/support/slots.h"
#include "tests/support/states.h"
#include "tests/support/test_archive.h"
#include "tools/formats/cache_format.h"
#include "tools/formats/cache_view.h"
#include "tools/formats/gguf/gguf_weights.h"
#include "tools/formats/gguf/model_fit.h"
#include "tools/formats/gguf/model_vocabulary.h"
#include "tools/formats/llama/llama_restore.h"
#include "tools/formats/parsing/json_shape.h"
#include "tools/formats/text/chat_file.h"
#include "tools/formats/text/text_file.h"
#include "tools/library/conversations.h"
#include "tools/library/eviction.h"
#include "tools/library/serving_record.h"

namespace kvtrie::test {
namespace {

constexpr size_t kSlotBytes = 64;
constexpr uint64_t kSessionLimitBytes = 1 << 20;

void promise(bool kept) {
  if (!kept) std::abort();
}

template <class Work>
bool accepted(const Work& work) try {
  work();
  return true;
} catch (const Error&) {
  return false;
}

std::vector<Slot> small_slots() {
  const Slot plain{.tokens = random_tokens(12, 1), .layers = 1, .width = 16};
  std::vector<Slot> slots(8, plain);
  slots[1].tokens = branch_of(plain.tokens, 7, 9, 2);
  slots[1].transposed = true;
  slots[1].rotate_cells = 3;
  slots[2].window = 5;
  slots[2].checkpoints = {6, 10};
  slots[3].state_values = 16;
  slots[3].mrope = slots[3].packed_tokens = true;
  slots[3].version = 4;
  slots[4].type = ElementType::kQ51;
  slots[4].width = 32;
  slots[5].has_values = false;
  slots[5].streams = 2;
  slots[6].tokens = {};
  slots[7].type = ElementType::kF8E4m3;
  slots[7].transposed = true;
  return slots;
}

// Rewrites the session for an engine that has the same layout.
void restore(SessionReader& reader, const Session& session, uint32_t tokens) {
  const StoredState stored = StoredState::read_for_server(reader, session);
  tokens = stored.restorable(tokens, 4);
  if (tokens == 0) return;
  Scratch<uint8_t> buffer;
  write_engine_state(reader, stored, tokens,
                     {.prefix = {}, .body = stored.state.body, .window = 4, .window_cells = 4},
                     buffer);
}

// The input leaves out the padding of the header, and has one slot for both.
std::vector<Bytes> archive_seeds() {
  std::vector<Bytes> seeds;
  const std::vector<Slot> slots = small_slots();
  for (size_t i = 0; i < slots.size(); ++i) {
    TestArchive archive;
    archive.pack("a", slots[i].bytes());
    if (i % 2 == 1) archive.pack("b", slots[0].bytes());
    if (i == 1) archive.remove("b");
    if (i == 6) archive.pack("a", random_bytes(40, 1));
    if (i == 2)
      archive.change([](ArchiveWriter& writer, SessionWriter&) {
        writer.put_use("a", {.count = 2, .last_s = 5});
        ServingRecord{.upstreams = {{1, true}}}.write(writer);
      });
    seeds.push_back(archive.bytes());
  }
  Slot near{.tokens = random_tokens(24, 1), .layers = 1, .width = 16, .echoes = true};
  const ProfileFile profile = echo_profile(near);
  TestArchive archive{.options = {.profile = &profile}};
  for (const char* const name : {"a", "b"}) {
    archive.pack(name, near.bytes());
    seeds.push_back(archive.bytes());
    ++near.jitter;
  }
  archive.remove("a");
  seeds.push_back(archive.bytes());
  archive.free_in_place();
  seeds.push_back(archive.bytes());
  const ProfileFile bases = lossy_profile(near);
  TestArchive lossy{.options = {.codec = Codec::kLossy, .profile = &bases, .max_kl = 0.05F}};
  lossy.pack("a", near.bytes());
  seeds.push_back(lossy.bytes());
  const Slot hybrid{.tokens = random_tokens(12, 1),
                    .layers = 1,
                    .width = 16,
                    .state_values = 16,
                    .matrix = {.rows = 16, .columns = 16},
                    .checkpoints = {11}};
  const ProfileFile steps = lossy_profile(hybrid);
  for (const Codec codec : {Codec::kExact, Codec::kLossy}) {
    TestArchive states{
        .options = {
            .codec = codec, .profile = &steps, .max_kl = 0.05F, .state_shape = hybrid.matrix}};
    states.pack("a", hybrid.bytes());
    seeds.push_back(states.bytes());
  }
  const Slot modelled{.tokens = made_up_text(3, 1), .layers = 3};
  for (const Codec codec : {Codec::kModel, Codec::kTokens, Codec::kCodedTokens}) {
    TestArchive with_model{.options = {.codec = codec}, .model = 1};
    with_model.pack("a", modelled.modelled_bytes());
    seeds.push_back(with_model.bytes());
  }
  for (Bytes& seed : seeds)
    seed.erase(seed.begin() + kSlotBytes, seed.begin() + kFirstRecordOffset);
  return seeds;
}

ElementType type_chosen_by(uint8_t byte) { return kElementTypes[byte % kElementTypes.size()]; }

// The first four bytes choose the shape.
struct FuzzedShape {
  explicit FuzzedShape(ByteView input) : rows(input[0] % 40U + 1) {
    for (const uint8_t byte : input.subspan(1, input[3] % 2 + 1)) {
      const ElementType type = type_chosen_by(byte);
      const auto size = static_cast<uint32_t>(byte / kElementTypes.size());
      const uint32_t units = is_quantised(type) ? size % 3 + 1 : (size % 12 + 1) * 8;
      planes.push_back({.type = type, .row_bytes = units * traits(type).unit_bytes});
    }
  }
  BlockShape block() const { return {.planes = planes, .rows = rows}; }
  Bytes usual_content() const {
    Bytes content;
    for (const PlaneShape plane : planes)
      ByteWriter(content).bytes(cache_like_rows(plane, rows, 1));
    return content;
  }

  uint32_t rows;
  std::vector<PlaneShape> planes;
};

// The encoder makes no quick block that is as small as a fuzzed shape, so this has a model of
// zeros.
Bytes quick_seed(ElementType type) {
  Bytes seed{5, static_cast<uint8_t>(static_cast<size_t>(type) + 7 * kElementTypes.size()), 0, 0};
  const FuzzedShape shape(seed);
  const PlaneShape plane = shape.planes.front();
  const Bytes content = shape.usual_content();
  const std::vector<int8_t> channels(plane.width());
  const std::vector<int8_t> rows(shape.rows);
  const PlaneModel model{
      std::vector<int16_t>(plane.width()), channels, channels, channels, rows, rows, rows};
  Distances distances(shape.rows, 1);
  distances[0] = 0;
  std::vector<uint16_t> words(2 * content.size() + kLanes);
  QuickEncoder coder{.states = {}, .next_word = words.data(), .escapes = 0};
  coder.states.offsets.fill(kLowestState);
  coder.states.tails.fill(kLowestState);
  QuickPlane quick;
  quick.reset(plane, model, distances, default_kernels());
  quick.encode(content.data(), coder);
  StreamWriter streams;
  write_distances(distances, streams);
  write_plane_model(model, streams);
  if (is_quantised(type)) streams.spread(content, leftover_spread(type));
  ByteWriter out(seed);
  out.varint(static_cast<uint32_t>(BlockMethod::kQuick));
  streams.write(out, Packing::kCounts);
  out.bytes(bytes_of(std::span<const uint16_t>(words.data(), coder.next_word)));
  out.bytes(bytes_of(std::span(&coder.states, 1)));
  return seed;
}

std::vector<Bytes> block_seeds() {
  std::vector<Bytes> seeds;
  for (size_t type = 0; type < kElementTypes.size(); ++type) {
    const Bytes start{30, static_cast<uint8_t>(type + 9 * kElementTypes.size()),
                      3 + kElementTypes.size(), static_cast<uint8_t>(type)};
    const FuzzedShape shape(start);
    const Bytes base = shape.usual_content();
    Bytes content = base;
    for (size_t i = 2; i < content.size(); i += 7) content[i] ^= 1;
    for (const Against& against :
         {Against(), Against{.base = base}, Against{.effort = Effort::kFastest}})
      ByteWriter(seeds.emplace_back(start)).bytes(encode(shape.block(), content, against));
  }
  for (const ElementType type : {ElementType::kF16, ElementType::kBf16, ElementType::kQ8})
    seeds.push_back(quick_seed(type));
  return seeds;
}

// Two bytes that choose the shape, the size of a predictor, the predictor, and a block.
std::vector<Bytes> profile_seeds() {
  std::vector<Bytes> seeds;
  for (const ElementType type : kElementTypes) {
    if (!is_numeric(type)) continue;
    const auto id = static_cast<uint8_t>(type);
    const std::vector planes(2, plane_of(type, 32));
    const Predictor predictor = echo_predictor(2, 32, frame_of(32, static_cast<Turning>(id % 3)));
    Bytes content = cache_like_rows(planes[0], 40, 1);
    ByteWriter(content).bytes(Bytes(content));
    disturb(type, content, 1);
    ByteWriter out(seeds.emplace_back(Bytes{39, id}));
    out.varint(stored_form(predictor).size());
    out.bytes(stored_form(predictor));
    out.bytes(encode({.planes = planes, .rows = 40}, content,
                     {.predictor = &predictor, .origin = {.position = id, .rotated = true}}));
  }
  Bytes& file = seeds.emplace_back(1 << 16);
  MemorySink sink(file);
  file.resize(echo_profile(small_slots()[2]).write(sink));
  return seeds;
}

// The same, with a basis and a lossy block.
std::vector<Bytes> lossy_seeds() {
  std::vector<Bytes> seeds;
  for (const ElementType type :
       {ElementType::kF32, ElementType::kF16, ElementType::kBf16, ElementType::kQ8}) {
    const auto id = static_cast<uint8_t>(type);
    const std::vector planes(1, plane_of(type, 32));
    const Basis square =
        made_up_basis(1, 32, frame_of(32, static_cast<Turning>(id % 3)), 0, id % 2);
    for (const Basis& made : {square, made_wide(square)}) {
      const LoadedBasis basis(made);
      for (const size_t least_quick : {size_t{0}, SIZE_MAX}) {
        ByteWriter out(seeds.emplace_back(Bytes{39, id, static_cast<uint8_t>(made.layout)}));
        out.text(text_of(encode_basis(basis)));
        out.bytes(LossyCoder().encode({.planes = planes, .rows = 40},
                                      cache_like_rows(planes[0], 40, 1), {.basis = &basis},
                                      {.least_quick_values = least_quick}));
      }
    }
  }
  return seeds;
}

void check_block(const BlockShape& shape, ByteView input, const Against& against) {
  // As a coded block, it gives the same result on every target.
  std::optional<Bytes> first;
  for (const Kernels& kernels : all_kernels()) {
    Bytes content;
    accepted([&] { content = decode(shape, input, against, kernels); });
    promise(content == first.value_or(content));
    first = content;
  }
  // As content, it comes back.
  Bytes content(shape.size_bytes());
  for (size_t i = 0; i < content.size() && !input.empty(); ++i)
    content[i] = input[i % input.size()];
  promise(decode(shape, encode(shape, content, against), against, all_kernels().back()) == content);
}

// Returns a file with K and V of 2 heads and 3 tokens, and a third tensor of 12 bytes. K has
// `dtype`.
Bytes safetensors_of(std::array<const char*, 3> names, const char* third_shape,
                     const char* metadata, const char* dtype = "F16") {
  const int channels = std::string_view(dtype) == "F16" ? 16 : 32;
  const std::string header = fmt::format(
      R"({{"__metadata__":{{{}}},"{}":{{"dtype":"{}","shape":[1,2,3,{}],"data_offsets":[0,192]}},)"
      R"("{}":{{"dtype":"F16","shape":[1,2,3,16],"data_offsets":[192,384]}},)"
      R"("{}":{{"dtype":"I32","shape":{},"data_offsets":[384,396]}}}})",
      metadata, names[0], dtype, channels, names[1], names[2], third_shape);
  Bytes file;
  ByteWriter out(file);
  out.u64(header.size());
  out.bytes(bytes_of(header));
  out.bytes(cache_like_rows(plane_of(ElementType::kF16, 32), 6, 1));
  for (const uint32_t number : {3U, 1U, 2U}) out.u32(number);
  promise(import_file(MemorySource(file)).layout.sections.back().planes.size() == 2);
  return file;
}

// Returns a slot with M-RoPE in which tokens 4 to 7 are a picture, whose cells share a position.
Bytes slot_with_picture() {
  Slot slot{.tokens = random_tokens(12, 1), .layers = 1, .width = 16};
  slot.mrope = slot.packed_tokens = true;
  slot.version = 4;
  std::fill_n(slot.tokens.begin() + 4, 4, kMediaCell);
  Bytes file = slot.bytes();
  const LlamaState state = read_llama_state(MemorySource(file)).state.value();
  const CellGroup& cells = state.body.front().groups.front();
  for (uint32_t cell = 5; cell < cells.cells; ++cell)
    store(std::max(cell - 3, 4U),
          &file[cells.cells_offset + sizeof(uint32_t) * cell * cells.cell_words]);

  Bytes seed(file.begin(), file.begin() + 2 * sizeof(uint32_t));
  ByteWriter out(seed);
  SlotMedia{.tokens = slot.tokens, .chunks = {{.first_token = 4, .description = {1, 2, 3}}}}
      .write_list(cells.cells, out);
  out.bytes(ByteView(file).subspan(state.tokens_offset + sizeof(Token) * (cells.cells + 1)));
  LlamaState with_media = read_llama_state(MemorySource(seed)).state.value();
  promise(SlotMedia::read(MemorySource(seed), with_media).whole_chunks(7) == 4);
  return seed;
}

std::vector<Bytes> importer_seeds() {
  std::vector<Bytes> seeds{
      safetensors_of({"layers.0.keys", "layers.0.values", "tokens"}, "[3]", ""),
      safetensors_of({"layers.0.keys", "layers.0.values", "tokens"}, "[3]", "", "F8_E5M2"),
      safetensors_of({"0.0", "0.1", "other"}, "[1,3]", R"("0.0":"","2.0":"KVCache")"),
      safetensors_of({"0.0", "0.1", "other"}, "[1,3]",
                     R"("0.0.0":"0","0.0.1":"3","0.0.2":"5","0.0.3":"2","2.0":"RotatingKVCache")")};
  seeds.push_back(slot_with_picture());
  for (const Slot& slot : small_slots()) {
    seeds.push_back(slot.bytes());
    // The same body as a whole context's, after the name of an architecture.
    Bytes& context = seeds.emplace_back(seeds.back());
    store(kLlamaContextMagic, context.data());
    context[4] += 7;
    context.insert(context.begin() + 12 + ptrdiff_t{4} * context[8], {1, 0, 0, 0, 'x'});
  }
  return seeds;
}

void write_gguf_text(std::string_view words, ByteWriter& out) {
  out.u64(words.size());
  out.bytes(bytes_of(words));
}

// The least that the portable pass runs. All its tensors lie in the same q4_0 blocks.
Bytes runnable_gguf() {
  Bytes gguf;
  ByteWriter out(gguf);
  const auto text = [&](std::string_view words) { write_gguf_text(words, out); };
  out.bytes(bytes_of(std::array<uint32_t, 6>{0x46554747, 3, 11, 0, 5, 0}));
  text("general.architecture");
  out.u32(8);
  text("llama");
  for (const std::string key :
       {"block_count", "attention.head_count", "embedding_length", "feed_forward_length"}) {
    text("llama." + key);
    out.bytes(bytes_of(std::array{4U, key.ends_with("length") ? 32U : 1U}));
  }
  for (const std::string name :
       {"token_embd", "output_norm", "blk.0.attn_norm", "blk.0.attn_q", "blk.0.attn_k",
        "blk.0.attn_v", "blk.0.attn_output", "blk.0.ffn_norm", "blk.0.ffn_gate", "blk.0.ffn_up",
        "blk.0.ffn_down"}) {
    text(name + ".weight");
    out.bytes(bytes_of(std::array{2U, 32U, 0U, name.ends_with("norm") ? 1U : 32U, 0U, 2U, 0U, 0U}));
  }
  out.bytes(random_bytes(32 + 32 * 18, 1));
  MemoryFiles files;
  files.put("model", gguf);
  open_gguf_weights("model", {}, files);
  return gguf;
}

std::vector<Bytes> model_seeds() {
  Bytes gguf;
  ByteWriter out(gguf);
  const auto text = [&](std::string_view words) { write_gguf_text(words, out); };
  out.bytes(bytes_of(std::array<uint32_t, 6>{0x46554747, 3, 1, 0, 6, 0}));
  text("general.architecture");
  out.u32(8);
  text("llama");
  for (const char* const key :
       {"llama.block_count", "llama.attention.head_count", "llama.attention.key_length"}) {
    text(key);
    out.bytes(bytes_of(std::array{4U, 1U}));
  }
  text("llama.attention.head_count_kv");
  out.bytes(bytes_of(std::array{9U, 5U, 2U, 0U, 16U, 0U}));
  text("tokenizer.ggml.tokens");
  out.bytes(bytes_of(std::array{9U, 8U, 1U, 0U}));
  text("a");
  text("output.weight");
  out.bytes(bytes_of(std::array{1U, 4U, 0U, 0U, 0U, 0U}));
  return {gguf, runnable_gguf()};
}

std::vector<Bytes> chat_seeds() {
  std::vector<Bytes> seeds{{0xff, 0xfe, 'a', 0, 0x3d, 0xd8, 0, 0xde}};
  for (const std::string_view text : {
           "\xef\xbb\xbf"
           R"({"name": "a", "messages": [{"role": "user", "content": [{"text": "x"}]}]})"
           "\r\n",
           R"([{"system": "s", "conversations": [{"from": "gpt", "value": "\"]"}]}, {"name": 1}])",
           R"([{"role": "user", "content": [{"type": "image_url"}], "tool_calls": []}])",
           "{\"role\": \"user\", \"content\": null}\n\n{\"from\": \"human\", \"value\": \"x\"} and "
           "so on",
       })
    seeds.emplace_back(text.begin(), text.end());
  return seeds;
}

}  // namespace

void fuzz_archive(ByteView input) {
  if (input.size() < kSlotBytes) return;
  Bytes bytes(kFirstRecordOffset);
  std::ranges::copy(input.first(kSlotBytes), bytes.begin());
  std::ranges::copy(input.first(kSlotBytes), bytes.begin() + kSectorBytes);
  ByteWriter(bytes).bytes(input.subspan(kSlotBytes));
  MemoryFiles files;
  files.put("old", std::move(bytes));
  static Runtime runtime = TestArchive{.model = 1}.make_runtime();
  static const Slot kNew = small_slots()[2];
  accepted([&] {
    Archive archive("old", files);
    archive.set_session_limit(kSessionLimitBytes);
    SessionReader reader(archive, runtime);
    accepted([&] {
      TokenIndex(archive, reader)
          .longest_prefix({}, kNew.tokens,
                          [](const Session&, uint32_t common) { return common / 2; });
    });
    archive.check_index();
    TokenIndex::check(archive);
    const std::vector<SessionEntry> sessions = archive.sessions();
    for (const SessionEntry& entry : sessions) {
      accepted([&] {
        const Session session = archive.read_session(entry);
        Bytes file(session.info.source_bytes);
        MemorySink sink(file);
        reader.unpack(session, sink);
        reader.verify_quickly(session);
        restore(reader, session, 9);
      });
    }
    const Footprint footprint = measure_footprint(archive, sessions);
    eviction_order(archive, runtime, footprint, {});
    find_conversations(archive, runtime, footprint, {.text = "a"});
    ServingRecord::read(archive);
    const Footprint whole = measure_footprint(archive, sessions, Granularity::kSegments);
    if (whole.unreadable.empty())
      occupied_after_freeing(archive, find_live_records(archive, whole, Ownership(whole)),
                             sessions);
    archive.read_freed_space();
    rewrite(archive, sessions, *ArchiveWriter::draft("new", files), runtime);
  });
  accepted([&] {
    static const Bytes kFile = kNew.bytes();
    const MemorySource source(kFile);
    const std::unique_ptr<ArchiveWriter> archive = ArchiveWriter::open("old", {}, files);
    archive->set_session_limit(kSessionLimitBytes);
    SessionInfo info;
    info.name = "a";
    archive->transact([&] {
      SessionWriter(*archive, runtime)
          .pack(source,
                layout_of(read_llama_state(source).state.value_or(LlamaState()), kFile.size()),
                info, true);
    });
  });
}

void fuzz_block(ByteView input) {
  if (input.size() < 5) return;
  const FuzzedShape shape(input);
  const Bytes base = shape.usual_content();
  check_block(shape.block(), input.subspan(4), {.base = base});
}

void fuzz_profile(ByteView input) {
  MemoryFiles files;
  files.put("profile", Bytes(input.begin(), input.end()));
  accepted([&] {
    const ProfileFile file = ProfileFile::read(*files.open("profile", Access::kRead));
    static const Bytes kFile = small_slots()[2].bytes();
    TestArchive archive{.options = {.profile = &file}};
    archive.pack("a", kFile);
    promise(archive.try_unpack("a") == kFile);
  });
  ByteReader in(input, "input");
  uint32_t rows = 0;
  uint8_t id = 0;
  Predictor predictor;
  const bool sound = accepted([&] {
    rows = in.u8() % 40U + 1;
    id = in.u8();
    predictor = read_predictor(in.bytes(in.bounded(input.size(), "size")), std::array{32U, 32U},
                               run_serially, id % 2 == 0);
  });
  const std::vector planes(2, plane_of(type_chosen_by(id), 32));
  if (!sound || !planes[0].predictable()) return;
  check_block({.planes = planes, .rows = rows}, in.rest(),
              {.predictor = &predictor, .origin = {.position = id, .rotated = id < 128}});
}

void fuzz_lossy(ByteView input) {
  accepted([&] {
    ByteReader in(input, "input");
    const uint32_t rows = in.u8() % 40U + 1;
    const uint8_t id = in.u8();
    const BasisLayout layout = in.bounded(BasisLayout::kWide, "layout");
    const LoadedBasis basis(
        read_basis(in.bytes(in.bounded(input.size(), "size")), std::array{32U}, layout));
    const std::vector planes(1, plane_of(type_chosen_by(id), 32));
    if (!takes_floats(planes[0])) return;
    const BlockShape shape{.planes = planes, .rows = rows};
    const Bytes usual = cache_like_rows(planes[0], rows, 1);
    const LossyAids aids{.basis = &basis,
                         .origin = {.position = id, .rotated = id < 128},
                         .base = id % 2 == 0 ? ByteView() : ByteView(usual)};
    // It gives the same, finite values on every target.
    const auto check = [&](ByteView coded) {
      std::optional<Bytes> first;
      for (const Kernels& kernels : all_kernels()) {
        Bytes content(shape.size_bytes());
        LossyCoder(kernels).decode(shape, coded, content, aids);
        for (const float largest : largest_values(shape, content)) promise(std::isfinite(largest));
        promise(content == first.value_or(content));
        first = content;
      }
    };
    const Fineness fineness{.level = id % 129 - 64,
                            .least_quick_values = rows % 2 == 0 ? 0 : SIZE_MAX};
    promise(accepted([&] { check(LossyCoder().encode(shape, usual, aids, fineness)); }));
    check(in.rest());
  });
}

void fuzz_importer(ByteView input) {
  TestArchive archive;
  archive.pack("a", input);
  promise(std::ranges::equal(archive.unpack("a"), input));
  Archive stored(TestArchive::kPath, archive.files);
  Runtime runtime;
  SessionReader reader(stored, runtime);
  for (const uint32_t tokens : {7U, UINT32_MAX})
    accepted([&] { restore(reader, stored.read_session(stored.require_session("a")), tokens); });
  accepted([&] {
    const CacheView view(reader, stored.read_session(stored.require_session("a")), {});
    NullSink nowhere;
    view.read(view.layers(0, UINT32_MAX), nowhere);
  });
}

void fuzz_model(ByteView input) {
  static const Bytes kFile = small_slots()[2].bytes();
  static const LlamaState kState =
      read_llama_state(MemorySource(kFile)).state.value_or(LlamaState());
  accepted([&] { misfit(read_gguf(MemorySource(input)), kState); });
  accepted([&] { gguf_vocabulary(MemorySource(input), read_gguf(MemorySource(input))); });
  accepted([&] {
    MemoryFiles files;
    files.put("model", {input.begin(), input.end()});
    ThreadPool pool(1);
    PortableModel model(open_gguf_weights("model", {}, files), pool);
    ForwardPass(model).run(std::array{Token{0}}, 0);
  });
}

void fuzz_chat(ByteView input) {
  promise(shape_of(text_of(input)).values <= input.size() + 1);
  for (const char* const path : {"-", "chats.jsonl"}) {
    accepted([&] {
      const std::string text = clean_text(input, path);
      for (const Chat& chat : read_chats(text, path).value_or(std::vector<Chat>()))
        promise(!chat.messages.empty() && chat.line >= 1 && chat.line <= text.size());
    });
  }
}

namespace {

// The first three bytes choose the rows, the columns and the method. A block has two matrices.
MatrixShape state_shape_chosen_by(ByteView input) {
  return {.rows = input[0] % 40U + 1, .columns = (input[1] % 5U + 1) * 16};
}

std::vector<Bytes> state_seeds() {
  std::vector<Bytes> seeds;
  const std::vector<Token> tokens = random_tokens(42, 1);
  StateEncoder encoder;
  for (const Bytes& start : {Bytes{15, 0}, Bytes{34, 4}}) {
    const MatrixShape shape = state_shape_chosen_by(start);
    const Bytes state = made_up_state(shape, 2, tokens);
    const auto add = [&](StateEncoder::Coded coded) {
      ByteWriter out(seeds.emplace_back(start));
      out.u8(static_cast<uint8_t>(coded.method));
      out.bytes(coded.bytes);
    };
    add(encoder.encode_exact(shape, state, {}));
    add(encoder.encode_exact(shape, state, made_up_state(shape, 2, std::span(tokens).first(40))));
    add(encoder.encode_lossy(shape, state, std::array{0.01F, 1.0F}));
  }
  seeds.push_back(encode_state_steps(
      {.kl = 0.001F,
       .arrays = {{.values = 100, .shape = {.rows = 4, .columns = 16}, .levels = {0, 1}}}}));
  return seeds;
}

// All targets must agree on a block, and whatever it decodes to must survive the encoder.
void fuzz_state(ByteView input) {
  accepted([&] {
    const StateSteps steps = read_state_steps(input);
    for (const ArraySteps& array : steps.arrays)
      promise(steps.steps_for(array, 0.01F).size() == array.matrices());
  });
  if (input.size() < 3) return;
  const MatrixShape shape = state_shape_chosen_by(input);
  const auto method = static_cast<StateMethod>(input[2] % 3);
  const Bytes base =
      made_up_state(shape, 2, std::span<const Token>(random_tokens(42, 1)).first(40));
  const auto decode = [&](const Kernels& kernels, StateEncoder::Coded coded) {
    Bytes content(base.size());
    const bool is_sound = accepted([&] {
      StateDecoder(kernels).decode(
          shape, coded.method, coded.bytes,
          coded.method == StateMethod::kFromBase ? ByteView(base) : ByteView(), content);
    });
    return is_sound ? content : Bytes();
  };
  const StateEncoder::Coded given{.method = method, .bytes = input.subspan(3)};
  const Bytes content = decode(default_kernels(), given);
  promise(content == decode(all_kernels().back(), given));
  if (content.empty() || !are_codable(content)) return;
  StateEncoder encoder;
  promise(decode(default_kernels(), encoder.encode_exact(shape, content, base)) == content);
  promise(!decode(default_kernels(), encoder.encode_lossy(shape, content, std::array{0.1F, 1.0F}))
               .empty());
}

}  // namespace

const std::array<FuzzTarget, 10>& fuzz_targets() {
  static constexpr std::array<FuzzTarget, 10> kTargets{{{"archive", fuzz_archive, archive_seeds},
                                                        {"block", fuzz_block, block_seeds},
                                                        {"profile", fuzz_profile, profile_seeds},
                                                        {"lossy", fuzz_lossy, lossy_seeds},
                                                        {"state", fuzz_state, state_seeds},
                                                        {"importer", fuzz_importer, importer_seeds},
                                                        {"model", fuzz_model, model_seeds},
                                                        {"chat", fuzz_chat, chat_seeds},
                                                        {"text", fuzz_text, text_seeds},
                                                        {"chunk", fuzz_chunk, chunk_seeds}}};
  return kTargets;
}

}  // namespace kvtrie::test
