#include "recorder/storage/settings.h"

#include <algorithm>
#include <optional>
#include <system_error>

#include "formats/base/input_error.h"
#include "formats/base/size_limit.h"
#include "formats/trace/fields.h"
#include "formats/trace/folder.h"
#include "formats/trace/record_head.h"
#include "formats/trace/ring_format.h"
#include "formats/trace/shrink.h"
#include "recorder/storage/abi.h"

namespace rankscope::recorder {
namespace {

namespace fs = std::filesystem;
namespace field = trace::field;
using trace::Encoder;

constexpr uint64_t default_ring_bytes = uint64_t{8} << 20;
constexpr uint64_t default_capture_bytes = uint64_t{64} << 20;
constexpr size_t max_run_id_bytes = 1024;

// As the header will hold it, so that ranks can compare it with each other's.
std::string stored_run_id(const char* given) {
  std::string id(Encoder::view(given));
  require(id.size() <= max_run_id_bytes, "run_id is longer than 1024 bytes");
  trace::repair_utf8({reinterpret_cast<uint8_t*>(id.data()), id.size()});
  return id;
}

// Empty if the segment opens with no readable header, as while another rank is creating it.
std::optional<std::string> read_run_id(const fs::path& segment) {
  try {
    trace::SegmentScanner scanner(segment);
    const auto chunk = scanner.next();
    if (!chunk) return std::nullopt;
    const trace::Bytes record = trace::read_header_record(scanner.file(), *chunk);
    if (record.empty()) return std::nullopt;
    return std::string(
        trace::as_text(trace::find_field(trace::header_in(record), field::header::run_id).bytes));
  } catch (const InputError& newer_version) {
    throw Failure(RANKSCOPE_ERROR_EXISTS, newer_version.what());
  } catch (const std::system_error&) {
    return std::nullopt;
  }
}

}  // namespace

Settings::Settings(const RankscopeOptions& options)
    : folder(Encoder::view(options.directory)),
      run_id(stored_run_id(options.run_id)),
      identity{trace::random_process_id(), static_cast<uint32_t>(options.rank),
               static_cast<uint32_t>(options.attempt)},
      world_size(options.world_size == 0 ? 1 : static_cast<uint32_t>(options.world_size)),
      level(options.level == RANKSCOPE_LEVEL_DEFAULT ? RANKSCOPE_LEVEL_FINGERPRINT : options.level),
      recorded_by(options.recorded_by),
      steps_text(Encoder::view(options.steps)),
      sites_text(Encoder::view(options.sites)),
      ranks_text(Encoder::view(options.ranks)),
      steps("steps", steps_text),
      sites("sites", sites_text),
      row_projection_sites("row_projection_sites", Encoder::view(options.row_projection_sites)),
      rank_selected(NumberList("ranks", ranks_text).contains(options.rank)),
      max_bytes(options.max_bytes / world_size),
      ring_bytes(options.ring_bytes == 0 ? default_ring_bytes : options.ring_bytes),
      segment_bytes(options.segment_bytes == 0 ? trace::default_segment_bytes
                                               : options.segment_bytes),
      capture_bytes(options.capture_bytes == 0 ? default_capture_bytes : options.capture_bytes),
      records_wait(
          options.when_full == RANKSCOPE_WHEN_FULL_WAIT ||
          (options.when_full == RANKSCOPE_WHEN_FULL_DEFAULT && level == RANKSCOPE_LEVEL_FULL)),
      captures_wait(options.when_full != RANKSCOPE_WHEN_FULL_DROP),
      catch_signals((options.flags & RANKSCOPE_OPEN_CATCH_SIGNALS) != 0),
      read_devices((options.flags & RANKSCOPE_OPEN_READ_DEVICES) != 0),
      use_openmp((options.flags & RANKSCOPE_OPEN_USE_OPENMP) != 0),
      traceback_descriptor(options.traceback_descriptor) {
  using std::to_string;
  require(!folder.empty(), "no trace directory was given");
  require(world_size <= trace::max_world_size, "world_size " + to_string(options.world_size) +
                                                   " is not between 1 and " +
                                                   to_string(trace::max_world_size));
  require(identity.rank < world_size,
          "rank " + to_string(options.rank) + " is outside a world of " + to_string(world_size));
  require(options.attempt >= 0, "attempt " + to_string(options.attempt) + " is negative");
  require(level >= RANKSCOPE_LEVEL_EVENTS && level <= RANKSCOPE_LEVEL_FULL,
          "level " + to_string(level) + " is unknown");
  require(options.when_full >= 0 && options.when_full <= RANKSCOPE_WHEN_FULL_WAIT,
          "when_full " + to_string(options.when_full) + " is unknown");
  require(ring_bytes <= trace::max_ring_bytes,
          "ring_bytes " + to_string(ring_bytes) + " is over the limit of 1 GiB");
  if (options.max_bytes != 0) {
    const std::string why =
        why_too_small("the size limit of " + to_string(options.max_bytes) + " bytes",
                      options.max_bytes, world_size);
    require(why.empty(), why);
  }
  // The job may change its working directory later.
  folder = fs::absolute(folder);
}

void Settings::fit_into_share(uint64_t earlier_bytes) {
  max_bytes -= std::min(earlier_bytes, max_bytes / 4 * 3);
  segment_bytes = std::min(segment_bytes, max_bytes / 32);
  // Larger captures could make the size limit delete the step that they belong to.
  capture_bytes = std::min(capture_bytes, max_bytes / 8);
}

uint64_t Settings::ring_bytes_of(uint32_t stream) const {
  return max_bytes == 0 ? ring_bytes : std::min(ring_bytes, max_bytes / (stream == 1 ? 8 : 64));
}

void Settings::claim_folder() const {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) throw std::system_error(error, "cannot create the trace folder " + folder.string());

  const auto refuse = [&] {
    throw Failure(RANKSCOPE_ERROR_EXISTS,
                  folder.string() + " already holds the trace of another run");
  };
  const std::vector<fs::path> segments = trace::list_trace_files(folder).segments;
  // Every process makes this check, so all headers in the folder agree and one is enough.
  for (const fs::path& segment : segments) {
    const auto found = read_run_id(segment);
    if (!found) continue;
    if (*found != run_id) refuse();
    break;
  }
  // Without a run id, the only sign of an earlier run is that this rank's files exist already.
  const auto is_ours = [&](const fs::path& segment) {
    return segment.filename().string().starts_with(identity.rank_prefix());
  };
  if (run_id.empty() && std::ranges::any_of(segments, is_ours)) refuse();
}

}  // namespace rankscope::recorder
