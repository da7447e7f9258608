#include "viewer/diff/align/samples.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <span>

#include "formats/trace/conventions.h"

namespace rankscope::analysis {
namespace {

constexpr int64_t most_positions = int64_t{1} << 24;
// Beyond these, equal samples are compared at some of their tokens, and then taken in order.
constexpr int64_t most_work = 100'000'000;
constexpr size_t most_pairs = 4'000'000;

// One number for each token of each sample.
using Rows = std::map<int64_t, std::vector<float>>;

bool is_keyed(const WholeTensor* tensor) {
  return tensor != nullptr && !tensor->is_local() && !tensor->pending &&
         has_tokens(tensor->placement()) &&
         !tensor->sample().fingerprint().row_projections().empty();
}

// The row projections, or with `exact` the values of a tensor that has one integer a token.
Rows rows_of(const WholeTensor* tensor, bool exact = false) {
  Rows rows;
  if (!is_keyed(tensor)) return rows;
  for (const Shard& shard : tensor->shards) {
    const Event piece = variants_of(shard).front().front();
    const std::vector<int64_t> keys = row_keys(piece.placement());
    const auto& projections = piece.fingerprint().row_projections();
    const auto values = exact ? piece.integers() : std::nullopt;
    if (projections.size() != std::ssize(keys) ||
        (exact && (!values || values->size() != keys.size()))) {
      return {};
    }
    for (int i = 0; i < projections.size(); ++i) {
      if (keys[i] < 0) continue;
      const Token token = Token::from_key(keys[i]);
      if (token.position >= most_positions) return {};
      std::vector<float>& row = rows[token.sample];
      row.resize(std::max<size_t>(row.size(), token.position + 1));
      const double value = exact ? static_cast<double>((*values)[i]) : projections[i];
      if (std::isfinite(value))
        row[token.position] += static_cast<float>(value / scale_of(piece.tensor()));
    }
  }
  return rows;
}

const WholeTensor* find_data(const Assembly& assembly, std::string_view name) {
  for (const auto& [key, tensor] : assembly.tensors()) {
    if (key.name == name && role_of(tensor) == trace::TENSOR_ROLE_DATA && is_keyed(&tensor))
      return &tensor;
  }
  return nullptr;
}

// Empty unless the rows cover the sequence.
std::span<const float> part_of(const Rows& rows, const Sequence& sequence) {
  const auto row = rows.find(sequence.sample);
  if (row == rows.end() || std::ssize(row->second) < sequence.first + sequence.length) return {};
  return std::span(row->second).subspan(sequence.first, sequence.length);
}

struct Batch {
  Rows content;
  std::vector<Rows> other_data;
  Rows gradient;  // of norm 1
  std::vector<Sequence> sequences;
};

Rows normalised(Rows rows) {
  double squares = 0;
  for (const auto& [sample, row] : rows) {
    for (const float value : row) squares += double{value} * value;
  }
  for (auto& [sample, row] : rows) {
    for (float& value : row)
      value = squares > 0 ? static_cast<float>(value / std::sqrt(squares)) : 0;
  }
  return rows;
}

std::vector<Sequence> whole_samples(const Rows& content) {
  std::vector<Sequence> sequences;
  for (const auto& [sample, row] : content) sequences.push_back({sample, 0, std::ssize(row)});
  return sequences;
}

// Without masked tokens at either end, or an end that no loss counts; split where positions
// restart.
std::vector<Sequence> documents(const Assembly& assembly, const Rows& content) {
  const auto values = [&](std::string_view name) {
    return rows_of(find_data(assembly, name), true);
  };
  const Rows masks = values(trace::tensor_names::attention_mask);
  const Rows positions = values(trace::tensor_names::positions);
  const Rows labels = values(trace::tensor_names::labels);
  const Rows counted = rows_of(find_data(assembly, trace::tensor_names::loss_mask));
  std::vector<Sequence> sequences;
  for (const Sequence& whole : whole_samples(content)) {
    const auto mask = part_of(masks, whole);
    const auto position = part_of(positions, whole);
    const auto label = part_of(labels, whole);
    const auto weight = part_of(counted, whole);
    const auto is_zero = [](std::span<const float> row, int64_t i) {
      return !row.empty() && row[i] == 0;
    };
    int64_t first = 0;
    while (first < whole.length && is_zero(mask, first)) ++first;
    for (int64_t next = first + 1; next <= whole.length; ++next) {
      if (next < whole.length && !is_zero(position, next)) continue;
      int64_t end = next;
      while (end > first && (is_zero(mask, end - 1) || is_zero(weight, end - 1) ||
                             (!label.empty() && label[end - 1] < 0))) {
        --end;
      }
      if (end > first) sequences.push_back({whole.sample, first, end - first});
      first = next;
    }
  }
  return sequences;
}

// Sequences of both runs that may be matched with each other.
struct Candidates {
  std::vector<Sequence> a;
  std::vector<Sequence> b;
};

std::vector<Candidates> group_by_content(const Batch& a, const Batch& b) {
  const auto before = [](std::span<const float> x, std::span<const float> y) {
    return std::ranges::lexicographical_compare(x, y);
  };
  std::map<std::span<const float>, Candidates, decltype(before)> by_content;
  for (const Sequence& one : a.sequences) by_content[part_of(a.content, one)].a.push_back(one);
  for (const Sequence& one : b.sequences) by_content[part_of(b.content, one)].b.push_back(one);
  std::vector<Candidates> groups;
  for (auto& [content, group] : by_content) groups.push_back(std::move(group));
  return groups;
}

// The share of the larger batch that has an equal in the other.
double share_in_common(const Batch& a, const Batch& b) {
  size_t common = 0;
  for (const Candidates& group : group_by_content(a, b))
    common += std::min(group.a.size(), group.b.size());
  return static_cast<double>(common) /
         static_cast<double>(std::max({a.sequences.size(), b.sequences.size(), size_t{1}}));
}

bool hold_same_tokens(const Rows& a, const Rows& b) {
  const auto sorted = [](const Rows& rows) {
    std::vector<float> all;
    for (const auto& [sample, row] : rows) all.insert(all.end(), row.begin(), row.end());
    std::ranges::sort(all);
    return all;
  };
  return sorted(a) == sorted(b);
}

struct Cost {
  double content = 0;
  double other_data = 0;
  double gradient = 0;
  auto operator<=>(const Cost&) const = default;
};

class Matcher {
 public:
  Matcher(const Batch& a, const Batch& b) : a_(a), b_(b) {}

