// Which rank holds which piece of a tensor.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "viewer/findings/phrases.h"
#include "viewer/gui/data/inspect/measures.h"
#include "viewer/model/sketch.h"

namespace rankscope::inspect {
namespace {

using analysis::Event;
using analysis::Token;
using analysis::WholeTensor;

// Of all areas together. Beyond it, runs that lie close are drawn as one.
constexpr size_t most_blocks = 16384;

std::string_view role_text(trace::TensorRole role) {
  static constexpr std::string_view names[] = {"activation",
                                               "activation gradient",
                                               "parameter",
                                               "parameter gradient",
                                               "update",
                                               "optimizer state",
                                               "data",
                                               "choice",
                                               "layout-dependent",
                                               "buffer"};
  return role >= 0 && role < std::ssize(names) ? names[role] : "layout-dependent";
}

std::string local_shape(const trace::Placement& placement) {
  std::vector<uint64_t> sizes;
  for (const trace::Axis& axis : placement.axes()) sizes.push_back(axis.size());
  return fmt::format("[{}]", fmt::join(sizes, ", "));
}

std::vector<int64_t> distinct(std::vector<int64_t> numbers) {
  std::erase_if(numbers, [](int64_t number) { return number < 0; });
  std::ranges::sort(numbers);
  numbers.erase(std::unique(numbers.begin(), numbers.end()), numbers.end());
  return numbers;
}

std::string describe_piece(const trace::Placement& placement, const std::vector<int64_t>& rows,
                           const std::vector<int64_t>& columns) {
  if (rows.empty() || columns.empty()) return "nothing, or only padding";
  std::vector<std::string> parts;
  if (analysis::has_tokens(placement)) {
    std::vector<int64_t> samples;
    std::vector<int64_t> positions;
    for (const int64_t key : rows) {
      samples.push_back(Token::from_key(key).sample);
      positions.push_back(Token::from_key(key).position);
    }
    samples = distinct(std::move(samples));
    positions = distinct(std::move(positions));
    parts.push_back(fmt::format("{}, {}", analysis::numbered("sample", samples),
                                samples.size() * positions.size() == rows.size()
                                    ? analysis::numbered("position", positions)
                                    : analysis::counted(std::ssize(rows), "token")));
  } else if (rows.size() < analysis::whole_rows(placement)) {
    parts.push_back(analysis::numbered("row", rows));
  }
  if (columns.size() < analysis::whole_columns(placement)) {
    parts.push_back(analysis::numbered("column", columns));
  }
  return parts.empty() ? "all of it" : fmt::to_string(fmt::join(parts, "; "));
}

// At most `most` runs that cover ascending indices, as shares of `extent`.
std::vector<std::pair<float, float>> runs_of(const std::vector<int64_t>& indices, double extent,
                                             size_t most) {
  std::vector<std::pair<float, float>> runs;
  for (int64_t gap = 1; runs.empty() || runs.size() > most; gap *= 4) {
    runs.clear();
    for (size_t i = 0; i < indices.size(); ++i) {
      const auto share = [&](int64_t index) {
        return static_cast<float>(std::min(static_cast<double>(index) / extent, 1.0));
      };
      if (i == 0 || indices[i] - indices[i - 1] > gap) runs.emplace_back(share(indices[i]), 0);
      runs.back().second = share(indices[i] + 1);
    }
    if (indices.empty()) break;
  }
  return runs;
}

class ShardMapper {
 public:
  ShardMapper(const WholeTensor& tensor, TensorDetail& detail, const Effort& effort)
      : detail_(detail), samples_(samples_of(tensor)) {
    const trace::Placement& placement = tensor.sample().placement();
    extent_ = static_cast<int64_t>(analysis::whole_rows(placement));
    std::map<uint64_t, std::vector<const analysis::Shard*>> regions;
    std::vector<uint64_t> order;
    for (const analysis::Shard& shard : tensor.shards) {
      const uint64_t signature = detail.placed ? shard.region.signature : order.size();
      if (!regions.contains(signature)) order.push_back(signature);
      regions[signature].push_back(&shard);
    }
    for (const uint64_t signature : order) {
      effort.check();
      add_area(regions[signature], std::max<size_t>(most_blocks / order.size(), 4));
    }
    const int64_t copies = std::max<int64_t>(last_copy_ - first_copy_ + 1, 1);
    for (Area& area : detail.areas) {
      for (Block& block : area.blocks) {
        for (float* edge : {&block.first_column, &block.last_column}) {
          *edge = (*edge - static_cast<float>(first_copy_)) / static_cast<float>(copies);
        }
      }
    }
    detail.row_axis = detail.tokens ? "tokens of " + analysis::numbered("sample", samples_)
                                    : analysis::counted(extent_, "row");

    detail.column_axis =
        analysis::counted(static_cast<int64_t>(analysis::whole_columns(placement)), "column");
    if (copies > 1) detail.column_axis += fmt::format(", for each of {} copies of a token", copies);
  }

  [[nodiscard]] int64_t tokens() const { return tokens_; }

