#pragma once

#include <cstdint>
#include <span>

#include "kernels/reference/matrix.h"

namespace rankscope::kernels::reference {

// What a row is, wherever it is stored.
struct Token {
  int64_t sequence = -1;  // negative for padding
  int64_t position = 0;
};

// Angles are rounded to fp32, which is part of the definition.
Matrix rope(const Matrix& x, std::span<const Token> tokens, std::span<const float> frequencies,
            int64_t head_size);
Matrix rope_backward(const Matrix& grad_y, std::span<const Token> tokens,
                     std::span<const float> frequencies, int64_t head_size);

// A query sees the keys of its own sequence, up to its own position.
struct Attention {
  std::span<const Token> queries, keys;
  int64_t head_size = 0;
  double scale = 0;
};

// A query that sees no key has zeros, and the lowest finite fp32 for its lse.
struct AttentionResult {
  Matrix out, lse;
};

struct AttentionGradients {
  Matrix q, k, v;
};

AttentionResult attention(const Attention& problem, const Matrix& q, const Matrix& k,
                          const Matrix& v);
AttentionGradients attention_backward(const Attention& problem, const Matrix& q, const Matrix& k,
                                      const Matrix& v, const Matrix& grad_out);

}  // namespace rankscope::kernels::reference
