// All that the inspector shows of one tensor.
#pragma once

#include <vector>

#include "viewer/gui/data/inspect/grid.h"
#include "viewer/gui/data/inspect/source.h"

namespace rankscope::inspect {

// Divided by the tensor's `scale`. Of replicas that differ, one that is not finite counts.
struct Statistics {
  uint64_t count = 0;
  uint64_t nans = 0;
  uint64_t infinities = 0;
  uint64_t zeros = 0;
  uint64_t padding = 0;
  uint64_t padding_non_finite = 0;
  // Over the finite values.
  double min = 0;
  double max = 0;
  double mean = 0;
  double rms = 0;
  bool infinity_allowed = false;
  // The pieces are terms of a sum. Then the extremes, and the counts but the first, are those of
  // the terms, and `rms` is the sketch's estimate.
  bool of_terms = false;
  // "sample 2, position 17, column 5 on rank 3"; empty if all are finite.
  std::string first_non_finite;

  [[nodiscard]] bool is_finite() const {
    return nans == 0 && (infinities == 0 || infinity_allowed);
  }
};

// Copies with equal bits.
struct ShardRow {
  analysis::Ranks ranks;
  int64_t microbatch = -1;
  uint64_t record = 0;  // of the first rank
  std::string holds;    // "sample 0, positions 0-15, 48-63; columns 0-31"
  bool is_term = false;
  bool is_outlier = false;  // other replicas hold other bits
  Statistics statistics;
};

// Shares of the whole tensor's rows and columns, from 0 to 1.
struct Block {
  float first_row = 0;
  float last_row = 0;
  float first_column = 0;
  float last_column = 0;
};

// The same elements on any number of ranks.
struct Area {
  std::vector<size_t> pieces;
  analysis::Ranks ranks;
  bool is_sum = false;
  bool non_finite = false;
  std::vector<Block> blocks;
};

struct Profile {
  std::shared_ptr<const Grid> grid;  // null without a fingerprint
  std::string caption;
};

struct TensorDetail {
  Query query;
  std::string problem;  // why there is nothing else
  std::string kind;     // "activation, bf16, 256 tokens x 64"
  bool tokens = false;
  bool placed = true;  // otherwise the statistics pool the pieces, and there are no areas
  bool pending = false;
  int64_t ranks_read = 0;
  int64_t ranks_recorded = 0;
  Statistics statistics;
  analysis::Ranks ranks;  // that hold a piece
  std::vector<ShardRow> pieces;
  std::vector<Area> areas;
  std::string row_axis;  // "samples 0-3"
  std::string column_axis;
  Profile rows;
  Profile columns;
};

TensorDetail describe_tensor(const Source& source, const Query& query, const Effort& effort);

struct History {
  struct Point {
    int64_t step = 0;
    Statistics statistics;
  };
  std::vector<Point> points;
  std::vector<int64_t> steps_read;
  bool every_step = true;
  // Set if it follows only this rank's pieces.
  std::optional<int64_t> only_rank;
};

// `ranks` hold the tensor. Unless `every_step` is set, a long run is sampled: the steps around the
// query's, those in which a non-finite value first or last appears, and others evenly spread.
History follow_tensor(const Source& source, const Query& query, const analysis::Ranks& ranks,
                      bool every_step, const Effort& effort);

struct Values {
  std::shared_ptr<const Grid> grid;  // null if there is a problem
  Histogram histogram;
  std::string caption;
  std::string problem;
  std::string flags;  // that capture the values, if that is the problem
  bool whole = true;  // otherwise one piece, with its padding
};

// One piece is given if it is asked for, or if the whole cannot be had.
Values load_values(const Source& source, const Query& query, bool whole, const Effort& effort);

// The same tensor in both runs, on the same axes.
struct SideBySide {
  std::shared_ptr<const Grid> a;  // all three are null if there is a problem
  std::shared_ptr<const Grid> b;
  std::shared_ptr<const Grid> difference;
  bool from_values = false;  // otherwise from the fingerprints' profiles
  std::string caption;
  std::string problem;
  std::string flags;
};

SideBySide load_side_by_side(const Pair& pair, const Query& query, const Effort& effort);

}  // namespace rankscope::inspect
