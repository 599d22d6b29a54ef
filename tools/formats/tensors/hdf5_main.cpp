// kvtrie-hdf5 is the only code that includes HDF5. hdf5_file.cpp runs it with one of three jobs,
// the paths of one or two files and a JSON request on standard input, and reads a JSON answer.
//
//   describe  says where the datasets of the first file lie;
//   decode    writes the values of some of those datasets into the second file;
//   create    lays out the first file with the datasets that are asked for, without their data.
//
// It ends after one job, so it closes few handles.

#include <hdf5.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>

#include "format/os/own_limits.h"

namespace {

using Json = nlohmann::json;
using Shape = std::vector<hsize_t>;

// A hostile file can make the library loop or allocate without end. These limits are far above what
// describing a real file, or decoding one band of it, takes.
constexpr std::chrono::seconds kTimeLimit{20};
constexpr uint64_t kMaxMemoryBytes = uint64_t{2} << 30;
// A session has at most 2^16 extents (spec, "Limits"), and a dataset may take two with its gap.
constexpr size_t kMaxDatasets = size_t{1} << 15;
constexpr size_t kMaxListedChunks = size_t{1} << 15;
// With this bound, the sizes of all encoded datasets add up without overflow.
constexpr uint64_t kMaxEncodedBytes = uint64_t{1} << 36;
// A dataset is decoded in bands of about this size, so that memory does not grow with it.
constexpr uint64_t kBandBytes = uint64_t{16} << 20;

template <class Result>
Result checked(Result result) {
  if (result < 0) throw std::runtime_error("HDF5 failed");
  return result;
}

// HDF5 has a name for this type only from version 2 on. It is the upper half of an f32.
hid_t bfloat16_type() {
  const hid_t type = checked(H5Tcopy(H5T_IEEE_F32LE));
  checked(H5Tset_fields(type, /*spos=*/15, /*epos=*/7, /*esize=*/8, /*mpos=*/0, /*msize=*/7));
  checked(H5Tset_precision(type, 16));
  checked(H5Tset_size(type, 2));
  return type;
}

// Returns the types that are read and written, by their names in safetensors.
const std::map<std::string, hid_t>& types() {
  static const std::map<std::string, hid_t> kTypes{
      {"F32", H5T_IEEE_F32LE}, {"F16", H5T_IEEE_F16LE}, {"BF16", bfloat16_type()},
      {"F64", H5T_IEEE_F64LE}, {"I16", H5T_STD_I16LE},  {"I32", H5T_STD_I32LE},
      {"I64", H5T_STD_I64LE},  {"U8", H5T_STD_U8LE},    {"U16", H5T_STD_U16LE},
      {"U32", H5T_STD_U32LE},  {"U64", H5T_STD_U64LE}};
  return kTypes;
}

// The files may have no name. The default driver refuses those, as it resolves their paths.
hid_t file_access() {
  const hid_t access = checked(H5Pcreate(H5P_FILE_ACCESS));
  checked(H5Pset_fapl_stdio(access));
  checked(H5Pset_file_locking(access, false, true));
  return access;
}

// Opens the file, and lists its datasets. Soft and external links are never followed.
std::pair<hid_t, std::vector<std::string>> open_datasets(const char* file_path) {
  const hid_t file = checked(H5Fopen(file_path, H5F_ACC_RDONLY, file_access()));
  std::vector<std::string> paths;
  const auto visit = [](hid_t, const char* path, const H5O_info2_t* info, void* list) -> herr_t {
    auto& found = *static_cast<std::vector<std::string>*>(list);
    if (info->type == H5O_TYPE_DATASET) found.emplace_back(path);
    return found.size() > kMaxDatasets ? -1 : 0;
  };
  checked(H5Ovisit3(file, H5_INDEX_NAME, H5_ITER_NATIVE, visit, &paths, H5O_INFO_BASIC));
  return {file, paths};
}

struct Dataset {
  Dataset(hid_t file, const std::string& path)
      : id(checked(H5Dopen2(file, path.c_str(), H5P_DEFAULT))),
        creation(checked(H5Dget_create_plist(id))),
        type(checked(H5Dget_type(id))),
        space(checked(H5Dget_space(id))),
        layout(H5Pget_layout(creation)),
        shape(static_cast<size_t>(checked(H5Sget_simple_extent_ndims(space)))) {
    checked(H5Sget_simple_extent_dims(space, shape.data(), nullptr));
    chunk = shape;
    if (layout == H5D_CHUNKED)
      checked(H5Pget_chunk(creation, static_cast<int>(chunk.size()), chunk.data()));
  }
  ~Dataset() { H5Dclose(id); }
  Dataset(const Dataset&) = delete;
  Dataset& operator=(const Dataset&) = delete;

