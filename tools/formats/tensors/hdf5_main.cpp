// kvtrie-hdf5: the only code that includes HDF5. hdf5_file.cpp runs it, and reads JSON from it.
//
//   describe         where the datasets of the file on standard input lie
//   create FOLDER    the frame of a file with the datasets that standard input asks for
//
// It ends after one job, so it closes few handles.

#include <hdf5.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>

namespace {

using Json = nlohmann::json;

constexpr unsigned kMostSeconds = 20;
constexpr rlim_t kMostMemoryBytes = rlim_t{2} << 30;
constexpr size_t kMostDatasets = size_t{1} << 15;

template <class Result>
Result checked(Result result) {
  if (result < 0) throw std::runtime_error("HDF5 failed");
  return result;
}

// By their names in safetensors.
const std::map<std::string, hid_t>& types() {
  static const std::map<std::string, hid_t> kTypes{
      {"F32", H5T_IEEE_F32LE}, {"F16", H5T_IEEE_F16LE}, {"BF16", H5T_FLOAT_BFLOAT16LE},
      {"F64", H5T_IEEE_F64LE}, {"I16", H5T_STD_I16LE},  {"I32", H5T_STD_I32LE},
      {"I64", H5T_STD_I64LE},  {"U8", H5T_STD_U8LE},    {"U16", H5T_STD_U16LE},
      {"U32", H5T_STD_U32LE},  {"U64", H5T_STD_U64LE}};
  return kTypes;
}

hid_t without_locks() {
  const hid_t access = checked(H5Pcreate(H5P_FILE_ACCESS));
  checked(H5Pset_file_locking(access, false, true));
  return access;
}

// Null unless its bytes lie in this file as they are.
Json describe_dataset(hid_t dataset) {
  const hid_t creation = checked(H5Dget_create_plist(dataset));
  if (H5Pget_layout(creation) != H5D_CONTIGUOUS || H5Pget_external_count(creation) != 0) return {};
  const hid_t type = checked(H5Dget_type(dataset));
  const auto known = std::ranges::find_if(
      types(), [&](const auto& pair) { return H5Tequal(type, pair.second) > 0; });
  const haddr_t offset = H5Dget_offset(dataset);
  if (known == types().end() || offset == HADDR_UNDEF) return {};
  const hid_t space = checked(H5Dget_space(dataset));
  std::vector<hsize_t> shape(static_cast<size_t>(checked(H5Sget_simple_extent_ndims(space))));
  checked(H5Sget_simple_extent_dims(space, shape.data(), nullptr));
  return {{"dtype", known->first},
          {"shape", shape},
          {"offset", offset},
          {"size", H5Dget_storage_size(dataset)}};
}

// Soft and external links are never followed.
Json describe() {
  const hid_t file = checked(H5Fopen("/proc/self/fd/0", H5F_ACC_RDONLY, without_locks()));
  std::vector<std::string> paths;
  const auto visit = [](hid_t, const char* path, const H5O_info2_t* info, void* list) -> herr_t {
    auto& found = *static_cast<std::vector<std::string>*>(list);
    if (info->type == H5O_TYPE_DATASET) found.emplace_back(path);
    return found.size() > kMostDatasets ? -1 : 0;
  };
  checked(H5Ovisit3(file, H5_INDEX_NAME, H5_ITER_NATIVE, visit, &paths, H5O_INFO_BASIC));
  Json datasets = Json::object();
  for (std::string& path : paths) {
    const hid_t dataset = checked(H5Dopen2(file, path.c_str(), H5P_DEFAULT));
    std::ranges::replace(path, '/', '.');
    if (Json entry = describe_dataset(dataset); !entry.is_null()) datasets[path] = std::move(entry);
    H5Dclose(dataset);
  }
  return datasets;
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

Json create(const std::string& folder) {
  const Json wanted = Json::parse(std::cin);
  std::string path = folder + "/.kvtrie-XXXXXX";
  close(checked(mkstemp(path.data())));
  std::ifstream frame(path, std::ios::binary);
  const hid_t access = without_locks();
  // The oldest form, which every reader knows.
  checked(H5Pset_libver_bounds(access, H5F_LIBVER_EARLIEST, H5F_LIBVER_V18));
  const hid_t file = H5Fcreate(path.c_str(), H5F_ACC_TRUNC, H5P_DEFAULT, access);
  unlink(path.c_str());
  checked(file);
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
  const auto size = static_cast<uint64_t>(frame.seekg(0, std::ios::end).tellg());
  answer["size"] = size;
  holes[size] = 0;
  uint64_t next = 0;
  for (const auto [offset, length] : holes) {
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
  const std::vector<std::string> words(argv + 1, argv + argc);
  const rlimit memory{.rlim_cur = kMostMemoryBytes, .rlim_max = kMostMemoryBytes};
  const rlimit no_core{};
  setrlimit(RLIMIT_DATA, &memory);
  setrlimit(RLIMIT_CORE, &no_core);
  alarm(kMostSeconds);
  H5PLset_loading_state(0);
  const Json answer = words.at(0) == "create" ? create(words.at(1)) : describe();
  std::cout << answer.dump(-1, ' ', false, Json::error_handler_t::replace) << std::flush;
  return 0;
} catch (const std::exception&) {
  return 1;
}
