#include "runtime/data/loader.h"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <utility>
#include <vector>

#include "formats/base/input_error.h"
#include "runtime/data/sample_text.h"

namespace rankscope::runtime {
namespace {

constexpr int key_sample_bits = 24;

void check_range(const char* flag, int64_t value, int64_t highest) {
  if (value < 1 || value > highest) {
    throw InputError(fmt::format("{} is {}, but must be from 1 to {}", flag, value, highest));
  }
}

BatchPlan checked(const BatchPlan& plan) {
  const TokenSplit& split = plan.split;
  if (plan.dp_rank < 0 || plan.dp_rank >= plan.dp || split.cp_rank < 0 ||
      split.cp_rank >= split.cp || split.sp < 1) {
    throw std::invalid_argument("a batch plan's ranks must lie within their groups");
  }
  check_range("--seq-length", plan.seq_length, (int64_t{1} << key_position_bits) - 1);
  check_range("--global-batch-size", plan.global_batch_size, int64_t{1} << key_sample_bits);
  check_range("--micro-batch-size", plan.micro_batch_size,
              std::numeric_limits<int32_t>::max() / plan.seq_length);
  if (plan.global_batch_size % (plan.micro_batch_size * plan.dp) != 0) {
    throw InputError(fmt::format(
        "--global-batch-size {} is not a multiple of --micro-batch-size {} times --dp {}",
        plan.global_batch_size, plan.micro_batch_size, plan.dp));
  }
  return plan;
}

}  // namespace

std::unique_ptr<dataset::Dataset> open_training_data(const std::string& path) {
  return path.empty() ? dataset::dataset_from_text(sample_text()) : dataset::open_dataset(path);
}

DataLoader::DataLoader(std::unique_ptr<dataset::Dataset> data, const BatchPlan& plan)
    : data_(std::move(data)), plan_(checked(plan)), packs_(*data_, plan.seq_length) {}

int64_t DataLoader::microbatch_count() const {
  return plan_.global_batch_size / (plan_.micro_batch_size * plan_.dp);
}

Microbatch DataLoader::microbatch(int64_t step, int64_t index) {
  if (index < 0 || index >= microbatch_count()) throw std::out_of_range("no such microbatch");
  const int64_t first_sample = (index * plan_.dp + plan_.dp_rank) * plan_.micro_batch_size;
  std::vector<dataset::Pack> packs;
  packs.reserve(plan_.micro_batch_size);
  for (int64_t i = 0; i < plan_.micro_batch_size; ++i) {
    packs.push_back(packs_.pack(step * plan_.global_batch_size + first_sample + i));
  }
  return lay_out(packs, first_sample, plan_.seq_length, plan_.split);
}

int64_t DataLoader::counted_tokens(int64_t step) {
  int64_t counted = 0;
  for (int64_t sample = 0; sample < plan_.global_batch_size; ++sample) {
    const dataset::Pack pack = packs_.pack(step * plan_.global_batch_size + sample);
    counted += std::ssize(pack.labels) - std::ranges::count(pack.labels, dataset::ignored_label);
  }
  return counted;
}

}  // namespace rankscope::runtime
