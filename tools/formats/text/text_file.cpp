#include "tools/formats/text/text_file.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <system_error>

#include "codec/error.h"

namespace kvtrie {
namespace {

// This allows sixteen bytes for each token of the longest session.
constexpr size_t kMostTextBytes = size_t{256} << 20;

void append_utf8(uint32_t code, std::string& text) {
  const int trailing = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  constexpr std::array<uint32_t, 4> kLeads{0, 0xc0, 0xe0, 0xf0};
  text += static_cast<char>(kLeads[static_cast<size_t>(trailing)] | code >> (6 * trailing));
  for (int i = trailing - 1; i >= 0; --i)
    text += static_cast<char>(0x80 | (code >> (6 * i) & 0x3f));
}

// A lone surrogate or a stray byte comes out as invalid UTF-8.
std::string from_utf16(ByteView bytes, bool big_endian) {
  const auto unit = [&](size_t i) -> uint32_t {
    return big_endian ? bytes[i] << 8 | bytes[i + 1] : bytes[i + 1] << 8 | bytes[i];
  };
  std::string text;
  for (size_t i = 0; i + 1 < bytes.size(); i += 2) {
    uint32_t code = unit(i);
    if (code >> 10 == 0x36 && i + 3 < bytes.size() && unit(i + 2) >> 10 == 0x37) {
      i += 2;
      code = 0x10000 + ((code & 0x3ff) << 10) + (unit(i) & 0x3ff);
    }
    append_utf8(code, text);
  }
  if (bytes.size() % 2 != 0) text += '\xff';
  return text;
}

}  // namespace

size_t utf8_length(std::string_view text) {
  if (text.empty()) return 0;
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return 1;
  const auto length = static_cast<size_t>(std::countl_one(lead));
  if (length < 2 || length > 4 || length > text.size()) return 0;
  uint32_t code = lead & (0x7fU >> length);
  for (size_t i = 1; i < length; ++i) {
    if ((text[i] & 0xc0) != 0x80) return 0;
    code = code << 6 | (text[i] & 0x3f);
  }
  constexpr std::array<uint32_t, 5> kLeast{0, 0, 0x80, 0x800, 0x10000};
  return code >= kLeast[length] && code <= 0x10ffff && code >> 11 != 0x1b ? length : 0;
}

void check_utf8(std::string_view text, std::string_view source) {
  for (size_t line = 1; !text.empty(); text.remove_prefix(utf8_length(text))) {
    if (utf8_length(text) == 0 || text[0] == '\0') {
      fail(ErrorKind::kInvalidArgument, "{}, line {}: this is not UTF-8 text; save it as UTF-8",
           source, line);
    }
    if (text[0] == '\n') ++line;
  }
}

std::string clean_text(ByteView bytes, std::string_view source) {
  std::string raw(text_of(bytes));
  if (raw.starts_with("\xff\xfe") || raw.starts_with("\xfe\xff"))
    raw = from_utf16(bytes, raw[0] == '\xfe');
  std::string text;
  text.reserve(raw.size());
  for (size_t i = raw.starts_with("\xef\xbb\xbf") ? 3 : 0; i < raw.size(); ++i) {
    if (raw[i] != '\r' || raw[i + 1] != '\n') text += raw[i] == '\r' ? '\n' : raw[i];
  }
  check_utf8(text, source);
  return text;
}

std::string read_text_file(const std::filesystem::path& path) {
  const auto fail_io = [&] {
    fail(ErrorKind::kIo, "cannot read {}: {}", path.string(),
         std::generic_category().message(errno));
  };
  const auto close = [](FILE* file) { return file == stdin ? 0 : std::fclose(file); };
  const std::unique_ptr<FILE, decltype(close)> file(
      path == "-" ? stdin : std::fopen(path.string().c_str(), "rb"), close);
  if (!file) fail_io();
  Bytes bytes;
  for (Bytes piece(1 << 16); std::feof(file.get()) == 0;) {
    const size_t size = std::fread(piece.data(), 1, piece.size(), file.get());
    if (std::ferror(file.get()) != 0) fail_io();
    if (bytes.size() + size > kMostTextBytes) {
      fail(ErrorKind::kUnsupported, "{} is past the limit of {} bytes of text", path.string(),
           kMostTextBytes);
    }
    bytes.insert(bytes.end(), piece.data(), piece.data() + size);
  }
  return clean_text(bytes, path.string());
}

}  // namespace kvtrie
