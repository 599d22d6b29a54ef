#include <catch2/generators/catch_generators.hpp>

#include "tests/support/checks.h"
#include "tests/support/slots.h"
#include "tests/support/test_archive.h"

namespace kvtrie::test {
namespace {

// Packs the slot, which must come back, and may add its new bytes and 1% of its size.
PackResult pack_within(TestArchive& archive, const std::string& name, const Slot& slot,
                       uint64_t new_bytes) {
  const Bytes file = slot.bytes();
  PackResult result;
  CHECK(archive.pack(name, file, &result) <= new_bytes + file.size() / 100);
  CHECK((archive.unpack(name) == file));
  return result;
}

TEST_CASE("a longer save or a branch at any token adds only its new tokens", "[threads]") {
  TestArchive archive{.threads = 3};
  Slot slot{.tokens = random_tokens(1100, 1), .layers = 6, .width = 192};
  const std::vector<Token> trunk = slot.tokens;
  archive.pack("trunk", slot.bytes());
  for (const size_t kept : {1100U, 1099U, 1024U, 700U, 513U, 512U, 511U, 100U}) {
    for (const size_t added : {0U, 1U, 40U}) {
      INFO(kept << " + " << added);
      slot.tokens = branch_of(trunk, kept, added, kept * 100 + added);
      CHECK(
          pack_within(archive, fmt::format("{}+{}", kept, added), slot, added * slot.token_bytes())
              .shared_tokens == kept);
    }
  }
}

TEST_CASE("rows are shared across transposed V, shuffled cells, slots, streams and versions") {
  TestArchive archive;
  const Slot base{.tokens = random_tokens(700, 2)};
  archive.pack("base", base.bytes());
  std::vector<Slot> forms(5, base);
  forms[0].transposed = true;
  forms[1].rotate_cells = 123;
  forms[2].streams = 4;
  forms[2].sequence = 2;
  forms[3].version = 4;
  forms[3].packed_tokens = forms[3].mrope = true;
  forms[4].transposed = true;
  forms[4].rotate_cells = 600;
  for (size_t i = 0; i < forms.size(); ++i)
    CHECK(pack_within(archive, std::to_string(i), forms[i], 0).shared_tokens == 700);
}

TEST_CASE("bytes decide what is shared, not tokens") {
  TestArchive archive;
  Slot slot{.tokens = random_tokens(1200, 3)};
  Bytes file = slot.bytes();
  archive.pack("a", file);
  const Bytes original = file;
  file[file.size() - size_t{1100} * 128] ^= 1;  // in the last V of token 100
  PackResult result;
  // The blocks after that one are found by their content.
  CHECK(archive.pack("one bit", file, &result) < 512 * slot.token_bytes());
  CHECK(result.shared_tokens == 100);
  slot.model = 2;
  archive.pack("other numbers", slot.bytes(), &result);
  CHECK(result.shared_tokens == 0);
  CHECK((archive.unpack("a") == original));
  CHECK((archive.unpack("one bit") == file));
  CHECK((archive.unpack("other numbers") == slot.bytes()));
}

TEST_CASE("a sliding window shares whatever rows an earlier save held") {
  const bool compacts = GENERATE(false, true);
  TestArchive archive;
  Slot slot{.tokens = {}, .layers = 5, .width = 128, .window = 96};
  const std::vector<Token> trunk = random_tokens(1200, 4);
  const auto save = [&](size_t kept, size_t added, size_t new_rows) {
    INFO(kept << " + " << added);
    slot.tokens = branch_of(trunk, kept, added, kept);
    pack_within(archive, fmt::format("{}+{}", kept, added), slot, new_rows * slot.token_bytes());
    if (compacts) archive.compact();
  };
  save(450, 0, 450 + 96);
  save(451, 0, 1 + 1);
  save(500, 0, 49 + 49);
  save(590, 0, 90 + 90);
  save(570, 30, 30 + 30);
  save(560, 3, 3 + 3);
  save(900, 0, 310 + 96);
  save(880, 5, 5 + 5 + 15);  // 15 rows of its window were never saved
}

TEST_CASE("a ring keeps its order of cells as it fills and wraps") {
  TestArchive archive;
  for (const size_t count : {7U, 8U, 9U, 20U}) {
    const Bytes file = Slot{.tokens = random_tokens(count, 5), .window = 8}.bytes();
    archive.pack("ring", file);
    CHECK((archive.unpack("ring") == file));
  }
}

TEST_CASE("a checkpoint that saves repeat is stored once") {
  TestArchive archive;
  Slot hybrid{.tokens = random_tokens(300, 6),
              .version = 4,
              .mrope = true,
              .state_values = 20000,
              .checkpoints = {100, 200}};
  archive.pack("first", hybrid.bytes());
  hybrid.tokens = branch_of(hybrid.tokens, 300, 20, 7);
  hybrid.checkpoints.push_back(300);  // the state that the first save ended in
  pack_within(archive, "second", hybrid,
              20 * hybrid.token_bytes() + uint64_t{8} * hybrid.state_values);

  Slot window{.tokens = random_tokens(300, 8),
              .version = 4,
              .layers = 4,
              .window = 64,
              .checkpoints = {200, 280}};
  archive.pack("third", window.bytes());
  window.tokens = branch_of(window.tokens, 300, 20, 9);
  window.checkpoints.push_back(310);
  pack_within(archive, "fourth", window, 40 * window.token_bytes());
}

TEST_CASE("an opaque file shares with a copy that has bytes inserted", "[threads]") {
  TestArchive archive{.threads = 4};
  Bytes file = random_bytes(6 << 20, 10);
  archive.pack("a", file);
  file.insert(file.begin() + 1000, 17, 0);
  CHECK(archive.pack("b", file) < file.size() / 8);
  CHECK((archive.unpack("b") == file));
}

TEST_CASE("packing the same bytes again leaves the archive as it was") {
  TestArchive archive;
  const Bytes file = Slot{.tokens = random_tokens(600, 11),
                          .window = 40,
                          .state_values = 100,
                          .checkpoints = {50, 590}}
                         .bytes();
  archive.pack("a", file);
  const Bytes before = archive.bytes();
  PackResult result;
  archive.pack("a", file, &result);
  CHECK(result.was_present);
  CHECK((archive.bytes() == before));
}

TEST_CASE("a block that does not decode to its input is never committed") {
  Kernels faulty = default_kernels();
  faulty.range.encode_row = [](const RowForecast& row, const uint8_t* patterns,
                               RangeEncoder& coder) noexcept {
    std::array<uint8_t, 128> changed{};
    std::copy_n(patterns, changed.size(), changed.begin());
    changed[0] ^= 1;
    default_kernels().range.encode_row(row, changed.data(), coder);
  };
  TestArchive archive;
  archive.pack("good", random_bytes(100, 12));
  const Bytes before = archive.bytes();
  const Bytes file = Slot{.tokens = random_tokens(200, 13)}.bytes();
  Section section = token_section(file.size() - size_t{200} * 128, 200);
  section.planes[0].shape = {.type = ElementType::kF16, .row_bytes = 128};
  const CacheLayout layout{.size_bytes = file.size(), .sections = {section}};
  Runtime runtime(1, faulty);
  const auto writer = ArchiveWriter::open(TestArchive::kPath, {}, archive.files);
  CHECK(
      error_of([&] {
        writer->transact([&] {
          SessionWriter(*writer, runtime).pack(MemorySource(file), layout, {.name = "bad"}, false);
        });
      }) == ErrorKind::kCorrupt);
  CHECK((archive.bytes() == before));
}

}  // namespace
}  // namespace kvtrie::test
