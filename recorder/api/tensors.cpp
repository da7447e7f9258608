#include "recorder/api/tensors.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <optional>
#include <utility>

#include "formats/base/selection.h"
#include "kernels/fingerprint/fingerprint.h"
#include "recorder/api/gather.h"

namespace rankscope::recorder {
namespace {

using kernels::AxisRole;
using kernels::Fingerprint;
using kernels::PlacedAxis;

static_assert(RANKSCOPE_MAX_AXES == kernels::max_axes);
static_assert(sizeof(RankscopeRange) == sizeof(kernels::IndexRange) &&
              offsetof(RankscopeRange, length) == offsetof(kernels::IndexRange, length));
static_assert(RANKSCOPE_SAW_NON_FINITE == enums::anomaly_non_finite &&
              RANKSCOPE_SAW_NON_FINITE_PADDING == enums::anomaly_non_finite_padding);

constexpr uint64_t max_fragment_bytes = uint64_t{256} << 10;
constexpr uint32_t max_element_bytes = 16;

// The caller's tensor in the fingerprint kernel's terms.
class Described {
 public:
  explicit Described(const RankscopeTensor& tensor) {
    const GivenArray given(tensor.axes, tensor.axis_count);
    if (given.size() != tensor.axis_count || !given.valid()) {
      error_ = "a tensor's axes are missing, or lack their struct_size";
    } else if (given.size() > axes_.size()) {
      error_ = "a tensor has more than 8 axes";
    } else {
      const bool local = (tensor.flags & RANKSCOPE_TENSOR_PLACEMENT_UNKNOWN) != 0;
      for (size_t i = 0; i < given.size(); ++i) axes_[i] = convert(given[i], local);
      const auto dtype = static_cast<kernels::DType>(std::clamp(tensor.dtype, 0, 255));
      placed_ = {tensor.data, dtype, {axes_.data(), given.size()}};
      readable_ = tensor.device_kind == RANKSCOPE_DEVICE_CPU && kernels::size_of(dtype) != 0;
      // Where no element will be read, only the placement has to make sense.
      const kernels::PlacedTensor outline{this, kernels::DType::u8, placed_.axes};
      error_ = kernels::find_placement_error(readable_ ? placed_ : outline);
    }
  }
  Described(const Described&) = delete;
  Described& operator=(const Described&) = delete;

  [[nodiscard]] const char* error() const { return error_; }
  [[nodiscard]] const kernels::PlacedTensor& placed() const { return placed_; }
  // In host memory, and of a dtype that this version knows.
  [[nodiscard]] bool readable() const { return readable_; }
  [[nodiscard]] bool has(AxisRole role) const {
    return std::ranges::count(placed_.axes, role, &PlacedAxis::role) != 0;
  }

 private:
  static PlacedAxis convert(const RankscopeAxis& axis, bool local) {
    const bool known_role = axis.role >= 0 && axis.role <= UINT8_MAX;
    PlacedAxis placed{.role = static_cast<AxisRole>(known_role ? axis.role : UINT8_MAX),
                      .size = axis.size,
                      .stride = axis.stride,
                      .extent = axis.extent == 0 || local ? axis.size : axis.extent};
    if (local) return placed;
    placed.ranges =
        given_span(reinterpret_cast<const kernels::IndexRange*>(axis.ranges), axis.range_count);
    placed.indices = given_span(axis.indices, static_cast<size_t>(std::max<int64_t>(axis.size, 0)));
    return placed;
  }

