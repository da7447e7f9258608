// Which piece of which parameter a rank holds, in the trace's coordinates and in Hugging Face's.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/model/config.h"
#include "runtime/parallel/placement.h"

namespace rankscope::runtime {

// A rectangle of a Hugging Face tensor. A vector is one row.
struct ParameterPart {
  std::string tensor;
  Share rows;
  Share columns;
  // Where it lies in the rank's piece. What no part covers is padding.
  int64_t local_row = 0;
  int64_t local_column = 0;
};

enum class Initial : uint8_t { normal, ones, zeros };

struct ParameterSpec {
  std::string site;
  std::string name;
  // `replicated_over` is everyone who holds this piece. Vectors have no row axis.
  Placement placement;
  // Those whose gradients add up. Either all who hold the piece, or one rank of each TP group.
  Group gradient_group = Group::dp_cp;
  std::vector<ParameterPart> parts;
  Initial initial = Initial::normal;
  double deviation = 0;
  std::string tied;  // its other full name, if it has one

  [[nodiscard]] std::string full_name() const { return site + "." + name; }
};

// The rows of the vocabulary on each TP rank, padding included.
int64_t vocabulary_share(const ModelConfig& config, int tp, int multiple);

// In an order that all ranks agree on, for the parameters that they have in common.
std::vector<ParameterSpec> parameter_specs(const ModelConfig& config, int vocab_multiple,
                                           const Layout& layout, int rank);

}  // namespace rankscope::runtime