  // Returns the size of the values from dimension `first` on, or 0 if that is past the limit.
  uint64_t size_bytes(size_t first = 0) const {
    uint64_t size = H5Tget_size(type);
    for (size_t i = first; i < shape.size() && size != 0; ++i)
      size = shape[i] <= kMaxEncodedBytes / size ? size * shape[i] : 0;
    return size;
  }

  hid_t id;
  hid_t creation;
  hid_t type;
  hid_t space;
  H5D_layout_t layout;
  Shape shape;
  Shape chunk;
};

struct Chunk {
  Shape start;
  haddr_t offset = 0;
  hsize_t size_bytes = 0;
};

// Returns a dataset's first stored chunks, up to `most`.
std::vector<Chunk> chunks_of(const Dataset& dataset, size_t most) {
  std::vector<Chunk> chunks;
  if (dataset.layout != H5D_CHUNKED || most == 0) return chunks;
  auto add = [&](const hsize_t* start, haddr_t offset, hsize_t size) {
    chunks.push_back({Shape(start, start + dataset.shape.size()), offset, size});
    return chunks.size() < most ? H5_ITER_CONT : H5_ITER_STOP;
  };
  const auto visit = [](const hsize_t* start, unsigned, haddr_t offset, hsize_t size, void* call) {
    return (*static_cast<decltype(add)*>(call))(start, offset, size);
  };
  checked(H5Dchunk_iter(dataset.id, H5P_DEFAULT, visit, &add));
  return chunks;
}

// Unfiltered chunks may happen to lie just as a contiguous dataset would. Returns where, if so.
std::optional<haddr_t> plain_offset(const Dataset& dataset, const std::vector<Chunk>& chunks) {
  if (chunks.empty() || H5Pget_nfilters(dataset.creation) != 0) return std::nullopt;
  // A chunk is one run of values if it spans every dimension after its first long one.
  bool must_span = false;
  for (size_t i = 0; i < dataset.shape.size(); ++i) {
    if (dataset.chunk[i] == 0 || dataset.shape[i] % dataset.chunk[i] != 0 ||
        (must_span && dataset.chunk[i] != dataset.shape[i]))
      return std::nullopt;
    must_span = must_span || dataset.chunk[i] > 1;
  }
  uint64_t total = 0;
  for (const Chunk& chunk : chunks) {
    uint64_t place = 0;
    for (size_t i = 0; i < chunk.start.size(); ++i)
      place += chunk.start[i] * dataset.size_bytes(i + 1);
    if (place != total || chunk.offset != chunks.front().offset + place) return std::nullopt;
    total += chunk.size_bytes;
  }
  return total == dataset.size_bytes() ? std::optional(chunks.front().offset) : std::nullopt;
}

// Returns the name of a filter that the dataset needs and this library lacks, or an empty string.
std::string missing_filter(const Dataset& dataset) {
  for (int i = 0; i < H5Pget_nfilters(dataset.creation); ++i) {
    std::array<char, 32> name{};
    const H5Z_filter_t filter =
        checked(H5Pget_filter2(dataset.creation, static_cast<unsigned>(i), nullptr, nullptr,
                               nullptr, name.size() - 1, name.data(), nullptr));
    if (H5Zfilter_avail(filter) <= 0)
      return std::to_string(filter) + (name[0] != 0 ? " (" + std::string(name.data()) + ")" : "");
  }
  return {};
}

// Returns null for a dataset of an unknown type, or whose values are in other files. A plain
// dataset gets an offset, and an encoded one a list of chunks, which are taken from `chunks_left`.
Json describe_dataset(const Dataset& dataset, size_t& chunks_left) {
  const auto known = std::ranges::find_if(
      types(), [&](const auto& pair) { return H5Tequal(dataset.type, pair.second) > 0; });
  if (known == types().end() || H5Pget_external_count(dataset.creation) != 0) return {};
  Json entry{{"dtype", known->first}, {"shape", dataset.shape}};
  if (dataset.layout == H5D_CONTIGUOUS) {
    entry["offset"] = H5Dget_offset(dataset.id);
    entry["size"] = H5Dget_storage_size(dataset.id);
    return entry["size"] != 0 && H5Dget_offset(dataset.id) != HADDR_UNDEF ? entry : Json();
  }
  if ((dataset.layout != H5D_CHUNKED && dataset.layout != H5D_COMPACT) || dataset.shape.empty() ||
      dataset.size_bytes() == 0)
    return {};
  entry["size"] = dataset.size_bytes();
  const std::vector<Chunk> chunks = chunks_of(dataset, chunks_left);
  if (const std::optional<haddr_t> offset = plain_offset(dataset, chunks)) {
    entry["offset"] = *offset;
    return entry;
  }
  chunks_left -= chunks.size();
  Json& list = entry["chunks"] = Json::array();
  for (const Chunk& chunk : chunks) list.push_back({chunk.offset, chunk.size_bytes});
  if (const std::string filter = missing_filter(dataset); !filter.empty())
    entry["missing_filter"] = filter;
  return entry;
}

Json describe(const char* file_path) {
  auto [file, paths] = open_datasets(file_path);
  Json datasets = Json::object();
  size_t chunks_left = kMaxListedChunks;
  for (size_t index = 0; index < paths.size(); ++index) {
    Json entry = describe_dataset(Dataset(file, paths[index]), chunks_left);
    if (entry.is_null()) continue;
    entry["index"] = index;
    std::ranges::replace(paths[index], '/', '.');
    datasets[paths[index]] = std::move(entry);
  }
  return datasets;
}

// Writes a dataset's values at `offset`. It is cut along the second last dimension, which for K and
// V is the tokens, into bands of whole chunks, so that each chunk is decoded once.
void decode_dataset(const Dataset& dataset, uint64_t offset, std::ostream& out) {
  const size_t axis = std::max<size_t>(dataset.shape.size(), 2) - 2;
  const hsize_t rows = dataset.shape.at(axis);
  const uint64_t row_bytes = dataset.size_bytes(axis + 1);
  const uint64_t slices = dataset.size_bytes() / dataset.size_bytes(axis);
  const hsize_t chunk_rows = dataset.chunk[axis];
  const hsize_t step =
      std::max<hsize_t>(kBandBytes / (slices * row_bytes) / chunk_rows, 1) * chunk_rows;
  Shape start(dataset.shape.size());
  Shape count = dataset.shape;
  std::vector<char> band;
  for (; start[axis] < rows && out; start[axis] += step) {
    kvtrie::set_watchdog(kTimeLimit);
    count[axis] = std::min(step, rows - start[axis]);
    const uint64_t slice_bytes = count[axis] * row_bytes;
    band.resize(slices * slice_bytes);
    const hid_t memory =
        checked(H5Screate_simple(static_cast<int>(count.size()), count.data(), nullptr));
    checked(H5Sselect_hyperslab(dataset.space, H5S_SELECT_SET, start.data(), nullptr, count.data(),
                                nullptr));
    checked(H5Dread(dataset.id, dataset.type, memory, dataset.space, H5P_DEFAULT, band.data()));
    for (uint64_t slice = 0; slice < slices; ++slice) {
      out.seekp(static_cast<std::streamoff>(offset + (slice * rows + start[axis]) * row_bytes))
          .write(&band[slice * slice_bytes], static_cast<std::streamsize>(slice_bytes));
    }
  }
}

Json decode(const Json& wanted, const char* file_path, const char* output_path) {
  const auto [file, paths] = open_datasets(file_path);
  std::fstream out(output_path, std::ios::in | std::ios::out | std::ios::binary);
  for (const Json& entry : wanted)
    decode_dataset(Dataset(file, paths.at(entry.at("index"))), entry.at("offset"), out);
  out.close();
  return {{"written", !out.fail()}};
}

void add_attribute(hid_t file, const std::string& name, const std::string& value) {
  const hid_t type = checked(H5Tcopy(H5T_C_S1));
  checked(H5Tset_size(type, H5T_VARIABLE));
  checked(H5Tset_cset(type, H5T_CSET_UTF8));
  const hid_t attribute = checked(
      H5Acreate2(file, name.c_str(), type, H5Screate(H5S_SCALAR), H5P_DEFAULT, H5P_DEFAULT));
  const char* const text = value.c_str();
  checked(H5Awrite(attribute, type, static_cast<const void*>(&text)));
  checked(H5Aclose(attribute));
}

Json create(const Json& wanted, const char* path) {
  const hid_t access = file_access();
  // Every reader knows the oldest form of the format.
  checked(H5Pset_libver_bounds(access, H5F_LIBVER_EARLIEST, H5F_LIBVER_V18));
  const hid_t file = checked(H5Fcreate(path, H5F_ACC_TRUNC, H5P_DEFAULT, access));
  for (const auto& [name, value] : wanted.at("attributes").items())
    add_attribute(file, name, value);
  const hid_t links = checked(H5Pcreate(H5P_LINK_CREATE));
  checked(H5Pset_create_intermediate_group(links, 1));
  const hid_t creation = checked(H5Pcreate(H5P_DATASET_CREATE));
  checked(H5Pset_alloc_time(creation, H5D_ALLOC_TIME_EARLY));
  checked(H5Pset_fill_time(creation, H5D_FILL_TIME_NEVER));
  checked(H5Pset_obj_track_times(creation, false));
  Json answer{{"offsets", Json::object()}, {"parts", Json::array()}};
  std::map<uint64_t, uint64_t> holes;
  for (const auto& [name, entry] : wanted.at("datasets").items()) {
    const std::vector<hsize_t> shape = entry.at("shape");
    std::string place = name;
    std::ranges::replace(place, '.', '/');
    const hid_t space =
        checked(H5Screate_simple(static_cast<int>(shape.size()), shape.data(), nullptr));
    const hid_t dataset = checked(H5Dcreate2(file, place.c_str(), types().at(entry.at("dtype")),
                                             space, links, creation, H5P_DEFAULT));
    const hsize_t size = H5Dget_storage_size(dataset);
    answer["offsets"][name] = size != 0 ? H5Dget_offset(dataset) : 0;
    if (size != 0) holes[H5Dget_offset(dataset)] = size;
    checked(H5Dclose(dataset));
  }
  checked(H5Fclose(file));
  std::ifstream frame(path, std::ios::binary);
  const auto size = static_cast<uint64_t>(frame.seekg(0, std::ios::end).tellg());
  answer["size"] = size;
  holes[size] = 0;
  uint64_t next = 0;
  for (const auto& [offset, length] : holes) {
    std::vector<uint8_t> bytes(offset - next);
    frame.seekg(static_cast<std::streamoff>(next))
        .read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes));
    if (!bytes.empty()) answer["parts"].push_back({next, bytes});
    next = offset + length;
  }
  return frame ? answer : Json();
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string job = argc > 1 ? argv[1] : "";
  if (argc != (job == "decode" ? 4 : 3)) return 2;
  kvtrie::limit_own_memory(kMaxMemoryBytes);
  kvtrie::disable_crash_reports();
  // Creating reads no foreign file. It is slow where the holes must be filled, as on NTFS.
  if (job != "create") kvtrie::set_watchdog(kTimeLimit);
  // The user's value would override `file_access`, and the parent may hold a file's lock.
  static std::string no_locks = "HDF5_USE_FILE_LOCKING=FALSE";
  putenv(no_locks.data());
  H5PLset_loading_state(0);
  if (job != "describe" && job != "decode" && job != "create") return 2;
  const Json request = Json::parse(std::cin);
  const Json answer = job == "create"   ? create(request, argv[2])
                      : job == "decode" ? decode(request, argv[2], argv[3])
                                        : describe(argv[2]);
  std::cout << answer.dump(-1, ' ', false, Json::error_handler_t::replace) << std::flush;
  return 0;
} catch (const std::exception&) {
  return 1;
}
