#include "formats/trace/index.h"

#include <fmt/format.h>
#include <malloc.h>

#include <algorithm>
#include <iterator>
#include <map>
#include <numeric>
#include <set>
#include <span>
#include <system_error>
#include <tuple>
#include <utility>

#include "formats/base/input_error.h"
#include "formats/base/parallel.h"
#include "formats/trace/discarded.h"
#include "formats/trace/folder.h"
#include "formats/trace/ring_format.h"
#include "formats/trace/ring_reader.h"
#include "formats/trace/segment_scanner.h"
#include "formats/trace/upgrade.h"

namespace rankscope::trace {
namespace {

namespace fs = std::filesystem;

struct Chunks {
  std::vector<ChunkSummary> summaries;
  std::vector<ChunkSource> sources;

  [[nodiscard]] size_t size() const { return summaries.size(); }
  void add(ChunkSummary summary, const ChunkSource& source) {
    summaries.push_back(std::move(summary));
    sources.push_back(source);
  }
};

// In the memory of the longer, which may hold a chunk for each of very many steps.
template <typename Element>
void join(std::vector<Element>& front, std::vector<Element> back) {
  const bool swapped = back.size() > front.size();
  if (swapped) front.swap(back);
  front.insert(swapped ? front.begin() : front.end(), std::move_iterator(back.begin()),
               std::move_iterator(back.end()));
}

struct StreamDraft {
  Chunks chunks;
  // The furthest position that a ring or the Close record says the stream reached.
  uint64_t promised_end = 0;

  [[nodiscard]] uint64_t end() const {
    return chunks.summaries.empty() ? 0 : chunks.summaries.back().stream_end();
  }
  void promise(uint64_t position) { promised_end = std::max(promised_end, position); }
};

struct ProcessDraft {
  Process process;
  std::map<uint32_t, StreamDraft> streams;
  std::map<std::pair<uint32_t, int>, uint64_t> lost;  // by stream and cause
  std::vector<Damage> torn_tails;
  std::set<uint32_t> rings;  // by stream
  uint64_t promised_rings = 0;
  bool closed_its_segments = false;

  void note_lost(uint32_t stream, int cause, uint64_t count) {
    uint64_t& total = lost[{stream, cause}];
    total = std::max(total, count);
  }
};

auto order_of(const Process& process) {
  const Header& header = process.header;
  return std::tuple(header.attempt(), header.rank(), header.start_unix_ns(), header.process_id());
}

// A segment that was copied under another name repeats positions.
void sort_and_drop_repeats(StreamDraft& stream) {
  const auto overlap = [](const ChunkSummary& first, const ChunkSummary& second) {
    return second.stream_begin() < first.stream_end();
  };
  if (std::ranges::adjacent_find(stream.chunks.summaries, overlap) == stream.chunks.summaries.end())
    return;
  Chunks all = std::exchange(stream.chunks, {});
  std::vector<size_t> order(all.size());
  std::iota(order.begin(), order.end(), size_t{0});
  std::ranges::stable_sort(order, {}, [&](size_t i) { return all.summaries[i].stream_begin(); });
  for (const size_t i : order) {
    if (all.summaries[i].stream_begin() >= stream.end())
      stream.chunks.add(std::move(all.summaries[i]), all.sources[i]);
  }
}

struct Scan {
  Chunks chunks;
  std::vector<UnreadableBytes> unreadable;
  std::string error;  // why the rest of the file could not be read
};

Scan scan_segment(const fs::path& path) {
  Scan scan;
  try {
    SegmentScanner scanner(path);
    while (const auto chunk = scanner.next()) {
      ChunkSummary summary;
      if (summary.ParseFromArray(chunk->summary.data(), static_cast<int>(chunk->summary.size())) &&
          summary.stream_end() > summary.stream_begin() && summary.rank() < max_world_size) {
        scan.chunks.add(std::move(summary), ChunkSource::of(chunk->offset, chunk->frame));
      } else {
        scan.unreadable.push_back({chunk->offset, sizeof(ChunkFrame) + chunk->summary.size() +
                                                      chunk->frame.stored_bytes});
      }
    }
    std::ranges::copy(scanner.unreadable(), std::back_inserter(scan.unreadable));
  } catch (const std::system_error& error) {
    scan.error = error.what();
  }
  return scan;
}

class IndexBuilder {
 public:
  explicit IndexBuilder(fs::path folder) : folder_(std::move(folder)) {}

