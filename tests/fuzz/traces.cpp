#include "tests/fuzz/traces.h"

#include <google/protobuf/text_format.h>

#include <map>

#include "formats/trace/discarded.h"
#include "formats/trace/reader.h"
#include "formats/trace/record_head.h"
#include "formats/trace/values.h"
#include "tests/fuzz/target.h"

namespace rankscope::fuzz {
namespace {

template <typename Message>
Message parsed(const std::string& text) {
  Message message;
  require(google::protobuf::TextFormat::ParseFromString(text, &message), "a seed fits the schema");
  return message;
}

}  // namespace

trace::Header sample_header() {
  static const auto header = parsed<trace::Header>(R"(
    run_id: "run" process_id: 7 rank: 1 world_size: 2 groups { name: "dp" ranks: [0, 1] }
    config { key: "seed" integer: 3 }
    discarded { first_step: 5 last_step: 6 streams { stream: 3 begin: 8 end: 16 } })");
  return header;
}

std::vector<trace::Record> sample_records() {
  const auto chunk = parsed<trace::Chunk>(R"(
    records { id: 1 step: 1 site: "mlp" scope_begin { name: "linear" inputs: 2 } }
    records { id: 2 step: 1 tensor { dtype: DTYPE_BF16 value_bytes: 8 placement { axes { size: 4 } }
                                     fingerprint { count: 4 sketch: [1, 2] } } }
    records { id: 2 step: 1 values { offset: 4 planes: 2 data: "abcd" } }
    records { id: 2 step: 1 values { data: "efgh" } }
    records { id: 3 step: 2 collective { group: "dp" send_splits: [1, 2] } }
    records { step: 2 anomalies: 8 death { signal: 11 frames { function: "main" } } }
    records { step: -1 lost_records { stream: 1 count: 2 } })");
  return {chunk.records().begin(), chunk.records().end()};
}

bool read_trace(const std::filesystem::path& folder) {
  const trace::Reader reader(folder);
  for (size_t process = 0; process < reader.processes().size(); ++process) {
    trace::discarded_steps(reader.processes()[process]);
    std::map<uint64_t, trace::TensorValues> tensors;
    reader.read(process, {}, [&](const trace::Record& record, uint32_t) {
      if (record.has_tensor()) {
        tensors.try_emplace(record.id(), record.tensor().dtype(), record.tensor().value_bytes());
      }
      const auto tensor = tensors.find(record.id());
      if (record.has_values() && tensor != tensors.end()) tensor->second.add(record.values());
    });
    for (const auto& [id, values] : tensors) {
      require(values.as_doubles().size() == values.size(), "every element converts");
    }
    for (size_t chunk = 0; chunk < reader.processes()[process].chunks.size(); ++chunk) {
      reader.read_encoded(process, {&chunk, 1}, [](trace::ByteSpan record, uint32_t) {
        const trace::RecordHead head(record);
        return !head.malformed && trace::find_field(head.body, 1).bytes.size() <= record.size();
      });
    }
  }
  const size_t found_by_reading = reader.damage().size();
  reader.verify();
  require(reader.damage().size() == found_by_reading, "reading reports all that verifying does");
  return found_by_reading == 0;
}

}  // namespace rankscope::fuzz
