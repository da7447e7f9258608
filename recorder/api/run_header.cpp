#include "recorder/api/run_header.h"

#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>

#include "formats/trace/chunk.h"
#include "kernels/fingerprint/fingerprint.h"
#include "recorder/process/environment.h"
#include "recorder/storage/records.h"

namespace rankscope::recorder {
namespace {

namespace f = field::header;

// By RANKSCOPE_SECTION_*.
constexpr std::array section_fields = {f::config, f::layout, f::coordinates, f::libraries,
                                       f::hardware};

// Leaves room for the fields that the caller does not describe.
constexpr size_t max_described_bytes = trace::max_record_bytes - (size_t{1} << 20);

trace::Bytes encode_attribute(uint32_t number, const RankscopeAttribute& attribute) {
  return trace::encode_to_bytes([&](Encoder& out) { put_attribute(out, number, attribute); });
}

trace::Bytes encode_text(uint32_t number, const std::string& key, const std::string& text) {
  return encode_attribute(number,
                          {.type = RANKSCOPE_VALUE_TEXT, .key = key.c_str(), .text = text.c_str()});
}

template <typename Entries>
auto find_key(Entries& entries, std::string_view key) {
  return std::ranges::find_if(entries, [key](const auto& entry) { return entry.first == key; });
}

template <typename Entries>
void set_entry(Entries& entries, std::string_view key, trace::Bytes encoded) {
  if (const auto found = find_key(entries, key); found != entries.end()) {
    found->second = std::move(encoded);
  } else {
    entries.emplace_back(key, std::move(encoded));
  }
}

std::string host_name() {
  utsname system{};
  return uname(&system) == 0 ? system.nodename : "";
}

void put_sketch_parameters(Encoder& out) {
  out.nested(f::sketch, [&] {
    namespace sketch = field::sketch_parameters;
    out.number(sketch::version, kernels::sketch_version);
    out.fixed64(sketch::seed, kernels::sketch_seed);
    out.number(sketch::width, kernels::sketch_width);
    out.number(sketch::sample_bands, kernels::sample_bands);
    out.number(sketch::position_bands, kernels::position_bands);
    out.number(sketch::column_bands, kernels::column_bands);
  });
}

void put_settings(Encoder& out, const Settings& settings) {
  out.number(f::format_minor, trace::format_minor);
  out.text(f::writer_version, RANKSCOPE_VERSION);
  out.text(f::run_id, settings.run_id);
  out.fixed64(f::process_id, settings.identity.process_id);
  out.number(f::rank, settings.identity.rank);
  out.number(f::world_size, settings.world_size);
  out.number(f::attempt, settings.identity.attempt);
  out.number(f::max_bytes, settings.max_bytes);
  out.enumerator(f::level, settings.level);
  out.enumerator(f::recorded_by, settings.recorded_by);
  out.nested(f::filters, [&] {
    out.text(field::filters::steps, settings.steps_text);
    out.text(field::filters::sites, settings.sites_text);
    out.text(field::filters::ranks, settings.ranks_text);
  });
}

}  // namespace

RunHeader::RunHeader(const Settings& settings)
    : settings_(settings),
      host_(host_name()),
      pid_(static_cast<uint32_t>(getpid())),
      start_time_ns_(now_ns()),
      start_unix_ns_(now_ns(CLOCK_REALTIME)) {
  for (const auto& [name, value] : allowed_environment()) {
    environment_.emplace_back(name, encode_text(f::environment, name, value));
  }
}

void RunHeader::check_room(size_t more) const {
  for (const Entries& section : sections_) {
    for (const auto& entry : section) more += entry.second.size();
  }
  for (const auto& entry : groups_) more += entry.second.size();
  for (const auto& entry : omissions_) more += entry.second.size();
  require(more <= max_described_bytes, "the run header would grow past 15 MiB");
}

void RunHeader::describe(int32_t section, GivenArray<RankscopeAttribute> attributes) {
  const auto index = static_cast<size_t>(section);
  require(index < sections_.size(), "section " + std::to_string(section) + " is unknown");
  Entries added;
  size_t bytes = 0;
  for (size_t i = 0; i < attributes.size(); ++i) {
    const RankscopeAttribute attribute = attributes[i];
    require(!Encoder::view(attribute.key).empty(),
            "attribute " + std::to_string(i) + " has no key, or no struct_size");
    added.emplace_back(attribute.key, encode_attribute(section_fields[index], attribute));
    bytes += added.back().second.size();
  }
  check_room(bytes);
  for (auto& [key, encoded] : added) set_entry(sections_[index], key, std::move(encoded));
}

void RunHeader::declare_group(const char* name, std::span<const int32_t> ranks) {
  const std::string key(Encoder::view(name));
  require(!key.empty() && key.find(',') == std::string::npos,
          "a group needs a name without commas: \"" + key + '"');
  for (const int32_t rank : ranks) {
    if (static_cast<uint32_t>(rank) < settings_.world_size) continue;
    throw Failure(RANKSCOPE_ERROR_ARGUMENT, "group " + key + " has rank " + std::to_string(rank) +
                                                ", outside a world of " +
                                                std::to_string(settings_.world_size));
  }
  trace::Bytes encoded = trace::encode_to_bytes([&](Encoder& out) {
    out.nested(f::groups, [&] {
      out.text(field::group::name, key);
      out.nested(field::group::ranks, [&] {
        for (const int32_t rank : ranks) out.varint(static_cast<uint32_t>(rank));
      });
    });
  });
  check_room(encoded.size());
  set_entry(groups_, key, std::move(encoded));
}

void RunHeader::omit(const char* what, const char* why) {
  require(!Encoder::view(what).empty(), "an omission needs to say what is left out");
  trace::Bytes encoded = trace::encode_to_bytes([&](Encoder& out) {
    out.nested(f::omissions, [&] {
      out.text(field::omission::what, what);
      out.text(field::omission::why, why);
    });
  });
  check_room(encoded.size());
  set_entry(omissions_, what, std::move(encoded));
}

trace::Bytes RunHeader::next_revision() {
  Entries& libraries = sections_[RANKSCOPE_SECTION_LIBRARIES];
  for (const auto& [name, version] : loaded_libraries()) {
    // What the job says of a library is better than a file name.
    if (find_key(libraries, name) != libraries.end()) continue;
    libraries.emplace_back(name, encode_text(f::libraries, name, version));
  }

  ++revision_;
  trace::Bytes header = trace::encode_to_bytes([&](Encoder& out) {
    out.number(f::revision, revision_);
    put_settings(out, settings_);
    put_sketch_parameters(out);
    out.text(f::host, host_);
    out.number(f::pid, pid_);
    out.number(f::start_time_ns, start_time_ns_);
    out.number(f::start_unix_ns, start_unix_ns_);
  });
  const auto append = [&](const Entries& entries) {
    for (const auto& entry : entries) {
      header.insert(header.end(), entry.second.begin(), entry.second.end());
    }
  };
  append(groups_);
  append(omissions_);
  append(environment_);
  std::ranges::for_each(sections_, append);

  const Envelope envelope;
  return trace::encode_to_bytes([&](Encoder& out) {
    put_envelope(out, envelope);
    if (uint8_t* target = out.delimited(field::record::header, header.size())) {
      std::ranges::copy(header, target);
    }
  });
}

}  // namespace rankscope::recorder
