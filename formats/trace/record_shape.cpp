#include "formats/trace/record_shape.h"

#include <xxhash.h>

#include <bit>

#include "formats/trace/upgrade.h"

namespace rankscope::trace {
namespace {

namespace f = trace::field;

template <typename Visit>
bool for_each_field(ByteSpan message, const Visit& visit) {
  Decoder decoder(message);
  while (const auto field = decoder.next()) visit(*field);
  return !decoder.failed();
}

// A repeated field comes packed, or one element at a time.
template <typename Visit>
void for_each_id(const WireField& field, const Visit& visit) {
  if (field.bytes.data() == nullptr) return visit(field.value);
  uint64_t id = 0;
  unsigned shift = 0;
  for (const uint8_t byte : field.bytes) {
    id |= shift < 64 ? uint64_t{byte & 0x7fU} << shift : 0;
    shift += 7;
    if (byte >= 0x80) continue;
    visit(id);
    id = shift = 0;
  }
}

// In format 1.0, this one says how far an operation's inputs may be trusted.
bool is_structural(const WireField& attribute) {
  return as_text(find_field(attribute.bytes, f::attribute::key).bytes) == inferred_inputs_key;
}

uint32_t fingerprint_field(uint32_t kind) {
  return kind == f::record::tensor ? f::tensor::fingerprint : f::tensor_result::fingerprint;
}

template <typename... Numbers>
constexpr uint64_t field_set(Numbers... numbers) {
  return ((uint64_t{1} << numbers) | ...);
}

constexpr uint64_t fingerprint_numbers =
    field_set(f::fingerprint::min, f::fingerprint::max, f::fingerprint::sum,
              f::fingerprint::sum_of_squares, f::fingerprint::zero_count, f::fingerprint::hash,
              f::fingerprint::exponent, f::fingerprint::sketch, f::fingerprint::row_profile,
              f::fingerprint::column_profile, f::fingerprint::row_projections);

class Hash {
 public:
  void add(uint64_t value) {
    const auto product = static_cast<__uint128_t>(state_ ^ value) * 0x9e3779b97f4a7c15;
    state_ = static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
    state_ += 0x2545f4914f6cdd1d;
  }
  void add(const void* bytes, size_t size) { add(XXH3_64bits(bytes, size)); }
  void add(const WireField& field) {
    add(field.number);
    field.bytes.empty() ? add(field.value) : add(field.bytes.data(), field.bytes.size());
  }

  void add_all_but(ByteSpan message, uint64_t numbers) {
    add(for_each_field(message, [&](const WireField& field) {
      if (field.number >= 64 || (numbers >> field.number & 1) == 0) add(field);
    }));
  }

  [[nodiscard]] uint64_t value() const { return state_; }

