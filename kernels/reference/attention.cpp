#include "kernels/reference/attention.h"

#include <cmath>
#include <limits>

#include "kernels/reference/softmax.h"

namespace rankscope::kernels::reference {
namespace {

Matrix rotate(const Matrix& x, std::span<const Token> tokens, std::span<const float> frequencies,
              int64_t head_size, double sign) {
  const int64_t n = std::ssize(frequencies);
  Matrix y = x;
  for (int64_t row = 0; row < x.rows; ++row) {
    for (int64_t i = 0; i < n; ++i) {
      const double angle = sign * (static_cast<float>(tokens[row].position) * frequencies[i]);
      for (int64_t j = i; j < x.columns; j += head_size) {
        y(row, j) = x(row, j) * std::cos(angle) - x(row, j + n) * std::sin(angle);
        y(row, j + n) = x(row, j) * std::sin(angle) + x(row, j + n) * std::cos(angle);
      }
    }
  }
  return y;
}

// One head of one query, and the keys that it sees.
struct Query {
  int64_t row = 0;
  int64_t head = 0;
  int64_t column = 0;      // the head's first in q
  int64_t key_column = 0;  // and in k
  std::vector<int64_t> keys;
  std::vector<double> scores;
};

template <class Visit>
void for_each_query(const Attention& problem, const Matrix& q, const Matrix& k, Visit visit) {
  const int64_t n = problem.head_size;
  for (int64_t row = 0; row < q.rows; ++row) {
    const Token token = problem.queries[row];
    Query query{.row = row};
    for (int64_t key = 0; token.sequence >= 0 && key < k.rows; ++key) {
      const Token other = problem.keys[key];
      if (other.sequence == token.sequence && other.position <= token.position) {
        query.keys.push_back(key);
      }
    }
    for (; !query.keys.empty() && query.head < q.columns / n; ++query.head) {
      query.column = query.head * n;
      query.key_column = query.head / (q.columns / k.columns) * n;
      query.scores.clear();
      for (const int64_t key : query.keys) {
        double dot = 0;
        for (int64_t i = 0; i < n; ++i) {
          dot += q(row, query.column + i) * k(key, query.key_column + i);
        }
        query.scores.push_back(dot * problem.scale);
      }
      visit(query);
    }
  }
}

}  // namespace

Matrix rope(const Matrix& x, std::span<const Token> tokens, std::span<const float> frequencies,
            int64_t head_size) {
  return rotate(x, tokens, frequencies, head_size, 1);
}

Matrix rope_backward(const Matrix& grad_y, std::span<const Token> tokens,
                     std::span<const float> frequencies, int64_t head_size) {
  return rotate(grad_y, tokens, frequencies, head_size, -1);
}

AttentionResult attention(const Attention& problem, const Matrix& q, const Matrix& k,
                          const Matrix& v) {
  AttentionResult result{Matrix(q.rows, q.columns), Matrix(q.rows, q.columns / problem.head_size,
                                                           std::numeric_limits<float>::lowest())};
  for_each_query(problem, q, k, [&](const Query& query) {
    result.lse(query.row, query.head) = log_sum_exp(query.scores);
    const std::vector<double> p = softmax(query.scores);
    for (size_t j = 0; j < p.size(); ++j) {
      for (int64_t i = 0; i < problem.head_size; ++i) {
        result.out(query.row, query.column + i) += p[j] * v(query.keys[j], query.key_column + i);
      }
    }
  });
  return result;
}

AttentionGradients attention_backward(const Attention& problem, const Matrix& q, const Matrix& k,
                                      const Matrix& v, const Matrix& grad_out) {
  AttentionGradients grad{Matrix(q.rows, q.columns), Matrix(k.rows, k.columns),
                          Matrix(v.rows, v.columns)};
  for_each_query(problem, q, k, [&](const Query& query) {
    const std::vector<double> p = softmax(query.scores);
    std::vector<double> grad_p(p.size());
    for (size_t j = 0; j < p.size(); ++j) {
      for (int64_t i = 0; i < problem.head_size; ++i) {
        const double g = grad_out(query.row, query.column + i);
        grad_p[j] += g * v(query.keys[j], query.key_column + i);
        grad.v(query.keys[j], query.key_column + i) += p[j] * g;
      }
    }
    const std::vector<double> grad_scores = softmax_backward(p, grad_p);
    for (size_t j = 0; j < p.size(); ++j) {
      const double g = grad_scores[j] * problem.scale;
      for (int64_t i = 0; i < problem.head_size; ++i) {
        grad.q(query.row, query.column + i) += g * k(query.keys[j], query.key_column + i);
        grad.k(query.keys[j], query.key_column + i) += g * q(query.row, query.column + i);
      }
    }
  });
  return grad;
}

}  // namespace rankscope::kernels::reference
