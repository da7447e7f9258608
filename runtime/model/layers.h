// The small layers. Each backward() takes what its forward() read, and adds to the gradients of its
// parameters.
#pragma once

#include <string>

#include "runtime/model/batch.h"
#include "runtime/model/parameter.h"
#include "runtime/op/operation.h"

namespace rankscope::runtime {

// A residual connection, or in the backward pass the sum of two gradients.
Value add(Context& context, const char* site, const Value& a, const Value& b,
          const OutputTraits& traits = {});

class RmsNorm {
 public:
  RmsNorm(Context& context, Parameter& weight, double epsilon);

  [[nodiscard]] Value forward(const Value& x) const;
  // Writes to `into` if it is given.
  [[nodiscard]] Value backward(const Value& x, const Value& grad, Tensor into = {}) const;

 private:
  Context& context_;
  Parameter& weight_;
  float epsilon_;
};

// What the TP ranks share out. Splitting the inputs makes the output a partial sum, and splitting
// the outputs makes the input's gradient one.
enum class Split : uint8_t { outputs, inputs };

class Linear {
 public:
  // `weight` belongs to another site if it is tied. `bias` may be null.
  Linear(Context& context, std::string site, Parameter& weight, Parameter* bias, Split split);
  Linear(Context& context, const std::string& site, Parameters& parameters, Split split,
         int32_t operation_class = RANKSCOPE_CLASS_OTHER);

  [[nodiscard]] Value forward(const Value& x) const;
  [[nodiscard]] Value backward(const Value& x, const Value& grad) const;
  // For a gradient whose columns several operations wrote.
  [[nodiscard]] Value backward(const Value& x, const Tensor& grad, const Values& grad_parts) const;

 private:
  Context& context_;
  std::string site_;
  Parameter& weight_;
  Parameter* bias_;
  Split split_;
  AxisRef outputs_;
  int32_t class_ = RANKSCOPE_CLASS_OTHER;
};

// SwiGLU. It takes and returns values of the residual stream.
class Mlp {
 public:
  struct Saved {
    Value input;
    Value gate_up;
    Value activated;
  };

  Mlp(Context& context, const std::string& site, Parameters& parameters);

  Value forward(const Batch& batch, const Value& x, Saved& saved) const;
  [[nodiscard]] Value backward(const Batch& batch, const Saved& saved, const Value& grad) const;

 private:
  Context& context_;
  std::string act_site_;
  Linear fc1_;
  Linear fc2_;
  AxisRef columns_;
};

}  // namespace rankscope::runtime
