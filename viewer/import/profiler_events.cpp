#include "viewer/import/profiler_events.h"

#include <simdjson.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "formats/base/input_error.h"
#include "formats/base/mapped_file.h"
#include "formats/trace/chunk.h"
#include "viewer/import/json_scanner.h"
#include "viewer/import/torch_names.h"

namespace rankscope::imports {
namespace {

using simdjson::SUCCESS;
using Element = simdjson::simdjson_result<simdjson::dom::element>;
using Type = ProfilerEvent::Type;

constexpr size_t most_name_bytes = 4096;
constexpr size_t most_names_bytes = size_t{256} << 20;
constexpr size_t most_steps = size_t{1} << 20;
constexpr uint32_t most_threads = 998;
// About the year 2065, so that sums of two times fit 64 bits.
constexpr double most_microseconds = 3e15;

template <typename Value>
Value get(Element element, Value otherwise = {}) {
  Value value{};
  if (element.get(value) == SUCCESS) return value;
  // A tool that rewrote the file may have turned 7 into 7.0.
  if constexpr (std::is_integral_v<Value>) {
    const auto real = get<double>(element, -1);
    if (real >= 0 && real < 0x1p63) return static_cast<Value>(real);
  }
  return otherwise;
}

std::string_view text_of(Element element) { return get<std::string_view>(element); }

template <typename Visit>
void for_each(Element element, const Visit& visit) {
  simdjson::dom::array array;
  if (element.get(array) != SUCCESS) return;
  for (simdjson::dom::element item : array) visit(Element(simdjson::dom::element(item)));
}

// Multiplying a Unix time as a double would cost its nanoseconds.
std::optional<int64_t> nanoseconds_of(Element microseconds) {
  const auto value = get<double>(microseconds, -1);
  if (value < 0 || value > most_microseconds) return std::nullopt;
  const double whole = std::floor(value);
  return static_cast<int64_t>(whole) * 1000 + std::llround((value - whole) * 1000);
}

std::array<int32_t, 3> dimensions_of(Element list) {
  std::array<int32_t, 3> sizes{};
  for (size_t i = 0; i < sizes.size(); ++i) sizes[i] = get<int64_t>(list.at(i));
  return sizes;
}

std::optional<Type> type_of(std::string_view category, std::string_view name) {
  // Each with its spelling before PyTorch 1.12.
  if (category == "cpu_op" || category == "Operator") return Type::op;
  if (category == "kernel" || category == "Kernel") return Type::kernel;
  if (category == "cuda_runtime" || category == "cuda_driver" || category == "Runtime")
    return Type::runtime;
  if (category == "gpu_memcpy" || category == "gpu_memset" || category == "Memcpy" ||
      category == "Memset")
    return Type::copy;
  if (category == "user_annotation" ||
      (category == "python_function" && name.starts_with("nn.Module: ")))
    return Type::annotation;
  return std::nullopt;
}

class FileReader {
 public:
  FileReader(const std::filesystem::path& path,
             const std::function<void(const ProfilerEvent&)>& visit)
      : path_(path), scanner_(path), visit_(visit) {}

  ProfilerFile read() && {
    file_.cut_short = !scanner_.take('{') || !read_members();
    return std::move(file_);
  }

 private:
  // These two return false if the file ends too soon.
  bool read_members() {
    while (!scanner_.take('}') && (visit_ || !file_.rank)) {
      const std::string* text = scanner_.value();
      if (text == nullptr) return false;
      const std::string key = *text;
      if (!scanner_.take(':')) return false;
      if (key == "\"traceEvents\"" && scanner_.take('[')) {
        if (!read_events()) return false;
      } else {
        if (text = scanner_.value(); text == nullptr) return false;
        read_member(key, parser_.parse(*text));
      }
      scanner_.take(',');
    }
    return true;
  }