  std::array<PlacedAxis, kernels::max_axes> axes_;
  kernels::PlacedTensor placed_;
  const char* error_ = nullptr;
  bool readable_ = false;
};

void put_axis(Encoder& out, const PlacedAxis& axis) {
  namespace f = field::axis;
  out.number(f::role, static_cast<uint64_t>(axis.role));
  out.number(f::size, static_cast<uint64_t>(axis.size));
  out.number(f::extent, static_cast<uint64_t>(axis.extent));
  if (!axis.ranges.empty()) {
    out.nested(f::ranges, [&] {
      for (const kernels::IndexRange& range : axis.ranges) {
        out.varint(trace::zigzag(range.start));
        out.varint(trace::zigzag(range.length));
      }
    });
  }
  if (!axis.indices.empty()) {
    out.nested(f::indices, [&] {
      for (const int64_t index : axis.indices) out.varint(trace::zigzag(index));
    });
  }
}

void put_placement(Encoder& out, const RankscopeTensor& tensor, std::span<const PlacedAxis> axes) {
  namespace f = field::placement;
  for (const PlacedAxis& axis : axes) out.nested(f::axes, [&] { put_axis(out, axis); });
  for_each_item(Encoder::view(tensor.replicated_over),
                [&](std::string_view group) { out.text(f::replicated_over, group); });
  for_each_item(Encoder::view(tensor.partial_over),
                [&](std::string_view group) { out.text(f::partial_over, group); });
  out.number(f::unknown, (tensor.flags & RANKSCOPE_TENSOR_PLACEMENT_UNKNOWN) != 0 ? 1 : 0);
}

// Brings the largest number near 1. The limit keeps 2^-exponent a normal double.
int choose_exponent(const Fingerprint& print) {
  double largest = 0;
  for (const auto numbers :
       {std::span<const double>(print.sketch), std::span<const double>(print.row_profile),
        std::span<const double>(print.column_profile)}) {
    for (const double number : numbers) {
      if (std::isfinite(number)) largest = std::max(largest, std::abs(number));
    }
  }
  return largest == 0 ? 0 : std::clamp(std::ilogb(largest), -1000, 1000);
}

void put_scaled(Encoder& out, uint32_t number, std::span<const double> values, double factor) {
  uint8_t* target = out.delimited(number, values.size() * sizeof(float));
  for (size_t i = 0; target != nullptr && i < values.size(); ++i) {
    const auto scaled = static_cast<float>(values[i] * factor);
    std::memcpy(target + i * sizeof scaled, &scaled, sizeof scaled);
  }
}

void put_coordinate(Encoder& out, uint32_t number, const kernels::Coordinate& coordinate) {
  out.nested(number, [&] {
    out.number(field::coordinate::row, coordinate.row);
    out.number(field::coordinate::column, coordinate.column);
  });
}

void put_fingerprint(Encoder& out, const Fingerprint& print, std::span<const float> projections) {
  namespace f = field::fingerprint;
  out.number(f::count, print.count);
  out.real(f::min, print.min);
  out.real(f::max, print.max);
  out.real(f::sum, print.sum);
  out.real(f::sum_of_squares, print.sum_of_squares);
  out.number(f::nan_count, print.nan_count);
  out.number(f::positive_inf_count, print.positive_inf_count);
  out.number(f::negative_inf_count, print.negative_inf_count);
  out.number(f::zero_count, print.zero_count);
  if (print.nan_count + print.positive_inf_count + print.negative_inf_count != 0) {
    put_coordinate(out, f::first_non_finite, print.first_non_finite);
  }
  out.number(f::padding_count, print.padding_count);
  out.number(f::padding_non_finite_count, print.padding_non_finite_count);
  if (print.padding_non_finite_count != 0) {
    put_coordinate(out, f::first_padding_non_finite, print.first_padding_non_finite);
  }
  out.fixed64(f::hash, print.hash);
  const int exponent = choose_exponent(print);
  const double factor = std::ldexp(1.0, -exponent);
  out.signed_number(f::exponent, exponent);
  put_scaled(out, f::sketch, print.sketch, factor);
  put_scaled(out, f::row_profile, print.row_profile, factor);
  put_scaled(out, f::column_profile, print.column_profile, factor);
  if (projections.empty()) return;
  if (uint8_t* target = out.delimited(f::row_projections, projections.size_bytes())) {
    std::memcpy(target, projections.data(), projections.size_bytes());
  }
}

bool has_only_negative_infinity(const Fingerprint& print) {
  return print.negative_inf_count != 0 && print.positive_inf_count == 0;
}

uint32_t flags_for_mask(const Fingerprint& print, uint32_t flags) {
  const bool masked =
      (flags & RANKSCOPE_TENSOR_MAYBE_MASKED) != 0 && has_only_negative_infinity(print);
  return masked ? RANKSCOPE_TENSOR_INFINITY_ALLOWED : 0;
}

bool inherits_mask(uint32_t flags) {
  return (flags & RANKSCOPE_TENSOR_INHERITS_MASK) != 0 &&
         (flags & RANKSCOPE_TENSOR_INFINITY_ALLOWED) == 0;
}

// Padding counts NaN and infinity together, so where infinity is allowed it raises nothing.
uint32_t anomalies_of(Recording& recording, const Fingerprint& print, uint32_t flags) {
  bool allowed = (flags & RANKSCOPE_TENSOR_INFINITY_ALLOWED) != 0;
  const uint64_t infinite = print.positive_inf_count + print.negative_inf_count;
  if (allowed && infinite != 0) recording.has_masks = true;
  // The reader decides. Until then, a job with masks must not look broken in every step.
  allowed =
      allowed || (inherits_mask(flags) && recording.has_masks && has_only_negative_infinity(print));
  uint32_t anomalies = 0;
  if (print.nan_count != 0 || (infinite != 0 && !allowed)) anomalies |= enums::anomaly_non_finite;
  if (print.padding_non_finite_count != 0 && !allowed) {
    anomalies |= enums::anomaly_non_finite_padding;
  }
  return anomalies;
}

// 0 if none are wanted, or if no record could hold them.
size_t count_projections(const Recording& recording, ThreadRing& ring, const RankscopeWhere& where,
                         const RankscopeTensor& tensor, const Described& described) {
  const bool has_tokens = described.has(AxisRole::token) || described.has(AxisRole::sample) ||
                          described.has(AxisRole::position);
  const bool wanted = (tensor.flags & RANKSCOPE_TENSOR_ROW_PROJECTIONS) != 0 ||
                      described.has(AxisRole::unkeyed) ||
                      (has_tokens && recording.settings().row_projection_sites.matches(where.site));
  if (!wanted) return 0;
  const auto rows = static_cast<uint64_t>(kernels::count_rows(described.placed()));
  if (rows <= ring.scratch.size() / 2 / sizeof(float)) return rows;
  ring.count_lost(enums::loss_cause_too_large);
  return 0;
}

Fingerprint read_on_host(ThreadRing& ring, const RankscopeTensor& tensor,
                         const kernels::PlacedTensor& placed, std::span<float> projections) {
  if ((tensor.flags & RANKSCOPE_TENSOR_SAME_AS_LAST) != 0 && ring.last_print &&
      (projections.empty() || projections.size() == ring.last_projections))
    return *ring.last_print;
  ring.last_projections = projections.size();
  return ring.fingerprint_threads->fingerprint(placed, projections,
                                               {tensor.run_tasks, tensor.pool});
}

// After one fragment is dropped the rest are of little use, so they are counted and not tried.
void write_values(Recording& recording, ThreadRing& ring, Priority priority,
                  const RankscopeWhere& where, RankscopeId id, const Elements& elements,
                  uint64_t earlier_elements = 0) {
  const uint64_t total = elements.count();
  const uint64_t each = std::min(max_fragment_bytes, ring.capacity() / 8) / elements.width;
  for (uint64_t first = 0; first < total; first += each) {
    const size_t count = std::min(each, total - first);
    const Envelope envelope{.where = &where, .id = id, .step_only = true};
    const bool written = recording.write(&ring, priority, envelope, [&](Encoder& out) {
      out.nested(field::record::values, [&] {
        out.number(field::values::offset, (earlier_elements + first) * elements.width);
        out.number(field::values::planes, elements.width);
        if (uint8_t* target = out.delimited(field::values::data, count * elements.width)) {
          gather_planes(elements, first, count, target);
        }
      });
    });
    if (written) continue;
    ring.count_lost(
        recording.stopped() ? enums::loss_cause_write_failed : enums::loss_cause_ring_full,
        (total - first - 1) / each);
    return;
  }
}

Priority priority_of(uint32_t flags) {
  return (flags & RANKSCOPE_TENSOR_CAPTURE) != 0 ? Priority::capture : Priority::ordinary;
}

bool write_result(Recording& recording, const OwedResult& owed, const DeviceResult* result) {
  Envelope envelope{.where = &owed.where, .id = owed.id};
  if (result != nullptr) {
    const Fingerprint& print = result->fingerprint;
    envelope.anomalies =
        anomalies_of(recording, print, owed.flags | flags_for_mask(print, owed.flags));
  }
  return recording.write(
      recording.thread_ring(), priority_of(owed.flags), envelope, [&](Encoder& out) {
        out.nested(field::record::tensor_result, [&] {
          if (result == nullptr) return;
          out.nested(field::tensor_result::fingerprint,
                     [&] { put_fingerprint(out, result->fingerprint, result->row_projections); });
          out.number(field::tensor_result::value_bytes, owed.value_count * owed.element_bytes);
        });
      });
}

std::optional<Fingerprint> convert_result(const RankscopeFingerprint& result) {
  Fingerprint print{
      .count = result.count,
      .min = result.min,
      .max = result.max,
      .sum = result.sum,
      .sum_of_squares = result.sum_of_squares,
      .nan_count = result.nan_count,
      .positive_inf_count = result.positive_inf_count,
      .negative_inf_count = result.negative_inf_count,
      .zero_count = result.zero_count,
      .first_non_finite = {result.first_non_finite_row, result.first_non_finite_column},
      .padding_count = result.padding_count,
      .padding_non_finite_count = result.padding_non_finite_count,
      .first_padding_non_finite = {result.first_padding_non_finite_row,
                                   result.first_padding_non_finite_column},
      .hash = result.hash};
  const auto copy = [](const double* source, size_t count, std::span<double> target) {
    if (source == nullptr || count != target.size()) return false;
    std::copy_n(source, count, target.begin());
    return true;
  };
  const bool fits = result.sketch_version == kernels::sketch_version &&
                    copy(result.sketch, result.sketch_count, print.sketch) &&
                    copy(result.row_profile, result.row_profile_count, print.row_profile) &&
                    copy(result.column_profile, result.column_profile_count, print.column_profile);
  return fits ? std::optional(print) : std::nullopt;
}

}  // namespace

bool selects_tensors(const Recording& recording, const RankscopeWhere& where) {
  const Settings& settings = recording.settings();
  return settings.level != RANKSCOPE_LEVEL_EVENTS && recording.selects(where) &&
         (settings.sites.empty() || settings.sites.matches(where.site));
}

RecordedTensor record_tensor(Recording& recording, const RankscopeWhere& where,
                             const RankscopeTensor& tensor, RankscopeId earlier) {
  const Priority priority = priority_of(tensor.flags);
  const bool selected = selects_tensors(recording, where);
  if (!selected && priority != Priority::capture) return {};
  const Described described(tensor);
  if (described.error() != nullptr) {
    recording.refuse(described.error());
    return {};
  }

  ThreadRing* ring = recording.thread_ring();
  const kernels::PlacedTensor& placed = described.placed();
  const Elements elements{placed.data, kernels::size_of(placed.dtype), placed.axes};
  std::optional<Fingerprint> print;
  std::span<float> projections;
  uint64_t value_bytes = 0;
  const bool on_device = tensor.device_kind == RANKSCOPE_DEVICE_CUDA && elements.width != 0 &&
                         recording.settings().read_devices &&
                         (placed.data != nullptr || elements.count() == 0);
  const bool unwritten = (tensor.flags & RANKSCOPE_TENSOR_UNWRITTEN) != 0;
  const bool reads =
      !unwritten && (described.readable() || on_device) && ring != nullptr && !recording.stopped();
  if (reads) {
    projections = {reinterpret_cast<float*>(ring->scratch.data()),
                   count_projections(recording, *ring, where, tensor, described)};
    const uint64_t bytes = elements.count() * elements.width;
    const bool small = kernels::is_integer(placed.dtype) && bytes <= exact_integer_bytes;
    const bool kept = small || (tensor.flags & RANKSCOPE_TENSOR_KEEP_VALUES) != 0;
    if ((selected && (kept || recording.settings().level == RANKSCOPE_LEVEL_FULL)) ||
        (priority == Priority::capture && recording.reserve_capture(bytes))) {
      value_bytes = bytes;
    }
  }
  const Devices::Request request{
      .tensor = placed,
      .queue = {tensor.device_index, tensor.stream},
      .row_projections = !projections.empty(),
      .value_count = on_device && std::exchange(value_bytes, 0) != 0 ? elements.count() : 0,
      .same_as_last = (tensor.flags & RANKSCOPE_TENSOR_SAME_AS_LAST) != 0};
  Devices::Ticket* ticket = nullptr;
  if (reads && on_device) {
    ticket = recording.devices().reserve(ring->stream(), request);
  } else if (ring != nullptr) {
    recording.devices().forget_last(ring->stream());
  }
  if (reads && !on_device) print = read_on_host(*ring, tensor, placed, projections);
  // A pending tensor without a result says that its device stopped there.
  const bool pending =
      unwritten || (on_device ? ticket != nullptr : tensor.device_kind != RANKSCOPE_DEVICE_CPU);

  if (ring != nullptr) ring->last_print = print;
  const uint32_t flags = tensor.flags | (print ? flags_for_mask(*print, tensor.flags) : 0);

  if (earlier != 0 && ticket == nullptr) {
    const DeviceResult result{print.value_or(Fingerprint()), projections};
    const OwedResult owed{where, earlier, flags, elements.width,
                          value_bytes == 0 ? 0 : elements.count()};
    if (write_result(recording, owed, print ? &result : nullptr) && value_bytes != 0)
      write_values(recording, *ring, priority, where, earlier, elements);
    return {};
  }

  const Envelope envelope{.where = &where,
                          .id = earlier != 0 ? earlier : recording.next_id(),
                          .anomalies = print ? anomalies_of(recording, *print, flags) : 0};
  const bool written = earlier != 0 || recording.write(ring, priority, envelope, [&](Encoder& out) {
    out.nested(field::record::tensor, [&] {
      namespace f = field::tensor;
      out.text(f::name, tensor.name);
      out.enumerator(f::role, tensor.role);
      out.enumerator(f::dtype, tensor.dtype);
      out.enumerator(f::reduction, tensor.reduction);
      out.nested(f::placement, [&] { put_placement(out, tensor, placed.axes); });
      if (tensor.scale != 0) out.real(f::scale, tensor.scale);
      if ((flags & RANKSCOPE_TENSOR_LOSS_SCALED) != 0) out.real(f::loss_scale, 1);
      out.number(f::infinity_allowed, (flags & RANKSCOPE_TENSOR_INFINITY_ALLOWED) != 0);
      put_device(out, f::device, tensor.device_kind, tensor.device_index, tensor.stream);
      if (print) out.nested(f::fingerprint, [&] { put_fingerprint(out, *print, projections); });
      out.number(f::inherits_mask, inherits_mask(flags));
      out.number(f::pending, pending);
      out.number(f::value_bytes, value_bytes);
    });
  });
  if (written && value_bytes != 0) {
    write_values(recording, *ring, priority, where, envelope.id, elements);
  }
  if (ticket != nullptr)
    recording.devices().start(*ticket, request, where, written ? envelope.id : 0, tensor.flags);
  const bool excused = print && (flags & RANKSCOPE_TENSOR_INFINITY_ALLOWED) != 0 &&
                       print->positive_inf_count + print->negative_inf_count != 0;
  return {.id = written ? envelope.id : 0,
          .saw = envelope.anomalies | (excused ? RANKSCOPE_SAW_ALLOWED_INFINITY : 0)};
}

void record_tensor_result(Recording& recording, const RankscopeWhere& where, RankscopeId id,
                          const RankscopeFingerprint& result) {
  const std::optional<Fingerprint> print = convert_result(result);
  if (!print) {
    recording.refuse("a tensor result has another sketch version, or arrays of the wrong length");
    return;
  }
  uint64_t value_bytes = result.values == nullptr ? 0 : result.value_bytes;
  const size_t width = std::max<uint32_t>(result.element_bytes, 1);
  if (width > max_element_bytes || value_bytes % width != 0) {
    recording.refuse("a tensor result's values are not whole elements of up to 16 bytes");
    return;
  }
  const bool capture = priority_of(result.flags) == Priority::capture;
  if (capture && !recording.reserve_capture(value_bytes)) value_bytes = 0;
  const DeviceResult whole{*print,
                           given_span(result.row_projections, result.row_projection_count),
                           {static_cast<const std::byte*>(result.values), value_bytes}};
  record_device_result(recording, {where, id, result.flags, width, value_bytes / width}, &whole);
}

void record_device_result(Recording& recording, const OwedResult& owed,
                          const DeviceResult* result) {
  if (owed.first_value == 0 && !write_result(recording, owed, result)) return;
  ThreadRing* ring = recording.thread_ring();
  if (result == nullptr || ring == nullptr) return;
  const PlacedAxis flat{.size = static_cast<int64_t>(result->values.size() / owed.element_bytes),
                        .stride = 1};
  write_values(recording, *ring, priority_of(owed.flags), owed.where, owed.id,
               {result->values.data(), owed.element_bytes, {&flat, 1}}, owed.first_value);
}

}  // namespace rankscope::recorder