 private:
  void add_area(const std::vector<const analysis::Shard*>& shards, size_t most) {
    const trace::Placement& placement = shards.front()->first().tensor().placement();
    Area area{.is_sum = detail_.placed && (shards.size() > 1 || shards.front()->terms > 1)};
    std::string holds = "shape " + local_shape(placement);
    if (detail_.placed) {
      const std::vector<int64_t> rows = distinct(analysis::row_keys(placement));
      const std::vector<int64_t> columns = distinct(analysis::column_numbers(placement));
      holds = describe_piece(placement, rows, columns);
      add_blocks(area, rows, columns, analysis::whole_columns(placement), most);
    }
    for (const analysis::Shard* shard : shards) {
      const auto variants = analysis::variants_of(*shard);
      for (const std::vector<Event>& copies : variants) {
        const Event& first = copies.front();
        const bool minority = variants.size() > 1 && (&copies != &variants.front() ||
                                                      variants[0].size() == variants[1].size());
        area.pieces.push_back(detail_.pieces.size());
        const ShardRow& piece = detail_.pieces.emplace_back(
            ShardRow{analysis::ranks_of(copies), first.record->microbatch(), first.record->id(),
                     holds, area.is_sum, minority, statistics_of(first)});
        area.non_finite |= !piece.statistics.is_finite();
        for (const int64_t rank : piece.ranks) {
          analysis::add_rank(area.ranks, rank);
          analysis::add_rank(detail_.ranks, rank);
        }
      }
    }
    if (!area.blocks.empty()) detail_.areas.push_back(std::move(area));
  }

  // Copies of a token, as for different experts, lie side by side like further columns.
  void add_blocks(Area& area, const std::vector<int64_t>& rows, const std::vector<int64_t>& columns,
                  uint64_t width, size_t most) {
    std::map<int64_t, std::vector<int64_t>> by_copy;
    for (const int64_t key : rows) {
      const Token token = Token::from_key(key);
      if (!detail_.tokens) {
        by_copy[0].push_back(key);
        continue;
      }
      const int64_t sample = std::ranges::lower_bound(samples_, token.sample) - samples_.begin();
      by_copy[token.copy].push_back(sample * extent_ + std::min(token.position, extent_ - 1));
    }
    if (!columns.empty() && columns.front() == 0) tokens_ += std::ssize(rows);
    const auto column_runs =
        runs_of(columns, static_cast<double>(width), std::clamp<size_t>(most / 4, 1, 64));
    const double height =
        static_cast<double>(extent_) * static_cast<double>(std::max<size_t>(samples_.size(), 1));
    for (const auto& [copy, indices] : by_copy) {
      first_copy_ = std::min(first_copy_, copy);
      last_copy_ = std::max(last_copy_, copy);
      const size_t share = most / std::max<size_t>(column_runs.size() * by_copy.size(), 1);
      const auto offset = static_cast<float>(copy);
      for (const auto& [first, last] : runs_of(indices, height, std::max<size_t>(share, 1))) {
        for (const auto& [left, right] : column_runs) {
          area.blocks.push_back({first, last, offset + left, offset + right});
        }
      }
    }
  }

  TensorDetail& detail_;
  std::vector<int64_t> samples_;
  int64_t extent_ = 1;
  int64_t first_copy_ = INT64_MAX;
  int64_t last_copy_ = 0;
  int64_t tokens_ = 0;
};

}  // namespace

TensorDetail describe_tensor(const Source& source, const Query& query, const Effort& effort) {
  const analysis::Run run(*source.reader, source.attempt);
  const std::vector<size_t> processes =
      affordable_processes(run, query.step, query.rank, effort.bytes);
  const analysis::Step step =
      load_slice(run, processes, query.step, slice_of(query.tensor, false), effort);
  const WholeTensor tensor = only_tensor(step);
  TensorDetail detail{.query = query,
                      .ranks_read = std::ssize(processes),
                      .ranks_recorded = std::ssize(run.processes())};
  if (tensor.shards.empty()) {
    detail.problem = fmt::format("Step {} has no {}.", query.step, query.tensor.title());
    return detail;
  }
  const trace::Tensor& sample = nearest_piece(tensor, query).tensor();
  const trace::Placement& placement = sample.placement();
  detail.placed = !tensor.is_local();
  detail.tokens = analysis::has_tokens(placement);
  detail.pending = tensor.pending;
  detail.statistics = statistics_of(tensor, query.rank);
  const ShardMapper mapper(tensor, detail, effort);

  std::string shape = "local shape " + local_shape(placement);
  if (detail.placed) {
    const auto rows = static_cast<int64_t>(analysis::whole_rows(placement));
    shape = fmt::format(
        "{} × {}",
        detail.tokens ? analysis::counted(mapper.tokens(), "token") : analysis::with_commas(rows),
        analysis::with_commas(static_cast<int64_t>(analysis::whole_columns(placement))));
  }
  const bool captured = analysis::is_capture(*tensor.shards.front().first().record);
  detail.kind = fmt::format("{}, {}, {}", captured ? "captured input" : role_text(sample.role()),
                            analysis::name_of(sample.dtype()), shape);
  if (const double scale = analysis::scale_of(sample); scale != 1) {
    detail.kind += ", divided by its scale of " + number_text(scale);
  }
  detail.rows = row_profile(tensor, query, true);
  detail.columns = column_profile(tensor, query);
  return detail;
}

}  // namespace rankscope::inspect