 private:
  uint64_t state_ = 1;
};

// Returns false if the field is no packed array of floats.
bool copy_floats(const WireField& field, google::protobuf::RepeatedField<float>& to) {
  if (field.bytes.data() == nullptr || field.bytes.size() % sizeof(float) != 0) return false;
  const auto count = static_cast<int>(field.bytes.size() / sizeof(float));
  if (count == 0) return true;
  to.Reserve(to.size() + count);
  std::memcpy(to.AddNAlreadyReserved(count), field.bytes.data(), field.bytes.size());
  return true;
}

bool copy_fingerprint(ByteSpan bytes, Fingerprint& to, bool with_profiles) {
  namespace p = f::fingerprint;
  // A writer may leave out what is zero.
  to.clear_min();
  to.clear_max();
  to.clear_sum();
  to.clear_sum_of_squares();
  to.clear_zero_count();
  to.clear_hash();
  to.clear_exponent();
  to.clear_sketch();
  to.clear_row_profile();
  to.clear_column_profile();
  to.clear_row_projections();
  bool plain = true;
  const auto copy = [&](const WireField& field) {
    const auto real = std::bit_cast<double>(field.value);
    switch (field.number) {
      case p::min:
        return to.set_min(real);
      case p::max:
        return to.set_max(real);
      case p::sum:
        return to.set_sum(real);
      case p::sum_of_squares:
        return to.set_sum_of_squares(real);
      case p::zero_count:
        return to.set_zero_count(field.value);
      case p::hash:
        return to.set_hash(field.value);
      case p::exponent:
        return to.set_exponent(static_cast<int32_t>(unzigzag(field.value)));
      case p::sketch:
        plain &= copy_floats(field, *to.mutable_sketch());
        return;
      case p::row_profile:
        plain &= !with_profiles || copy_floats(field, *to.mutable_row_profile());
        return;
      case p::column_profile:
        plain &= !with_profiles || copy_floats(field, *to.mutable_column_profile());
        return;
      case p::row_projections:
        plain &= copy_floats(field, *to.mutable_row_projections());
        return;
      default:
        return;
    }
  };
  return for_each_field(bytes, copy) && plain;
}

bool copy_times(ByteSpan bytes, Completion& to) {
  to.clear_device_start_ns();
  to.clear_device_end_ns();
  return for_each_field(bytes, [&](const WireField& field) {
    if (field.number == f::completion::device_start_ns) to.set_device_start_ns(field.value);
    if (field.number == f::completion::device_end_ns) to.set_device_end_ns(field.value);
  });
}

void copy_ids(ByteSpan message, uint32_t number, google::protobuf::RepeatedField<uint64_t>& to) {
  to.Clear();
  for_each_field(message, [&](const WireField& field) {
    if (field.number == number) for_each_id(field, [&](uint64_t id) { to.Add(id); });
  });
}

void prefetch(const void* start, size_t size) {
  constexpr size_t line = 64;
  for (size_t offset = 0; offset < size; offset += line)
    __builtin_prefetch(static_cast<const char*>(start) + offset);
}

}  // namespace

[[gnu::flatten]] RecordShape shape_of(const RecordHead& head, const StepIds& ids) {
  const auto distance = [&](uint64_t id) { return id < ids.first ? 0 : id - ids.first + 1; };
  const auto pair = [](uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; };
  Hash hash;
  Hash details;
  hash.add(distance(head.id));
  hash.add(distance(head.scope));
  hash.add(pair(head.microbatch, head.phase));
  hash.add(pair(head.call, head.recompute_pass));
  hash.add(pair(head.virtual_stage, head.anomalies));
  hash.add(head.kind);
  if (!head.site.empty()) hash.add(head.site.data(), head.site.size());
  const auto add_input = [&](uint64_t id) {
    hash.add(id < ids.first ? ids.shape_of_earlier(id) : distance(id));
  };
  switch (head.kind) {
    case f::record::scope_begin:
      hash.add(for_each_field(head.body, [&](const WireField& field) {
        if (field.number == f::scope_begin::inputs) return for_each_id(field, add_input);
        const bool detail = field.number == f::scope_begin::reduction_length ||
                            (field.number == f::scope_begin::attributes && !is_structural(field));
        (detail ? details : hash).add(field);
      }));
      break;
    case f::record::collective:
      hash.add(for_each_field(head.body, [&](const WireField& field) {
        if (field.number == f::collective::inputs) return for_each_id(field, add_input);
        if (field.number != f::collective::sequence) hash.add(field);
      }));
      break;
    case f::record::launch: {
      const bool refused = !find_field(head.body, f::launch::error).bytes.empty();
      (refused ? hash : details).add(head.body.data(), head.body.size());
      break;
    }
    case f::record::decision:
      hash.add(for_each_field(head.body, [&](const WireField& field) {
        (field.number == f::decision::attributes ? details : hash).add(field);
      }));
      break;
    case f::record::tensor:
    case f::record::tensor_result:
      hash.add(for_each_field(head.body, [&](const WireField& field) {
        if (field.number != fingerprint_field(head.kind)) return hash.add(field);
        hash.add_all_but(field.bytes, fingerprint_numbers);
      }));
      break;
    case f::record::completion:
      hash.add_all_but(head.body,
                       field_set(f::completion::device_start_ns, f::completion::device_end_ns));
      break;
    case f::record::metric:
      hash.add_all_but(head.body, field_set(f::metric::value));
      break;
    default:
      if (!head.body.empty()) hash.add(head.body.data(), head.body.size());
  }
  return {hash.value(), details.value()};
}

void prefetch_sketch(const Tensor& tensor) {
  const auto& sketch = tensor.fingerprint().sketch();
  prefetch(sketch.data(), sketch.size() * sizeof(float));
}

void prefetch_numbers(std::span<const Record> records) {
  // Each pointer can be followed only once the one before it has arrived.
  constexpr size_t stride = 6;
  if (records.size() <= 3 * stride) return;
  const Record& far = records[3 * stride];
  if (far.has_completion()) __builtin_prefetch(&far.completion(), 1);
  if (far.has_scope_begin()) __builtin_prefetch(&far.scope_begin(), 1);
  if (far.has_collective()) prefetch(&far.collective(), sizeof(Collective));
  if (far.has_tensor()) prefetch(&far.tensor(), sizeof(Tensor));
  if (const Record& nearer = records[2 * stride]; nearer.has_tensor())
    prefetch(&nearer.tensor().fingerprint(), sizeof(Fingerprint));
  if (records[stride].has_tensor()) prefetch_sketch(records[stride].tensor());
}

[[gnu::flatten]] bool copy_numbers(const RecordHead& from, Record& to, bool with_profiles) {
  const auto field = [&](uint32_t number) { return find_field(from.body, number); };
  to.set_time_ns(from.time_ns);
  to.set_id(from.id);
  to.set_scope(from.scope);
  to.set_step(from.step);
  switch (from.kind) {
    case f::record::scope_begin:
      copy_ids(from.body, f::scope_begin::inputs, *to.mutable_scope_begin()->mutable_inputs());
      return true;
    case f::record::collective:
      copy_ids(from.body, f::collective::inputs, *to.mutable_collective()->mutable_inputs());
      to.mutable_collective()->set_sequence(field(f::collective::sequence).value);
      return true;
    case f::record::tensor: {
      const WireField print = field(f::tensor::fingerprint);
      return print.number == 0 ||
             copy_fingerprint(print.bytes, *to.mutable_tensor()->mutable_fingerprint(),
                              with_profiles);
    }
    case f::record::tensor_result:
      return false;  // It has handed its fingerprint to its tensor.
    case f::record::completion:
      return copy_times(from.body, *to.mutable_completion());
    case f::record::metric:
      to.mutable_metric()->set_value(std::bit_cast<double>(field(f::metric::value).value));
      return true;
    default:
      return true;
  }
}

bool read_bare_launch(const RecordHead& head, Record& record) {
  if (head.kind != f::record::launch || !find_field(head.body, f::launch::error).bytes.empty())
    return false;
  record.Clear();
  copy_numbers(head, record, false);
  record.set_microbatch(head.microbatch);
  record.set_phase(static_cast<Phase>(head.phase));
  record.set_site(head.site.data(), head.site.size());
  record.set_call(head.call);
  record.set_recompute_pass(head.recompute_pass);
  record.mutable_launch();
  return true;
}

bool is_completed_later(const RecordHead& head) {
  return head.kind == f::record::launch ||
         (head.kind == f::record::tensor &&
          find_field(head.body, f::tensor::fingerprint).number == 0);
}

}  // namespace rankscope::trace
