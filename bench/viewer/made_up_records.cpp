#include "bench/viewer/made_up_records.h"

#include <array>
#include <random>

#include "formats/trace/fields.h"

namespace rankscope::bench {
namespace {

namespace f = trace::field;
namespace e = trace::enums;
using trace::Encoder;

// As the recorder's fingerprints.
constexpr size_t sketch_width = 256;
constexpr size_t sample_bands = 8;
constexpr size_t position_bands = 16;
constexpr size_t column_bands = 64;

// Drawing every number anew would take most of the time. Within a chunk these hardly repeat, so
// they compress no better than real ones.
const float* noise_for(uint64_t content) {
  constexpr size_t starts = size_t{1} << 20;
  static const std::vector<float> pool = [] {
    std::mt19937 engine(1);
    std::normal_distribution<float> normal;
    std::vector<float> numbers(starts + 1024);
    for (float& number : numbers) number = normal(engine);
    return numbers;
  }();
  return &pool[content % starts];
}

void write_axis(Encoder& out, uint32_t role, int64_t size, int64_t extent, int64_t start) {
  out.nested(f::placement::axes, [&] {
    out.number(f::axis::role, role);
    out.number(f::axis::size, size);
    out.number(f::axis::extent, extent);
    if (start < 0) return;
    out.nested(f::axis::ranges, [&] {
      out.varint(trace::zigzag(start));
      out.varint(trace::zigzag(size));
    });
  });
}

void write_fingerprint(Encoder& out, const MadeUpTensor& piece, int64_t count) {
  const auto terms = static_cast<float>(piece.terms);
  const float weight =
      piece.term < 0 ? 1 : (static_cast<float>(piece.term) + (terms + 1) / 2) / terms / terms;
  const float* noise = noise_for(piece.content);
  out.number(f::fingerprint::count, count);
  out.real(f::fingerprint::min, weight * (-5.5 + 0.3 * noise[0]));
  out.real(f::fingerprint::max, weight * (5.5 + 0.3 * noise[1]));
  out.real(f::fingerprint::sum, weight * 5000.0 * noise[2]);
  out.real(f::fingerprint::sum_of_squares,
           weight * weight * (static_cast<double>(count) + noise[3]));
  if (piece.bad) {
    out.number(f::fingerprint::nan_count, hidden_size);
    out.nested(f::fingerprint::first_non_finite, [&] {
      out.number(f::coordinate::row, piece.sample < 0 ? 0 : (piece.sample << 28) + 1234);
    });
  }
  out.fixed64(f::fingerprint::hash, scramble(piece.content, piece.term));
  const auto numbers = [&](uint32_t field, size_t size, size_t first, size_t filled) {
    std::array<float, sketch_width> values{};
    for (size_t i = 0; i < filled; ++i) values[first + i] = weight * *noise++;
    if (uint8_t* target = out.delimited(field, size * sizeof(float)))
      std::memcpy(target, values.data(), size * sizeof(float));
  };
  constexpr size_t row_bands = sample_bands * position_bands;
  const size_t band = piece.sample < 0 ? piece.shard : piece.sample % sample_bands;
  numbers(f::fingerprint::sketch, sketch_width, 0, sketch_width);
  numbers(f::fingerprint::row_profile, row_bands, band * position_bands, position_bands);
  numbers(f::fingerprint::column_profile, column_bands, 0, column_bands);
}

}  // namespace

void write_tensor(Encoder& out, const MadeUpTensor& piece) {
  const bool ids = piece.role == e::tensor_role_data;
  const int64_t rows = piece.sample < 0 ? hidden_size / Shape::tp : sequence_length;
  out.text(f::tensor::name, piece.name);
  out.number(f::tensor::role, piece.role);
  out.number(f::tensor::dtype, ids ? e::dtype_i64 : e::dtype_bf16);
  out.number(f::tensor::reduction, piece.term >= 0 ? e::reduction_before
                                   : piece.reduced ? e::reduction_after
                                                   : 0);
  out.nested(f::tensor::placement, [&] {
    if (piece.sample < 0) {
      write_axis(out, e::axis_role_row, rows, hidden_size, piece.shard * rows);
    } else {
      write_axis(out, e::axis_role_token, rows, rows, piece.sample << 28);
    }
    if (!ids) write_axis(out, e::axis_role_column, hidden_size, hidden_size, -1);
    out.text(piece.term < 0 ? f::placement::replicated_over : f::placement::partial_over,
             piece.group);
  });
  out.nested(f::tensor::fingerprint,
             [&] { write_fingerprint(out, piece, rows * (ids ? 1 : hidden_size)); });
}

void write_header(Encoder& out, const Shape& shape, int stage, int replica, int member) {
  constexpr uint64_t start_unix_ns = 1'750'000'000'000'000'000;
  constexpr uint64_t most_skew_ns = 4'000'000;
  const int host = shape.rank_of(stage, replica, 0) / Shape::tp;
  out.text(f::header::run_id, "made-up");
  out.number(f::header::world_size, shape.world());
  out.text(f::header::host, "node" + std::to_string(host));
  out.number(f::header::pid, 4000 + member);
  out.number(f::header::start_unix_ns, start_unix_ns + scramble(host, 1) % most_skew_ns);
  out.number(f::header::level, e::level_fingerprint);
  out.nested(f::header::sketch, [&] {
    out.number(f::sketch_parameters::version, 1);
    out.number(f::sketch_parameters::width, sketch_width);
    out.number(f::sketch_parameters::sample_bands, sample_bands);
    out.number(f::sketch_parameters::position_bands, position_bands);
    out.number(f::sketch_parameters::column_bands, column_bands);
  });
  const auto dimension = [&](const char* name, int size, int place, int first, int stride) {
    out.nested(f::header::groups, [&] {
      out.text(f::group::name, name);
      out.nested(f::group::ranks, [&] {
        for (int i = 0; i < size; ++i) out.varint(first + i * stride);
      });
    });
    if (place < 0) return;
    for (const auto& [field, value] :
         {std::pair(f::header::layout, size), {f::header::coordinates, place}}) {
      out.nested(field, [&, number = value] {
        out.text(f::attribute::key, name);
        out.explicit_number(f::attribute::integer, trace::zigzag(number));
      });
    }
  };
  dimension("tp", Shape::tp, member, shape.rank_of(stage, replica, 0), 1);
  dimension("dp", shape.dp, replica, shape.rank_of(stage, 0, member), Shape::tp);
  dimension("pp", Shape::pp, stage, shape.rank_of(0, replica, member), Shape::tp * shape.dp);
  dimension("world", shape.world(), -1, 0, 1);
}

}  // namespace rankscope::bench
