#include "runtime/replay/judge.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "formats/trace/conventions.h"

namespace rankscope::replay {
namespace {

using kernels::DType;

constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

struct Precision {
  double unit;     // the largest relative error of one rounding
  double allowed;  // of a whole operation
  double largest;
  double smallest_step;
};

Precision precision_of(DType dtype) {
  constexpr double largest = std::numeric_limits<float>::max();
  if (dtype == DType::bf16) return {0x1p-8, 0x1p-5, largest, 0x1p-133};
  if (dtype == DType::f16) return {0x1p-11, 0x1p-8, 65504, 0x1p-24};
  return {0x1p-24, 1e-4, largest, 0x1p-149};
}

std::optional<std::string> find_non_finite_input(const RecordedOperation& op, bool with_padding) {
  for (size_t index = 0; index < op.inputs->size(); ++index) {
    const RecordedTensor& input = op.inputs->at(index);
    const Matrix& values = *input.values;
    for (int64_t row = 0; row < values.rows; ++row) {
      for (int64_t column = 0; column < values.columns; ++column) {
        const bool padding = input.rows[row] < 0 || input.columns[column] < 0;
        if (std::isfinite(values(row, column)) || (padding && !with_padding)) continue;
        return fmt::format("input {}{} already holds {} at local row {}, column {}{}", index,
                           input.name.starts_with(trace::tensor_names::captured)
                               ? ""
                               : fmt::format(" ({} of {})", input.name, input.site),
                           values(row, column), row, column, padding ? ", which is padding" : "");
      }
    }
  }
  for (const RecordedOperation& member : op.members) {
    if (const auto input = find_non_finite_input(member, with_padding))
      return fmt::format("on rank {}, {}", member.rank, *input);
  }
  return std::nullopt;
}

// Sums of squares over the elements that are not padding.
struct Sums {
  double reference = 0;
  double kernel = 0;
  double kernel_error = 0;
  double recorded_error = 0;
  double peak = 0;
  double count = 0;
};

Sums add_up(const Rerun& rerun, const RecordedTensor* recorded) {
  const std::vector<float> ours = kernels::to_floats(rerun.kernel);
  Sums sums;
  for (int64_t row = 0; row < rerun.reference.rows; ++row) {
    if (recorded != nullptr && recorded->rows[row] < 0) continue;
    for (int64_t column = 0; column < rerun.reference.columns; ++column) {
      if (recorded != nullptr && recorded->columns[column] < 0) continue;
      const double exact = rerun.reference(row, column);
      const double kernel = ours[row * rerun.kernel.columns() + column];
      sums.reference += exact * exact;
      sums.kernel += kernel * kernel;
      sums.kernel_error += (kernel - exact) * (kernel - exact);
      if (recorded != nullptr && recorded->values) {
        sums.recorded_error += std::pow((*recorded->values)(row, column) - exact, 2);
      }
      sums.peak = std::max(sums.peak, std::abs(exact));
      ++sums.count;
    }
  }
  return sums;
}

const RecordedTensor* find_output(const RecordedOperation& op, const Rerun& rerun) {
  const auto found = op.inside.find(rerun.name);
  if (found == op.inside.end()) return nullptr;
  const RecordedTensor& output = found->second;
  if (std::ssize(output.rows) != rerun.kernel.rows() ||
      std::ssize(output.columns) != rerun.kernel.columns()) {
    throw kernels::KernelError(
        fmt::format("the inputs give {} another shape than it had", rerun.name));
  }
  return &output;
}

void blame(Judgement& judgement, AtFault at_fault, std::string message) {
  if (at_fault <= judgement.at_fault) return;
  judgement.at_fault = at_fault;
  judgement.message = std::move(message);
}

std::string describe_error(double error) {
  return std::isnan(error) ? "is not finite" : fmt::format("is off by {:.1e}", error);
}

void judge_output(const RecordedOperation& op, const Rerun& rerun, Judgement& judgement) {
  const RecordedTensor* recorded = find_output(op, rerun);
  Precision precision = precision_of(rerun.kernel.dtype());
  if (rerun.computed_in) {
    precision.unit = precision_of(*rerun.computed_in).unit;
    precision.allowed = precision_of(*rerun.computed_in).allowed;
  }
  const Sums sums = add_up(rerun, recorded);
  // Below the normal range, rounding is absolute.
  const double norm =
      std::max({std::sqrt(sums.reference), rerun.least_norm,
                std::sqrt(sums.count + 1) * precision.smallest_step / precision.unit});
  const auto relative = [&](double error) {
    return std::isfinite(error) ? error / norm : not_a_number;
  };
  OutputErrors errors{.name = rerun.name,
                      .kernel = relative(std::sqrt(sums.kernel_error)),
                      .allowed = precision.allowed};
  if (recorded != nullptr && recorded->values) {
    errors.recorded = relative(std::sqrt(sums.recorded_error));
  } else if (recorded != nullptr && recorded->summary) {
    errors.by_norm = true;
    errors.recorded = recorded->summary->non_finite > 0
                          ? not_a_number
                          : relative(std::abs(recorded->summary->norm - std::sqrt(sums.reference)));
  }
  judgement.outputs.push_back(errors);

  if (const auto input = find_non_finite_input(op, std::isnan(errors.kernel))) {
    blame(judgement, AtFault::inputs, *input);
  } else if (!std::isfinite(sums.reference) || sums.peak > precision.largest) {
    blame(judgement, AtFault::inputs,
          fmt::format("from these inputs the true {} reaches {:.3g}, which {} cannot hold",
                      rerun.name, std::isnan(sums.reference) ? not_a_number : sums.peak,
                      name_of(rerun.kernel.dtype())));
  } else if (!(errors.kernel <= errors.allowed)) {
    blame(judgement, AtFault::kernel,
          fmt::format("the kernel's {} {} from finite inputs, here too", rerun.name,
                      describe_error(errors.kernel)));
  } else if (!(errors.recorded.value_or(0) <=
               2 * errors.kernel + 4 * precision.unit + rerun.uncertainty / norm)) {
    blame(judgement, AtFault::kernel,
          fmt::format("the recorded {} {}, but the same inputs give the right result here; so the "
                      "kernel went wrong in that run, or its output was overwritten",
                      rerun.name, describe_error(*errors.recorded)));
  }
}

}  // namespace

Judgement judge(kernels::Device& device, const RecordedOperation& op, Carried& carried) {
  Judgement judgement;
  try {
    for (const Rerun& each : rerun(device, op, carried)) judge_output(op, each, judgement);
  } catch (const kernels::KernelError& error) {
    blame(judgement, AtFault::inputs, error.what());
  }
  return judgement;
}

}  // namespace rankscope::replay
