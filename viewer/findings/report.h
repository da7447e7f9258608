// What an analysis returns: plain data that the terminal, JSON, HTML and the window only draw.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace rankscope::analysis {

enum class Verdict { ok, failed, diverged, inconclusive };
enum class Severity { error, warning, note };
enum class Confidence { proven, likely, unknown };

enum class Kind {
  non_finite,
  index_out_of_range,
  contract,
  launch_config,
  no_backend,
  backend_fallback,
  collective_mismatch,
  hang,
  crash,
  exception,
  out_of_memory,
  replica_mismatch,
  spike,
  update,
  divergence,
  config,
  straggler,
  damaged_trace,
};

// In execution order, with the trace format's values.
enum class Phase { none, data, forward, backward, optimizer };

// Global ranks, sorted and without repeats.
using Ranks = std::vector<int64_t>;

using Value = std::variant<int64_t, double, std::string, std::vector<int64_t>, std::vector<double>,
                           std::vector<std::string>>;
using Evidence = std::vector<std::pair<std::string, Value>>;

struct Place {
  std::optional<int64_t> step;
  std::optional<int64_t> microbatch;
  Phase phase = Phase::none;
  std::string site;
  std::string tensor;
};

// One collective that carried a fault to more ranks.
struct Hop {
  Ranks ranks;
  Place place;
  uint64_t record = 0;  // the id of the first rank's call
  std::string carrier;  // "all-reduce over tp"
};

// A part of the scope that was not judged. It rules out the verdict `ok`.
struct Unjudged {
  enum What { records, ranks, attempts, steps, tensors, files, settings };
  What what = records;
  std::vector<int64_t> numbers;    // of ranks, attempts or steps
  std::vector<std::string> names;  // of the others; of many tensors, the first
};

// Strings may hold any text from a trace. Whoever draws them escapes them.
struct Finding {
  Kind kind = Kind::contract;
  Severity severity = Severity::error;
  Confidence confidence = Confidence::proven;
  Ranks ranks;       // at fault; empty if no rank is, or if the evidence cannot single any out
  Ranks victims;     // only suffered
  Ranks candidates;  // not blamed, but possibly at fault, and so no victims
  Place place;
  std::string message;
  std::vector<std::string> details;  // the evidence in sentences, one line each
  Evidence evidence;                 // the same for programs
  std::string advice;
  std::vector<Hop> path;      // from `ranks` to `victims`, in order
  bool of_reference = false;  // of two runs, it is about the first
  // What it leaves unjudged, for the reason in `message`.
  std::optional<Unjudged> unjudged;
};

// How closely two runs agree in one step. Errors are relative L2 distances.
struct StepAgreement {
  int64_t step = 0;
  double worst_error = 0;
  std::string worst_tensor;
  // The smallest wrong factor, less 1, that any operation of either pass would have shown.
  double detectable_error = 0;
  double detectable_backward_error = 0;
  // Where the step is least sharp, as "SITE TENSOR".
  std::string bluntest;
  std::string bluntest_backward;
};

struct TensorAgreement {
  Place place;
  double error = 0;
  double allowed = 0;
};

struct Agreement {
  int64_t compared = 0;
  int64_t unmatched = 0;
  bool exact = false;  // every bit had to agree
  std::vector<StepAgreement> steps;
  std::optional<int64_t> blind_from_step;  // from here on, drift hides bugs
  std::vector<TensorAgreement> tensors;    // of the last step compared, in execution order
};

struct Series {
  std::string name;
  std::vector<int64_t> steps;
  std::vector<double> values;
};

// What an analysis judged. What it could not is in its findings' `unjudged`.
struct Coverage {
  std::string scope;  // the user's --steps; empty for all
  std::vector<int64_t> attempts;
  std::vector<int64_t> steps;
  Ranks ranks;
  std::vector<std::string> files;
  int64_t tensors = 0;
};

struct Report {
  // Set by `decide_verdict`, and nowhere else.
  Verdict verdict = Verdict::inconclusive;
  std::string summary;            // one sentence
  std::vector<Finding> findings;  // the root cause first
  std::optional<Agreement> agreement;
  std::vector<Series> series;
  std::optional<uint32_t> attempt;  // that it is about; unset means the last
  Coverage coverage;
};

// The spellings of the JSON report.
std::string_view name_of(Verdict verdict);
std::string_view name_of(Severity severity);
std::string_view name_of(Confidence confidence);
std::string_view name_of(Kind kind);
std::string_view name_of(Phase phase);
std::string_view name_of(Unjudged::What what);

// An error outranks missing evidence, and `ok` needs everything in the scope to have been judged.
// Also sorts the findings by severity.
void decide_verdict(Report& report, Verdict on_error = Verdict::failed);

int exit_code(Verdict verdict);

// A warning that the evidence does not suffice for a verdict of `ok`.
Finding lack_of_evidence(std::string message, std::string advice = {});
// The same, where it is known what was not judged.
Finding lack_of_evidence(Unjudged unjudged, std::string message, std::string advice = {});
// The same, for evidence that is missing on these ranks.
Finding lack_of_evidence(const Ranks& affected, std::string message, std::string advice);
// A note on how the run was set up or recorded.
Finding config_note(std::string message, std::string advice = {});

// Adds to its `candidates`, and lists them in the evidence.
void add_candidates(Finding& finding, const Ranks& candidates);
// For ranks that disagree where nothing shows which is right: blames none, and lists them.
void leave_open(Finding& finding, const Ranks& candidates);

bool has_error(const std::vector<Finding>& findings);

// Errors, then warnings, then notes, each in the order given.
void sort_by_severity(std::vector<Finding>& findings);

// Keeps `ranks` sorted and without repeats.
void add_rank(Ranks& ranks, int64_t rank);
void add_ranks(Ranks& ranks, const Ranks& more);
bool has_rank(const Ranks& ranks, int64_t rank);
Ranks without(const Ranks& ranks, const Ranks& removed);

}  // namespace rankscope::analysis