  Index build() && {
    // The folder is listed anew for each pass, since its writers may still be at work.
    const std::vector<fs::path> early_rings = list_trace_files(folder_).rings;
    std::vector<RingSnapshot> rings;
    for (const fs::path& path : early_rings) {
      if (auto ring = read_ring(path)) rings.push_back(std::move(*ring));
    }
    add_segments(list_trace_files(folder_).segments);
    for (auto& [id, draft] : drafts_) {
      for (auto& [number, stream] : draft.streams) sort_and_drop_repeats(stream);
    }
    for (RingSnapshot& ring : rings) recover_ring(std::exchange(ring, {}));
    for (const fs::path& path : list_trace_files(folder_).rings) {
      if (std::ranges::binary_search(early_rings, path)) continue;
      const auto ring = read_ring(path);
      if (ring && drafts_.contains(ring->process_id)) note_life(drafts_[ring->process_id], *ring);
    }
    refuse_if_empty();

    std::vector<ProcessDraft*> ordered;
    for (auto& [id, draft] : drafts_) {
      read_own_records(draft);
      ordered.push_back(&draft);
    }
    std::ranges::sort(ordered, {},
                      [](const ProcessDraft* each) { return order_of(each->process); });
    for (ProcessDraft* draft : ordered) {
      report_losses(*draft);
      finish(*draft);
    }
    check_one_run();
    return std::move(index_);
  }

 private:
  ProcessDraft& draft_of(uint64_t process_id, uint32_t rank) {
    ProcessDraft& draft = drafts_[process_id];
    draft.process.header.set_process_id(process_id);
    draft.process.header.set_rank(rank);
    return draft;
  }

  uint32_t add_file(const fs::path& path) {
    std::error_code error;
    const uint64_t size = fs::file_size(path, error);
    if (!error) index_.bytes_on_disk += size;
    index_.files.push_back(path);
    return static_cast<uint32_t>(index_.files.size() - 1);
  }

  std::optional<RingSnapshot> read_ring(const fs::path& path) {
    try {
      return snapshot_ring(path);
    } catch (const InputError&) {
      throw;
    } catch (const std::runtime_error& error) {
      // A process that closes deletes its rings.
      std::error_code ignored;
      if (fs::exists(path, ignored)) index_.damage.push_back({std::nullopt, error.what()});
      return std::nullopt;
    }
  }

  void add_segments(std::span<const fs::path> paths) {
    // Only so many scans are held beside the index.
    constexpr size_t batch = 16;
    for (size_t first = 0; first < paths.size(); first += batch) {
      std::vector<Scan> scans(std::min(batch, paths.size() - first));
      // Outside the page cache, a scan is bound by the latency of many small reads.
      parallel_for_reads(scans.size(),
                         [&](size_t i) { scans[i] = scan_segment(paths[first + i]); });
      for (size_t i = 0; i < scans.size(); ++i) add_segment(paths[first + i], std::move(scans[i]));
    }
  }

  void add_segment(const fs::path& path, Scan scan) {
    const uint32_t file = add_file(path);
    ProcessDraft* owner = nullptr;
    const auto damage = [&](std::string message) {
      Damage result{.message = std::move(message)};
      if (owner != nullptr) result.rank = owner->process.header.rank();
      return result;
    };
    for (size_t i = 0; i < scan.chunks.size(); ++i) {
      ChunkSummary& summary = scan.chunks.summaries[i];
      scan.chunks.sources[i].file = file;
      owner = &draft_of(summary.process_id(), summary.rank());
      Chunks& chunks = owner->streams[summary.stream()].chunks;
      chunks.add(std::move(summary), scan.chunks.sources[i]);
    }
    for (const UnreadableBytes& bytes : scan.unreadable) {
      if (!bytes.torn) {
        index_.damage.push_back(damage(fmt::format(
            "{}: {} bytes at offset {} are unreadable{}", path.string(), bytes.size, bytes.offset,
            bytes.oversized ? ": the chunk there claims more than the limit of 32 MiB" : "")));
      } else if (owner != nullptr) {
        // A torn first chunk is only a copy of the header. If more is gone, a stream has a gap.
        owner->torn_tails.push_back(damage(fmt::format(
            "{}: the file ends inside the chunk at offset {}", path.string(), bytes.offset)));
      }
    }
    if (!scan.error.empty()) index_.damage.push_back(damage(std::move(scan.error)));
  }

