#include "viewer/report/dump.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <iterator>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "formats/base/input_error.h"
#include "formats/base/selection.h"
#include "formats/trace/values.h"
#include "viewer/report/json.h"

namespace rankscope::report {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using trace::Record;

const google::protobuf::OneofDescriptor& bodies() {
  return *Record::descriptor()->FindOneofByName("body");
}

// Builds one line. Protobuf's own printer is not used because it quotes 64-bit integers, leaves out
// zeros such as step 0, and differs between versions.
class Line {
 public:
  void key(std::string_view name) {
    fmt::format_to(std::back_inserter(text_), "{}\"{}\":", text_.back() == '{' ? "" : ",", name);
  }

  template <typename Number>
  void number(Number value) {
    if constexpr (std::is_floating_point_v<Number>) {
      if (!std::isfinite(value))
        return string(std::isnan(value) ? "nan" : value > 0 ? "inf" : "-inf");
    }
    fmt::format_to(std::back_inserter(text_), "{}", value);
  }

  void string(std::string_view value) {
    text_ += Json(value).dump(-1, ' ', true, Json::error_handler_t::replace);
  }

  template <typename Element>
  void list(int size, const Element& element) {
    text_ += '[';
    for (int i = 0; i < size; ++i) {
      if (i > 0) text_ += ',';
      element(i);
    }
    text_ += ']';
  }

  void fields(const Message& message) {
    const auto& reflection = *message.GetReflection();
    for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
      const FieldDescriptor* field = message.GetDescriptor()->field(i);
      const bool absent = field->is_repeated()
                              ? reflection.FieldSize(message, field) == 0
                              : field->has_presence() && !reflection.HasField(message, field);
      if (absent || field->type() == FieldDescriptor::TYPE_BYTES) continue;
      key(field->name());
      if (field->is_repeated()) {
        list(reflection.FieldSize(message, field),
             [&](int index) { value(message, field, index); });
      } else {
        value(message, field, -1);
      }
    }
  }

  std::string finish() { return std::move(text_) + "}\n"; }

 private:
  // A negative index reads a field that is not repeated.
  void value(const Message& m, const FieldDescriptor* f, int i) {
    const auto& r = *m.GetReflection();
    switch (f->cpp_type()) {
      case FieldDescriptor::CPPTYPE_INT32:
        return number(i < 0 ? r.GetInt32(m, f) : r.GetRepeatedInt32(m, f, i));
      case FieldDescriptor::CPPTYPE_INT64:
        return number(i < 0 ? r.GetInt64(m, f) : r.GetRepeatedInt64(m, f, i));
      case FieldDescriptor::CPPTYPE_UINT32:
        return number(i < 0 ? r.GetUInt32(m, f) : r.GetRepeatedUInt32(m, f, i));
      case FieldDescriptor::CPPTYPE_UINT64: {
        const uint64_t bits = i < 0 ? r.GetUInt64(m, f) : r.GetRepeatedUInt64(m, f, i);
        // Hashes would lose digits in readers that hold numbers as doubles.
        return f->type() == FieldDescriptor::TYPE_FIXED64 ? string(fmt::format("{:016x}", bits))
                                                          : number(bits);
      }
      case FieldDescriptor::CPPTYPE_DOUBLE:
        return number(i < 0 ? r.GetDouble(m, f) : r.GetRepeatedDouble(m, f, i));
      case FieldDescriptor::CPPTYPE_FLOAT:
        return number(i < 0 ? r.GetFloat(m, f) : r.GetRepeatedFloat(m, f, i));
      case FieldDescriptor::CPPTYPE_BOOL:
        return number(i < 0 ? r.GetBool(m, f) : r.GetRepeatedBool(m, f, i));
      case FieldDescriptor::CPPTYPE_ENUM: {
        const int code = i < 0 ? r.GetEnumValue(m, f) : r.GetRepeatedEnumValue(m, f, i);
        const auto* known = f->enum_type()->FindValueByNumber(code);
        return known != nullptr ? string(known->name()) : number(code);
      }
      case FieldDescriptor::CPPTYPE_STRING:
        return string(i < 0 ? r.GetString(m, f) : r.GetRepeatedString(m, f, i));
      case FieldDescriptor::CPPTYPE_MESSAGE:
        text_ += '{';
        fields(i < 0 ? r.GetMessage(m, f) : r.GetRepeatedMessage(m, f, i));
        text_ += '}';
        return;
    }
  }

  std::string text_ = "{";
};

void add_elements(Line& line, trace::Values fragment, trace::DType dtype) {
  trace::TensorValues values(dtype, fragment.data().size());
  fragment.set_offset(0);
  if (!values.add(fragment) || !values.complete()) return;
  line.key("elements");
  const auto write = [&](const auto& elements) {
    line.list(static_cast<int>(elements.size()), [&](int i) { line.number(elements[i]); });
  };
  if (trace::is_integer(dtype)) {
    write(values.as_integers());
  } else {
    write(values.as_doubles());
  }
}

void check_kind(const std::string& kind) {
  std::vector<std::string> kinds;
  for (int i = 0; i < bodies().field_count(); ++i) kinds.emplace_back(bodies().field(i)->name());
  if (!kind.empty() && std::ranges::find(kinds, kind) == kinds.end()) {
    throw InputError(fmt::format("there is no record type \"{}\"; the types are {}", kind,
                                 fmt::join(kinds, ", ")));
  }
}

}  // namespace

void dump(const trace::Reader& trace, const DumpFilter& filter, std::FILE* out) {
  check_kind(filter.kind);
  const auto in_step = [&](const trace::ChunkSummary& chunk) {
    return !filter.step || *filter.step < 0 ||
           (chunk.first_step() <= *filter.step && *filter.step <= chunk.last_step());
  };
  for (size_t index = 0; index < trace.processes().size(); ++index) {
    const trace::Header& header = trace.processes()[index].header;
    if (filter.rank && *filter.rank != header.rank()) continue;
    // Fragments name neither their site nor their dtype.
    std::unordered_map<uint64_t, std::pair<std::string, trace::DType>> owners;
    trace.read(index, in_step, [&](Record& record, uint32_t stream) {
      const trace::Tensor& tensor = record.tensor();
      if (tensor.value_bytes() > 0 || tensor.pending())
        owners[record.id()] = {record.site(), tensor.dtype()};
      const auto owner = record.has_values() ? owners.find(record.id()) : owners.end();
      if (owner != owners.end()) record.set_site(owner->second.first);
      const FieldDescriptor* body =
          Record::GetReflection()->GetOneofFieldDescriptor(record, &bodies());
      const std::string type = body == nullptr ? "unknown" : std::string(body->name());
      if ((filter.step && *filter.step != record.step()) ||
          (!filter.kind.empty() && filter.kind != type) ||
          (!filter.site.empty() && !matches_pattern(filter.site.c_str(), record.site().c_str()))) {
        return;
      }
      Line line;
      for (const auto& [name, value] :
           {std::pair{"rank", header.rank()}, {"attempt", header.attempt()}, {"stream", stream}}) {
        line.key(name);
        line.number(value);
      }
      line.key("type");
      line.string(type);
      line.fields(record);
      if (owner != owners.end()) add_elements(line, record.values(), owner->second.second);
      const std::string text = line.finish();
      std::fwrite(text.data(), 1, text.size(), out);
    });
  }
}

}  // namespace rankscope::report