  // Pairs of a's sequence and b's. Those without a partner are left in the group.
  std::vector<std::pair<Sequence, Sequence>> match(Candidates& group) {
    const size_t count = group.a.size() * group.b.size();
    if (count == 0) return {};
    stride_ = 1 + static_cast<int64_t>(count) * group.a.front().length / most_work;
    const Pairs pairs = count == 1 || count > most_pairs ? in_order(group) : cheapest(group);
    std::vector<std::pair<Sequence, Sequence>> matched;
    for (const auto& [i, j] : pairs) {
      matched.emplace_back(group.a[i], group.b[j]);
      group.a[i].length = group.b[j].length = 0;
    }
    for (auto* side : {&group.a, &group.b})
      std::erase_if(*side, [](const Sequence& one) { return one.length == 0; });
    return matched;
  }

 private:
  using Pairs = std::vector<std::pair<size_t, size_t>>;

  static Pairs in_order(const Candidates& group) {
    Pairs pairs;
    for (size_t i = 0; i < std::min(group.a.size(), group.b.size()); ++i) pairs.emplace_back(i, i);
    return pairs;
  }

  template <typename Term>
  double mean(std::span<const float> x, std::span<const float> y, const Term& term) const {
    double sum = 0;
    double count = 0;
    for (size_t i = 0; i < std::min(x.size(), y.size()); i += stride_, ++count)
      sum += term(double{x[i]}, double{y[i]});
    return count > 0 ? sum / count : 0;
  }

