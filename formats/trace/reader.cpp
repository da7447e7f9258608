#include "formats/trace/reader.h"

#include <fmt/format.h>

#include <atomic>
#include <mutex>
#include <set>
#include <system_error>
#include <utility>

#include "formats/base/parallel.h"
#include "formats/trace/fields.h"
#include "formats/trace/index.h"
#include "formats/trace/segment_scanner.h"

namespace rankscope::trace {

std::optional<Bytes> ChunkLoader::load_stored(const ChunkSource& source) {
  try {
    if (!file_ || file_number_ != source.file) {
      file_ = File::open(index_->files[source.file]);
      file_number_ = source.file;
    }
    return read_stored(*file_, source.offset, source.frame());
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
                      index_->files[source.file].string(), source.recovered ? 0 : source.offset,
                      summary.record_count(), summary.record_count() == 1 ? "" : "s", steps)};
}

std::optional<Damage> ChunkLoader::visit(const ChunkSummary& summary, const ChunkSource& source,
                                         const RecordVisitor& visitor) {
  // One record at a time: a whole `Chunk` would take many times its size in memory.
  Record record;
  return visit_encoded(summary, source, [&](ByteSpan bytes, uint32_t stream) {
    if (!record.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) return false;
    visitor(record, stream);
    return true;
  });
}

std::optional<Damage> ChunkLoader::visit_encoded(const ChunkSummary& summary,
                                                 const ChunkSource& source,
                                                 const EncodedVisitor& visitor) {
  std::optional<Bytes> payload;
  if (!source.recovered) {
    if (const auto stored = load_stored(source)) payload = decompress(source.frame(), *stored);
    if (!payload) return describe(summary, source);
  }
  Decoder decoder(payload ? *payload : index_->recovered[source.offset]);
  uint64_t visited = 0;
  while (const auto found = decoder.next()) {
    const ByteSpan bytes = found->bytes;
    if (found->number == field::chunk::records && bytes.size() <= max_record_bytes &&
        visitor(bytes, summary.stream())) {
      ++visited;
    }
  }
  if (decoder.failed() || visited != summary.record_count()) return describe(summary, source);
  return std::nullopt;
}

std::optional<Damage> ChunkLoader::verify(const ChunkSummary& summary, const ChunkSource& source) {
  if (source.recovered || load_stored(source)) return std::nullopt;
  return describe(summary, source);
}

struct Reader::State {
  explicit State(std::filesystem::path path) : folder(std::move(path)), index(build_index(folder)) {
    for (Damage& found : index.damage) note(std::move(found));
    index.damage.clear();
    for (const Process& process : index.processes) was_read.emplace_back(process.chunks.size());
  }

  // A chunk may be read many times, and is reported once.
  void note(std::optional<Damage> found) {
    if (!found) return;
    const std::scoped_lock lock(mutex);
    if (reported.insert(found->message).second) damage.push_back(std::move(*found));
  }

  std::filesystem::path folder;
  Index index;
  // By process and chunk. Reading verifies, so these need not come from the disk again.
  std::vector<std::vector<std::atomic<bool>>> was_read;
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
  ChunkLoader loader(index);
  for (size_t chunk = 0; chunk < chunks.size(); ++chunk) {
    if (filter && !filter(chunks[chunk])) continue;
    state_->note(loader.visit(chunks[chunk], index.sources[process][chunk], visit));
    state_->was_read[process][chunk] = true;
  }
}

void Reader::read_encoded(size_t process, std::span<const size_t> chunks,
                          const EncodedVisitor& visit) const {
  const Index& index = state_->index;
  ChunkLoader loader(index);
  for (const size_t chunk : chunks) {
    const ChunkSummary& summary = index.processes.at(process).chunks.at(chunk);
    state_->note(loader.visit_encoded(summary, index.sources[process][chunk], visit));
    state_->was_read[process][chunk] = true;
  }
}

std::vector<Damage> Reader::damage() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->damage;
}

bool Reader::has_damage() const {
  const std::scoped_lock lock(state_->mutex);
  return !state_->damage.empty();
}

void Reader::verify(const std::function<bool()>& go_on) const {
  const Index& index = state_->index;
  // Noted afterwards, so that the order does not depend on the threads.
  std::vector<std::vector<Damage>> found(index.processes.size());
  parallel_for(found.size(), [&](size_t process) {
    ChunkLoader loader(index);
    const std::vector<ChunkSummary>& chunks = index.processes[process].chunks;
    for (size_t chunk = 0; chunk < chunks.size() && (!go_on || go_on()); ++chunk) {
      if (state_->was_read[process][chunk].exchange(true)) continue;
      if (auto damage = loader.verify(chunks[chunk], index.sources[process][chunk])) {
        found[process].push_back(std::move(*damage));
      }
    }
  });
  for (std::vector<Damage>& list : found) {
    for (Damage& damage : list) state_->note(std::move(damage));
  }
}

uint64_t Reader::bytes_on_disk() const { return state_->index.bytes_on_disk; }

}  // namespace rankscope::trace
