// Marks traces that no recorder wrote, since they show less than a recorded one.
#pragma once

#include <string_view>

#include "formats/trace/trace.pb.h"

namespace rankscope::trace {

// The key, in `Header.libraries`, and its values.
inline constexpr std::string_view origin_key = "converted_from";
inline constexpr std::string_view profiler_origin = "pytorch-profiler";
inline constexpr std::string_view flight_recorder_origin = "flight-recorder";

// Only in a bundle's `Header.libraries`: what explain said of the whole trace.
inline constexpr std::string_view bundle_key = "bundled_verdict";

// From a Flight Recorder dump: a metric whose site is a group, with the sequence number of the last
// collective that the rank called there.
inline constexpr std::string_view last_called_metric = "last_called";

// Empty if the header has no such library.
inline std::string_view library_text(const Header& header, std::string_view key) {
  for (const Attribute& library : header.libraries()) {
    if (library.key() == key) return library.text();
  }
  return {};
}

// Empty for a recorded trace.
inline std::string_view origin_of(const Header& header) { return library_text(header, origin_key); }

inline void add_text(google::protobuf::RepeatedPtrField<Attribute>& attributes,
                     std::string_view key, std::string_view text) {
  Attribute& attribute = *attributes.Add();
  attribute.set_key(std::string(key));
  attribute.set_text(std::string(text));
}

}  // namespace rankscope::trace
