#include "formats/trace/reader.h"

#include <fmt/format.h>

#include <mutex>
#include <set>
#include <system_error>
#include <utility>

#include "formats/trace/fields.h"
#include "formats/trace/index.h"
#include "formats/trace/segment_scanner.h"

namespace rankscope::trace {

std::optional<Bytes> ChunkLoader::load_stored(const ChunkSource& source) {
  try {
    if (!file_ || file_number_ != source.file) {
      file_ = File::open((*files_)[source.file]);
      file_number_ = source.file;
    }
    return read_stored(*file_, source.offset, source.frame);
  } catch (const std::system_error&) {
    return std::nullopt;
  }
}

Damage ChunkLoader::describe(const ChunkSummary& summary, const ChunkSource& source) const {
  std::string steps;
  if (summary.first_step() >= 0) {
    steps = summary.first_step() == summary.last_step()
                ? fmt::format(", of step {}", summary.first_step())
                : fmt::format(", of steps {} to {}", summary.first_step(), summary.last_step());
  }
  return {summary.rank(),
          fmt::format("{}: the chunk at offset {} is unreadable ({} record{}{})",
                      (*files_)[source.file].string(), source.offset, summary.record_count(),
                      summary.record_count() == 1 ? "" : "s", steps)};
}

std::optional<Damage> ChunkLoader::visit(const ChunkSummary& summary, const ChunkSource& source,
                                         const RecordVisitor& visitor) {
  std::optional<Bytes> payload;
  if (source.recovered.empty()) {
    if (const auto stored = load_stored(source)) payload = decompress(source.frame, *stored);
    if (!payload) return describe(summary, source);
  }
  // One record at a time: a whole `Chunk` would take many times its size in memory.
  Decoder decoder(payload ? *payload : source.recovered);
  Record record;
  uint64_t visited = 0;
  while (const auto found = decoder.next()) {
    const ByteSpan bytes = found->bytes;
    if (found->number == field::chunk::records && bytes.size() <= max_record_bytes &&
        record.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
      ++visited;
      visitor(record, summary.stream());
    }
  }
  if (decoder.failed() || visited != summary.record_count()) return describe(summary, source);
  return std::nullopt;
}

std::optional<Damage> ChunkLoader::verify(const ChunkSummary& summary, const ChunkSource& source) {
  if (!source.recovered.empty() || load_stored(source)) return std::nullopt;
  return describe(summary, source);
}

struct Reader::State {
  explicit State(std::filesystem::path path) : folder(std::move(path)), index(build_index(folder)) {
    for (Damage& found : index.damage) note(std::move(found));
    index.damage.clear();
  }

  // A chunk may be read many times, and is reported once.
  void note(std::optional<Damage> found) {
    if (!found) return;
    const std::scoped_lock lock(mutex);
    if (reported.insert(found->message).second) damage.push_back(std::move(*found));
  }

  std::filesystem::path folder;
  Index index;
  std::mutex mutex;
  std::vector<Damage> damage;
  std::set<std::string> reported;
};

Reader::Reader(const std::filesystem::path& folder) : state_(std::make_unique<State>(folder)) {}
Reader::Reader(Reader&&) noexcept = default;
Reader& Reader::operator=(Reader&&) noexcept = default;
Reader::~Reader() = default;

const std::filesystem::path& Reader::folder() const { return state_->folder; }

std::span<const Process> Reader::processes() const { return state_->index.processes; }

void Reader::read(size_t process, const ChunkFilter& filter, const RecordVisitor& visit) const {
  const Index& index = state_->index;
  const std::vector<ChunkSummary>& chunks = index.processes.at(process).chunks;
  ChunkLoader loader(index.files);
  for (size_t chunk = 0; chunk < chunks.size(); ++chunk) {
    if (filter && !filter(chunks[chunk])) continue;
    state_->note(loader.visit(chunks[chunk], index.sources[process][chunk], visit));
  }
}

std::vector<Damage> Reader::damage() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->damage;
}

void Reader::verify() const {
  const Index& index = state_->index;
  ChunkLoader loader(index.files);
  for (size_t process = 0; process < index.processes.size(); ++process) {
    const std::vector<ChunkSummary>& chunks = index.processes[process].chunks;
    for (size_t chunk = 0; chunk < chunks.size(); ++chunk) {
      state_->note(loader.verify(chunks[chunk], index.sources[process][chunk]));
    }
  }
}

uint64_t Reader::bytes_on_disk() const { return state_->index.bytes_on_disk; }

}  // namespace rankscope::trace