  [[nodiscard]] Cost cost(const Sequence& x, const Sequence& y) const {
    // Inputs in floating point may have been rounded otherwise.
    const auto differs = [](double p, double q) {
      return p == q ? 0 : std::abs(p - q) < 0.02 * std::abs(p) ? 0.1 : 1;
    };
    Cost cost{mean(part_of(a_.content, x), part_of(b_.content, y), differs)};
    // Samples that differ in most tokens are unrelated, and all such pairs cost the same.
    if (cost.content > 0.5) return {1};
    for (size_t i = 0; i < a_.other_data.size(); ++i)
      cost.other_data += mean(part_of(a_.other_data[i], x), part_of(b_.other_data[i], y), differs);
    cost.gradient = mean(part_of(a_.gradient, x), part_of(b_.gradient, y),
                         [](double p, double q) { return (p - q) * (p - q); });
    return cost;
  }

  [[nodiscard]] Cost total(const Candidates& group, const Pairs& pairs) const {
    Cost sum;
    for (const auto& [i, j] : pairs) {
      const Cost own = cost(group.a[i], group.b[j]);
      sum = {sum.content + own.content, sum.other_data + own.other_data,
             sum.gradient + own.gradient};
    }
    return sum;
  }

  [[nodiscard]] Pairs cheapest(const Candidates& group) const {
    std::vector<std::tuple<Cost, bool, size_t, size_t>> options;
    for (size_t i = 0; i < group.a.size(); ++i) {
      for (size_t j = 0; j < group.b.size(); ++j)
        options.emplace_back(cost(group.a[i], group.b[j]), group.a[i] != group.b[j], i, j);
    }
    std::sort(options.begin(), options.end());
    std::vector<bool> taken_a(group.a.size());
    std::vector<bool> taken_b(group.b.size());
    Pairs pairs;
    for (const auto& [cost, moved, i, j] : options) {
      if (taken_a[i] || taken_b[j]) continue;
      taken_a[i] = taken_b[j] = true;
      pairs.emplace_back(i, j);
    }
    if (group.a != group.b) return pairs;
    // Among samples that are alike in every way, rounding must not reorder them.
    const Cost best = total(group, pairs);
    const Cost unmoved = total(group, in_order(group));
    const bool as_good = unmoved.content <= best.content && unmoved.other_data <= best.other_data &&
                         unmoved.gradient <= 4 * best.gradient + 1e-18;
    return as_good ? in_order(group) : pairs;
  }