  static void note_life(ProcessDraft& draft, const RingSnapshot& ring) {
    draft.rings.insert(ring.stream);
    draft.process.heartbeat_unix_ns =
        std::max(draft.process.heartbeat_unix_ns, ring.heartbeat_unix_ns);
  }

  void recover_ring(const RingSnapshot& ring) {
    const uint32_t file = add_file(ring.path);
    ProcessDraft& draft = draft_of(ring.process_id, ring.rank);
    note_life(draft, ring);
    if (ring.has_damaged_word) {
      index_.damage.push_back(
          {ring.rank, ring.path.string() + ": a position or a count in the header is damaged"});
    }
    for (const auto& [cause, count] : ring.lost) {
      draft.note_lost(ring.stream, static_cast<int>(cause), count);
    }
    draft.streams[own_stream].promise(ring.own_position);
    draft.promised_rings = std::max(draft.promised_rings, ring.thread_rings);

    StreamDraft& stream = draft.streams[ring.stream];
    stream.promise(ring.head.value_or(ring.begin));
    for (const RecoveredRun& run : ring.recover(stream.end())) {
      const Bytes encoded =
          run.chunk.summary({ring.process_id, ring.rank, ring.stream, run.begin, run.end});
      ChunkSummary summary;
      static_cast<void>(summary.ParseFromArray(encoded.data(), static_cast<int>(encoded.size())));
      stream.chunks.add(std::move(summary),
                        {.offset = index_.recovered.size(), .file = file, .recovered = true});
      index_.recovered.emplace_back(run.chunk.payload().begin(), run.chunk.payload().end());
    }
  }

  void refuse_if_empty() const {
    if (!drafts_.empty()) return;
    if (!index_.damage.empty()) {
      throw InputError(fmt::format("{} holds no readable trace: {}", folder_.string(),
                                   index_.damage.front().message));
    }
    throw InputError(index_.files.empty()
                         ? fmt::format("{} is not a trace: it holds no {} file", folder_.string(),
                                       segment_extension)
                         : fmt::format("{} holds no readable trace: its segments are empty or cut "
                                       "short",
                                       folder_.string()));
  }

  void read_own_records(ProcessDraft& draft) {
    constexpr uint64_t own_kinds =
        kind_bit(Record::kHeader) | kind_bit(Record::kLostRecords) | kind_bit(Record::kClose);
    Process& process = draft.process;
    const RecordVisitor take = [&](Record& record, uint32_t stream) {
      if (record.has_header() &&
          (!process.has_header || record.header().revision() >= process.header.revision())) {
        process.header = std::move(*record.mutable_header());
        upgrade(process.header);
        process.has_header = true;
      } else if (record.has_lost_records()) {
        const LostRecords& lost = record.lost_records();
        draft.note_lost(lost.stream(), lost.cause(), lost.count());
      } else if (record.has_close()) {
        process.close = std::move(*record.mutable_close());
        draft.closed_its_segments |= stream == own_stream;
      }
    };
    ChunkLoader loader(index_);
    for (const auto& [number, stream] : draft.streams) {
      const auto& [summaries, sources] = stream.chunks;
      for (size_t i = 0; i < summaries.size(); ++i) {
        if ((summaries[i].kinds() & own_kinds) == 0) continue;
        if (auto damage = loader.visit(summaries[i], sources[i], take)) {
          index_.damage.push_back(std::move(*damage));
        }
      }
    }
    if (!process.close) return;
    for (const StreamEnd& end : process.close->streams()) {
      draft.streams[end.stream()].promise(end.position());
    }
  }