  bool read_events() {
    while (!scanner_.take(']')) {
      const std::string* text = scanner_.value();
      if (text == nullptr) return false;
      if (visit_ && !read_event(parser_.parse(*text))) ++file_.broken_events;
      while (scanner_.take(',')) continue;
    }
    return true;
  }

  void read_member(std::string_view key, Element value) {
    if (key == "\"host_name\"") file_.host = cut_name(text_of(value), most_name_bytes);
    if (key == "\"baseTimeNanoseconds\"")
      file_.base_ns = std::clamp<int64_t>(get<int64_t>(value), 0, 1000 * most_microseconds);
    if (key == "\"deviceProperties\"") {
      for_each(value, [&](Element device) {
        file_.device_names[get<int64_t>(device["id"])] = cut_name(text_of(device["name"]));
      });
    }
    if (key != "\"distributedInfo\"") return;
    const auto rank = get<int64_t>(value["rank"], -1);
    const auto world_size = get<int64_t>(value["world_size"]);
    if (rank >= trace::max_world_size || world_size > trace::max_world_size)
      text::refuse(path_, "it claims more than the limit of 1,048,576 ranks");
    if (rank >= 0) file_.rank = rank;
    file_.world_size = std::max(world_size, rank + 1);
    file_.nccl_version = cut_name(text_of(value["nccl_version"]));
    for_each(value["pg_config"], [&](Element group) {
      auto& ranks = file_.groups[group_label(text_of(group["pg_name"]), text_of(group["pg_desc"]))];
      ranks.clear();
      for_each(group["ranks"], [&](Element member) { ranks.push_back(get<uint64_t>(member)); });
      // The list of the whole world may be left empty.
      if (ranks.empty() && get<int64_t>(group["pg_size"]) == world_size) {
        for (uint32_t member = 0; member < file_.world_size; ++member) ranks.push_back(member);
      }
      members_.add(ranks.size());
    });
    if (file_.groups.size() == 1 && get<int64_t>(value["pg_count"], 1) == 1)
      file_.only_group = file_.groups.begin()->first;
  }

  uint32_t thread_of(Element id) {
    const uint64_t key = id.is_string() ? std::hash<std::string_view>()(text_of(id))
                                        : static_cast<uint64_t>(get<int64_t>(id));
    const auto known = threads_.find(key);
    if (known != threads_.end()) return known->second;
    if (threads_.size() == most_threads) return most_threads;
    return threads_.emplace(key, threads_.size() + 1).first->second;
  }

  void read_transfer(Element args, std::string_view name, Transfer& transfer) {
    if (name.starts_with("gloo:") || name.starts_with("nccl:")) {
      // Shapes are all that these have, and only if they were recorded.
      transfer.name = file_.names.number_of(name);
      transfer.dtype = dtype_named(text_of(args["Input type"].at(0)));
      if (args["Input Dims"].at(0).is_array()) transfer.send_count = 1;
      for_each(args["Input Dims"].at(0),
               [&](Element size) { transfer.send_count *= get<uint64_t>(size); });
      return;
    }
    const std::string_view collective = text_of(args["Collective name"]);
    if (collective.empty()) return;
    transfer = {.name = file_.names.number_of(collective),
                .dtype = dtype_named(text_of(args["dtype"])),
                .peer = static_cast<int32_t>(
                    get<int64_t>(args["Dst Rank"], get<int64_t>(args["Src Rank"], -1))),
                .sequence = get<int64_t>(args["Seq"], -1),
                .send_count = get<uint64_t>(args["In msg nelems"]),
                .receive_count = get<uint64_t>(args["Out msg nelems"])};
    const std::string_view group = text_of(args["Process Group Name"]);
    if (group.empty()) return;
    const std::string label = group_label(group, text_of(args["Process Group Description"]));
    transfer.group = file_.names.number_of(label);
    if (auto& ranks = file_.groups[label]; ranks.empty()) {
      ranks = parse_ranks(text_of(args["Process Group Ranks"]));
      members_.add(ranks.size());
    }
  }