  const Batch& a_;
  const Batch& b_;
  size_t stride_ = 1;
};

void pair_up(const Batch& a, const Batch& b, SampleMatch& match) {
  match.same_keys = !match.trimmed && a.sequences == b.sequences;
  Matcher matcher(a, b);
  const auto add = [&](Candidates& group) {
    for (const auto& [to, from] : matcher.match(group)) {
      match.b.add(from, to);
      match.same_keys = match.same_keys && from == to;
    }
  };
  Candidates rest;
  for (Candidates& group : group_by_content(a, b)) {
    add(group);
    rest.a.insert(rest.a.end(), group.a.begin(), group.a.end());
    rest.b.insert(rest.b.end(), group.b.begin(), group.b.end());
  }
  std::ranges::sort(rest.a);
  std::ranges::sort(rest.b);
  add(rest);
  int64_t unused = a.content.rbegin()->first;
  for (const Sequence& extra : rest.b) match.b.add(extra, {++unused, 0, extra.length});
  for (const Sequence& own : a.sequences) match.a.add(own, own);
  // A sample that is all padding is still known.
  for (const auto& [batch, map] : {std::pair{&a, &match.a}, {&b, &match.b}}) {
    std::set<int64_t> held;
    for (const Sequence& own : batch->sequences) held.insert(own.sample);
    for (const auto& [sample, row] : batch->content) {
      if (!held.contains(sample)) map->add({sample}, {sample});
    }
  }
}

}  // namespace

std::optional<int64_t> KeyMap::token(int64_t key) const {
  if (key < 0) return -1;
  const Token token = Token::from_key(key);
  const auto sample = moves_.find(token.sample);
  if (sample == moves_.end()) return std::nullopt;
  auto move = sample->second.upper_bound(token.position);
  if (move == sample->second.begin()) return -1;
  const auto& [from, to] = (--move)->second;
  const int64_t offset = token.position - from.first;
  return offset < from.length ? Token{token.copy, to.sample, to.first + offset}.key() : -1;
}

std::optional<int64_t> KeyMap::sample(int64_t key) const {
  if (key < 0) return -1;
  const Token token = Token::from_key(key);
  const auto sample = moves_.find(token.sample);
  if (sample == moves_.end() || sample->second.size() != 1) return std::nullopt;
  const auto& [from, to] = sample->second.begin()->second;
  return from.length == 0 ? -1 : Token{token.copy, to.sample, 0}.key();
}

std::pair<const WholeTensor*, const WholeTensor*> first_shared(const Assembly& a, const Assembly& b,
                                                               trace::TensorRole role) {
  for (const WholeTensor* tensor : b.in_execution_order()) {
    if (role_of(*tensor) == role && is_keyed(tensor) && is_keyed(a.find(tensor->key)))
      return {a.find(tensor->key), tensor};
  }
  return {};
}

std::optional<SampleMatch> match_samples(const Assembly& a, const Assembly& b) {
  std::pair content{find_data(a, trace::tensor_names::tokens),
                    find_data(b, trace::tensor_names::tokens)};
  for (const auto role : {trace::TENSOR_ROLE_ACTIVATION, trace::TENSOR_ROLE_DATA}) {
    if (content.first == nullptr || content.second == nullptr) content = first_shared(a, b, role);
  }
  const auto gradient = first_shared(a, b, trace::TENSOR_ROLE_ACTIVATION_GRADIENT);
  Batch x{.content = rows_of(content.first), .gradient = normalised(rows_of(gradient.first))};
  Batch y{.content = rows_of(content.second), .gradient = normalised(rows_of(gradient.second))};
  if (x.content.empty() || y.content.empty()) return std::nullopt;
  for (const auto& [key, tensor] : b.tensors()) {
    if (role_of(tensor) != trace::TENSOR_ROLE_DATA || &tensor == content.second ||
        !is_keyed(&tensor) || !is_keyed(a.find(key))) {
      continue;
    }
    x.other_data.push_back(rows_of(a.find(key)));
    y.other_data.push_back(rows_of(&tensor));
  }

  SampleMatch match{.readers = {content.first->holders(), content.second->holders()}};
  x.sequences = whole_samples(x.content);
  y.sequences = whole_samples(y.content);
  match.positions = std::ranges::max(x.sequences, {}, &Sequence::length).length;
  double common = share_in_common(x, y);
  if (common < 1) {
    auto whole = std::pair(std::exchange(x.sequences, documents(a, x.content)),
                           std::exchange(y.sequences, documents(b, y.content)));
    const double trimmed = share_in_common(x, y);
    match.trimmed = trimmed > common;
    common = std::max(common, trimmed);
    if (!match.trimmed) std::tie(x.sequences, y.sequences) = std::move(whole);
  }
  const bool as_many = x.sequences.size() == y.sequences.size();
  match.same_batch = as_many && common > 0;
  match.cut_differently = !as_many && hold_same_tokens(x.content, y.content);
  pair_up(x, y, match);
  return match;
}

}  // namespace rankscope::analysis
