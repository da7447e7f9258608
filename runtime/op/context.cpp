#include "runtime/op/context.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "runtime/inject/corrupt.h"

namespace rankscope::runtime {
namespace {

RankscopeAxis describe_axis(const Axis& axis, int64_t stride) {
  auto described = sized<RankscopeAxis>();
  described.role = axis.role;
  described.size = axis.size;
  described.stride = stride;
  described.extent = axis.extent;
  if (!axis.ranges.empty()) described.ranges = axis.ranges.data();
  described.range_count = axis.ranges.size();
  if (!axis.indices.empty()) described.indices = axis.indices.data();
  return described;
}

void run_on_device_threads(void* device, void (*task)(void*, size_t), void* argument,
                           size_t count) {
  static_cast<kernels::Device*>(device)->run_on_host(task, argument, count);
}

}  // namespace

std::string describe_place(int rank, const RankscopeWhere& where) {
  std::string text = fmt::format("rank {}", rank);
  if (where.step >= 0) text += fmt::format(", step {}", where.step);
  if (where.site != nullptr && *where.site != '\0') text += fmt::format(", {}", where.site);
  if (where.phase == RANKSCOPE_PHASE_FORWARD || where.phase == RANKSCOPE_PHASE_BACKWARD) {
    text += fmt::format(" ({})", phase_name(where.phase));
  }
  return text;
}

Context::Context(ContextOptions options, kernels::Device& device, Communicator& communicator,
                 const Recorder& recorder)
    : options_(std::move(options)),
      faults_(options_.injections, options_.rank, options_.poison),
      device_(device),
      communicator_(communicator),
      recorder_(recorder) {
  device_.observe_launches(this, options_.target);
}

Context::~Context() { device_.observe_launches(nullptr); }

RankscopeWhere Context::failure_place() const {
  if (!failure_place_) return where_;
  RankscopeWhere place = *failure_place_;
  place.site = failure_site_.c_str();
  return place;
}

// Other faults leave the kernels as they are in a healthy run, where they would otherwise show.
bool Context::observed() const {
  const auto changes_tensors = [&](const Injection& each) {
    return (each.fault <= Fault::unwritten || each.fault == Fault::local_boundaries ||
            each.fault == Fault::merge_sequences) &&
           planted(each.fault);
  };
  return options_.poison || rankscope_wants_tensors(recorder_.get(), &where_) != 0 ||
         std::ranges::any_of(options_.injections, changes_tensors);
}

void Context::metric(const char* name, double value) const {
  rankscope_metric(recorder_.get(), &where_, name, value);
}

Context::Recorded Context::record(const RankscopeWhere& where, const Value& value, const char* name,
                                  int32_t reduction, uint32_t flags) {
  const Placement& placement = value.placement;
  if (placement.row_count() != value.data.rows() ||
      placement.column_count() != value.data.columns()) {
    throw std::logic_error(fmt::format("{} is {}, but placed as [{}, {}]", name,
                                       value.data.describe(), placement.row_count(),
                                       placement.column_count()));
  }
  const bool capture = (flags & RANKSCOPE_TENSOR_CAPTURE) != 0;
  if (!recorder_ || (!capture && rankscope_wants_tensors(recorder_.get(), &where) == 0)) return {};

  std::array<RankscopeAxis, 2> axes{};
  auto tensor = sized<RankscopeTensor>();
  if (placement.rows) {
    axes[tensor.axis_count++] = describe_axis(*placement.rows, value.data.row_stride());
  }
  if (placement.columns) axes[tensor.axis_count++] = describe_axis(*placement.columns, 1);
  tensor.axes = axes.data();
  tensor.flags = flags;
  tensor.name = name;
  tensor.data = value.data.address();
  if (const auto queue = device_.queue()) {
    tensor.device_kind = RANKSCOPE_DEVICE_CUDA;
    tensor.device_index = queue->device_index;
    tensor.stream = queue->stream;
  }
  tensor.run_tasks = run_on_device_threads;
  tensor.pool = &device_;
  tensor.dtype = static_cast<int32_t>(value.data.dtype());
  tensor.role = capture ? RANKSCOPE_ROLE_LOCAL : value.role;
  tensor.reduction = reduction;
  if (size(placement.replicated_over) > 1) {
    tensor.replicated_over = name_of(placement.replicated_over);
  }
  if (size(placement.partial_over) > 1) tensor.partial_over = name_of(placement.partial_over);
  if (value.role == RANKSCOPE_ROLE_ACTIVATION_GRADIENT ||
      value.role == RANKSCOPE_ROLE_PARAMETER_GRADIENT) {
    tensor.scale = loss_scale_;
  }
  uint32_t saw = 0;
  const RankscopeId id = rankscope_tensor(recorder_.get(), &where, &tensor, &saw);
  const bool non_finite = (saw & RANKSCOPE_SAW_NON_FINITE) != 0;
  return {id, non_finite && !std::exchange(seen_non_finite_, true)};
}

void Context::record_buffer(const Value& buffer) {
  RankscopeWhere where = where_;
  where.site = buffer.site;
  record(where, buffer, buffer.name, RANKSCOPE_REDUCTION_NONE);
}

void Context::inject_input(const Value& value) {
  if (!faults_.any()) return;
  unobserved([&] { faults_.on_input(where_, value.name, value.data, value.placement); });
}

void Context::inject_output(const Value& value) {
  if (options_.nudge && where_.phase == RANKSCOPE_PHASE_FORWARD &&
      std::string_view(where_.site) == "embedding") {
    unobserved([&] {
      std::vector<float> values = kernels::to_floats(value.data);
      nudge(values, value.placement, dtype(), where_.step);
      device_.copy(
          kernels::from_floats(device_, dtype(), value.data.rows(), value.data.columns(), values),
          value.data);
    });
  }
  if (!faults_.any()) return;
  unobserved([&] { faults_.on_output(where_, value.name, value.data, value.placement); });
}

void Context::on_launch(const kernels::LaunchPlan& intended, const kernels::Target& target,
                        bool planned) {
  kernels::LaunchPlan plan = intended;
  if (planted(Fault::bad_grid)) plan.grid[1] = 0;
  const std::string error = kernels::launch_error(plan, target);
  // CUPTI sees the launches that are really made.
  if (recorder_ && (planned || !error.empty() || rankscope_traces_kernels(recorder_.get()) == 0)) {
    const std::string kernel(plan.kernel);
    const std::string target_name(target.name);
    auto launch = sized<RankscopeLaunch>();
    launch.planned = planned ? 1 : 0;
    launch.kernel = kernel.c_str();
    launch.target = target_name.c_str();
    launch.error = error.empty() ? nullptr : error.c_str();
    launch.device_kind = target.sm == 0 ? RANKSCOPE_DEVICE_CPU : RANKSCOPE_DEVICE_CUDA;
    std::ranges::copy(plan.grid, launch.grid);
    std::ranges::copy(plan.block, launch.block);
    launch.dynamic_shared_bytes = static_cast<uint64_t>(plan.shared_bytes);
    rankscope_launch(recorder_.get(), &where_, &launch);
  }
  if (!error.empty()) {
    throw TrainingFailure(
        fmt::format("{} cannot be launched on {}: {}", plan.kernel, target.name, error));
  }
}

ScopeGuard::~ScopeGuard() {
  if (std::uncaught_exceptions() > exceptions_ && !context_.failure_place_) {
    context_.failure_place_ = context_.where_;
    context_.failure_site_ = context_.where_.site == nullptr ? "" : context_.where_.site;
  }
  if (scope_) context_.device_.end_range();
  context_.where_ = outer_;
}

ScopeGuard& ScopeGuard::step(int64_t step) {
  context_.where_.step = step;
  return *this;
}

ScopeGuard& ScopeGuard::microbatch(int64_t index) {
  context_.where_.microbatch = static_cast<int32_t>(index);
  return *this;
}

ScopeGuard& ScopeGuard::phase(Phase phase) {
  context_.where_.phase = static_cast<int32_t>(phase);
  return *this;
}

ScopeGuard& ScopeGuard::site(const char* site) {
  context_.where_.site = site;
  return *this;
}

ScopeGuard& ScopeGuard::recomputation() {
  context_.where_.recompute_pass = 1;
  return phase(Phase::forward);
}

ScopeGuard& ScopeGuard::enter(const RankscopeScope& scope) {
  context_.device_.begin_range(context_.where_.site, scope.name);
  const RankscopeId inside =
      scope_.emplace(context_.recorder_, context_.where_, scope).inside().scope;
  // A scope that a filter left out has no id, and its records belong to the one around it.
  if (inside != 0) context_.where_.scope = inside;
  return *this;
}

ScopeGuard& ScopeGuard::enter(const char* name, int32_t kind) {
  auto scope = sized<RankscopeScope>();
  scope.name = name;
  scope.kind = kind;
  return enter(scope);
}

}  // namespace rankscope::runtime