  void report_losses(const ProcessDraft& draft) {
    const Process& process = draft.process;
    const uint32_t rank = process.header.rank();
    const auto report = [&](const std::string& what) {
      index_.damage.push_back({rank, fmt::format("rank {}, process {:016x}: {}", rank,
                                                 process.header.process_id(), what)});
    };
    if (!process.has_header) report("no copy of its header is readable");
    if (!draft.rings.contains(process_stream)) {
      index_.damage.insert(index_.damage.end(), draft.torn_tails.begin(), draft.torn_tails.end());
      if (!process.close) report("its end is missing: there is no close record, and no ring");
    }
    for (uint32_t stream = 1; stream <= draft.promised_rings; ++stream) {
      // A process that could close its segments deletes its rings, one by one.
      if (draft.rings.contains(stream) || draft.closed_its_segments) continue;
      report(fmt::format("the ring of stream {} is missing, with its last records", stream));
    }
    for (const auto& [number, stream] : draft.streams) {
      uint64_t reached = 0;
      const auto reach = [&, id = number](uint64_t position) {
        if (position <= reached) return;
        StreamRange gap;
        gap.set_stream(id);
        gap.set_begin(reached);
        gap.set_end(position);
        for (const StreamRange& lost : unannounced(process.header.discarded(), gap)) {
          report(fmt::format("stream {} lacks {} bytes of records from position {}", id,
                             lost.end() - lost.begin(), lost.begin()));
        }
      };
      for (const ChunkSummary& summary : stream.chunks.summaries) {
        reach(summary.stream_begin());
        reached = summary.stream_end();
      }
      reach(stream.promised_end);
    }
  }

  void finish(ProcessDraft& draft) {
    Process& process = index_.processes.emplace_back(std::move(draft.process));
    if (process.close) process.heartbeat_unix_ns = 0;
    for (const auto& [key, count] : draft.lost) {
      LostRecords& lost = process.lost.emplace_back();
      lost.set_stream(key.first);
      lost.set_cause(static_cast<LossCause>(key.second));
      lost.set_count(count);
    }
    std::vector<ChunkSource>& sources = index_.sources.emplace_back();
    for (auto& [number, stream] : draft.streams) {
      join(process.chunks, std::move(stream.chunks.summaries));
      join(sources, std::move(stream.chunks.sources));
    }
  }

  void check_one_run() const {
    const Header* previous = nullptr;
    for (const Process& process : index_.processes) {
      if (!process.has_header) continue;
      const Header& header = process.header;
      if (header.world_size() > max_world_size || header.rank() >= max_world_size) {
        throw InputError(fmt::format("{}: a header claims rank {} of {}, and the limit is {} ranks",
                                     folder_.string(), header.rank(), header.world_size(),
                                     max_world_size));
      }
      if (previous != nullptr && previous->run_id() != header.run_id()) {
        throw InputError(fmt::format(
            "{} mixes two runs: rank {} is from run {:?} and rank {} from run {:?}. Give each run "
            "a folder of its own",
            folder_.string(), previous->rank(), previous->run_id(), header.rank(),
            header.run_id()));
      }
      if (previous != nullptr && previous->attempt() == header.attempt() &&
          previous->world_size() != header.world_size()) {
        throw InputError(fmt::format(
            "{} mixes two runs: one of {} ranks and one of {}. Give each run a folder of its own",
            folder_.string(), previous->world_size(), header.world_size()));
      }
      previous = &header;
    }
  }

  fs::path folder_;
  Index index_;
  std::map<uint64_t, ProcessDraft> drafts_;
};

}  // namespace

Index build_index(const fs::path& folder) {
  // A running job with a size limit may delete a segment after its announcement was looked for.
  constexpr int most_scans = 4;
  const auto vanished = [](const fs::path& file) {
    std::error_code unknown;
    return !fs::exists(file, unknown);
  };
  for (int scan = 1;; ++scan) {
    Index index = IndexBuilder(folder).build();
    // A long run's vectors have grown through as much memory again.
    malloc_trim(0);
    if (index.damage.empty() || scan == most_scans || std::ranges::none_of(index.files, vanished))
      return index;
  }
}

}  // namespace rankscope::trace
