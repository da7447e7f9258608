#include "runtime/model/parameter.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <utility>

namespace rankscope::runtime {
namespace {

// Box and Muller's method, on a hash of the coordinates instead of a stream of random numbers.
float normal_at(uint64_t key, int64_t row, int64_t column) {
  const std::array<int64_t, 2> coordinates = {row, column};
  const uint64_t bits = XXH3_64bits_withSeed(coordinates.data(), sizeof(coordinates), key);
  constexpr float unit = 0x1p-24F;
  const float radius = static_cast<float>((bits >> 40) + 1) * unit;
  const float turn = static_cast<float>(bits & 0xffffff) * unit;
  return std::sqrt(-2 * std::log(radius)) * std::cos(2 * std::numbers::pi_v<float> * turn);
}

}  // namespace

std::vector<float> read_piece(const ParameterSpec& spec, const PartReader& read) {
  const int64_t columns = spec.placement.column_count();
  std::vector<float> piece(spec.placement.row_count() * columns);
  // Parts either span whole rows or lie in a single one, so each is contiguous.
  for (const ParameterPart& part : spec.parts) {
    read(part, std::span(piece).subspan(part.local_row * columns + part.local_column,
                                        part.rows.length * part.columns.length));
  }
  return piece;
}

std::vector<float> random_piece(const ParameterSpec& spec, uint64_t seed) {
  return read_piece(spec, [&](const ParameterPart& part, std::span<float> out) {
    if (spec.initial != Initial::normal) {
      std::ranges::fill(out, spec.initial == Initial::ones ? 1.0F : 0.0F);
      return;
    }
    const uint64_t key = XXH3_64bits_withSeed(part.tensor.data(), part.tensor.size(), seed);
    const auto deviation = static_cast<float>(spec.deviation);
    auto next = out.begin();
    for (int64_t row = 0; row < part.rows.length; ++row) {
      for (int64_t column = 0; column < part.columns.length; ++column) {
        *next++ = deviation * normal_at(key, part.rows.start + row, part.columns.start + column);
      }
    }
  });
}

Parameter::Parameter(ParameterSpec spec, Context& context)
    : context_(context), spec_(std::move(spec)) {
  weight_ = {context.allocate(context.dtype(), spec_.placement), spec_.placement,
             spec_.site.c_str(), spec_.name.c_str(), RANKSCOPE_ROLE_PARAMETER};
  gradient_ = context.allocate(DType::f32, spec_.placement);
}

kernels::Write Parameter::add_term(const Values& sources, int64_t rows) {
  const bool first = terms_.sources.empty() || context_.planted(Fault::wipe_accumulation);
  for (const Value& source : sources) terms_.sources.push_back(source.reference());
  terms_.rows += rows;
  return first ? kernels::Write::overwrite : kernels::Write::accumulate;
}

Parameter::Terms Parameter::take_terms() { return std::exchange(terms_, {}); }

Parameters::Parameters(std::vector<ParameterSpec> specs, Context& context) {
  for (ParameterSpec& spec : specs) all_.emplace_back(std::move(spec), context);
}

Parameter* Parameters::find(std::string_view site, std::string_view name) {
  const auto found = std::ranges::find_if(all_, [&](const Parameter& parameter) {
    return parameter.spec().site == site && parameter.spec().name == name;
  });
  return found == all_.end() ? nullptr : &*found;
}

Parameter& Parameters::at(std::string_view site, std::string_view name) {
  Parameter* parameter = find(site, name);
  if (parameter == nullptr) {
    throw std::logic_error("no parameter " + std::string(site) + "." + std::string(name));
  }
  return *parameter;
}

}  // namespace rankscope::runtime