  void read_device_work(Element args, ProfilerEvent& event) {
    event.device_begin = event.begin;
    event.device_end = event.end;
    event.device = static_cast<int32_t>(get<uint64_t>(args["device"]));
    event.stream = get<uint64_t>(args["stream"]);
    event.grid = dimensions_of(args["grid"]);
    event.block = dimensions_of(args["block"]);
    event.registers = get<uint64_t>(args["registers per thread"]);
    event.bytes = get<uint64_t>(args[event.type == Type::kernel ? "shared memory" : "bytes"]);
    if (!file_.device) file_.device = event.device;
  }

  // Returns false for one that makes no sense.
  bool read_event(Element json) {
    if (!json.is_object()) return false;
    const std::string_view name = text_of(json["name"]);
    const bool memory = name == "[memory]";
    const auto type = memory ? Type::memory : type_of(text_of(json["cat"]), name);
    if (!type || (!memory && text_of(json["ph"]) != "X")) return true;
    const auto begin = nanoseconds_of(json["ts"]);
    const auto length = memory ? 0 : nanoseconds_of(json["dur"]);
    if (!begin || !length) return false;
    Element args = json["args"];
    ProfilerEvent event{.type = *type,
                        .begin = *begin,
                        .end = *begin + *length,
                        .correlation = get<uint64_t>(args["correlation"]),
                        .order = file_.events++};
    file_.first_ns = std::min(file_.first_ns, event.begin);
    file_.last_ns = std::max(file_.last_ns, event.end);
    if (event.on_device()) {
      read_device_work(args, event);
    } else {
      event.thread = thread_of(json["tid"]);
    }
    constexpr std::string_view step_prefix = "ProfilerStep#";
    if (uint32_t number = 0;
        name.starts_with(step_prefix) && !event.on_device() &&
        std::from_chars(name.begin() + step_prefix.size(), name.end(), number).ec == std::errc()) {
      if (file_.steps.size() == most_steps)
        text::refuse(path_, "it marks more than the limit of 1,048,576 steps");
      file_.steps.push_back({number, event.begin, event.end, event.thread});
      return true;
    }
    event.name = file_.names.number_of(name);
    if (memory) {
      event.bytes = get<uint64_t>(args["Total Allocated"]);
      event.device = get<int64_t>(args["Device Type"]) == 0 ? -1 : 0;
    } else if (event.type != Type::runtime) {
      read_transfer(args, name, event.transfer);
    }
    if (event.type == Type::op) {
      event.records_gradient = args["Sequence number"].error() == SUCCESS;
      if (simdjson::dom::element shapes; args["Input Dims"].get(shapes) == SUCCESS)
        event.shapes = file_.names.number_of(simdjson::minify(shapes));
    }
    visit_(event);
    return true;
  }

  const std::filesystem::path& path_;
  JsonScanner scanner_;
  const std::function<void(const ProfilerEvent&)>& visit_;
  simdjson::dom::parser parser_;
  std::unordered_map<uint64_t, uint32_t> threads_;
  MemberCount members_;
  ProfilerFile file_;
};

}  // namespace

uint32_t StringTable::number_of(std::string_view text) {
  text = text.substr(0, most_name_bytes);
  // Protobuf refuses a string that ends inside a character.
  if (text.size() == most_name_bytes) {
    while (!text.empty() && (text.back() & 0x80) != 0) text.remove_suffix(1);
  }
  if (const auto known = numbers_.find(text); known != numbers_.end()) return known->second;
  bytes_ += text.size() + 100;
  if (bytes_ > most_names_bytes)
    throw InputError("the profiler trace's distinct names take more than the limit of 256 MiB");
  const std::string& kept = texts_.emplace_back(text);
  return numbers_[kept] = texts_.size() - 1;
}

ProfilerFile read_profiler_file(const std::filesystem::path& path,
                                const std::function<void(const ProfilerEvent&)>& visit) {
  return FileReader(path, visit).read();
}

}  // namespace rankscope::imports
