#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <cmath>
#include <nlohmann/json.hpp>
#include <tuple>
#include <utility>

#include "formats/base/input_error.h"
#include "formats/base/terminal.h"
#include "runtime/replay/judge.h"
#include "runtime/replay/rerun.h"

namespace rankscope::replay {
namespace {

struct Replayed {
  RecordedOperation op;  // without its tensors
  Judgement judgement;
};

struct Outcome {
  int64_t replayed = 0;
  int64_t skipped = 0;
  std::optional<Replayed> shown;
  // Why the operation that matters most among the skipped could not be replayed.
  std::string skip_reason;
  int skip_weight = 0;
  std::vector<std::string> damage;
};

constexpr int weight_of_failed = 3;

std::string describe(const RecordedOperation& op) {
  const std::string microbatch =
      op.microbatch < 0 ? "" : fmt::format(", microbatch {}", op.microbatch);
  return fmt::format("{} at {} (rank {}, step {}{}, {})", op.name, op.site, op.rank, op.step,
                     microbatch, op.phase);
}

// Orders by what is at fault, then by time. If nothing is, by error over tolerance.
bool outranks(const Replayed& a, const Replayed& b) {
  const auto key = [](const Replayed& each) {
    double closeness = 0;
    if (each.judgement.at_fault == AtFault::nothing) {
      for (const OutputErrors& output : each.judgement.outputs) {
        closeness = std::max(closeness, output.kernel / output.allowed);
      }
    }
    return std::tuple(each.judgement.at_fault, closeness, -each.op.step, ~each.op.unix_ns);
  };
  return key(a) > key(b);
}

void skip(Outcome& outcome, const RecordedOperation& op, const std::optional<std::string>& reason) {
  ++outcome.skipped;
  const int weight = op.captured || op.unfinished               ? weight_of_failed
                     : op.microbatch >= 0 && op.phase != "data" ? 2
                                                                : 1;
  if (weight <= outcome.skip_weight) return;
  outcome.skip_weight = weight;
  const std::string ranks = op.group().empty() ? fmt::format(" --trace-ranks {}", op.rank) : "";
  outcome.skip_reason =
      fmt::format("{} cannot be replayed: {}", describe(op),
                  reason.value_or(fmt::format(
                      "the trace lacks the values of its inputs{}. Repeat the `rankscope train` "
                      "command with `--level full --trace-steps {}{} --trace NEW` "
                      "and no --trace-sites, then run `rankscope replay NEW --site {}`",
                      op.inputs ? " on other ranks" : "", op.step, ranks, op.site)));
}

Outcome replay(const std::string& folder, const Selection& selection) {
  const auto device = kernels::make_cpu_device();
  Outcome outcome;
  Carried carried;
  int64_t rank = 0;
  outcome.damage = visit_operations(folder, selection, [&](const RecordedOperation& op) {
    if (std::exchange(rank, op.rank) != op.rank) carried = {};
    const bool complete = op.inputs && (op.group().empty() || !op.members.empty());
    if (const auto reason = obstacle(op, carried); reason || !complete) {
      skip(outcome, op, reason);
      return true;
    }
    Replayed result{{op.name, op.site, op.phase, op.rank, op.step, op.microbatch, op.unix_ns},
                    judge(*device, op, carried)};
    if (result.judgement.at_fault == AtFault::nothing && !op.launch_error.empty()) {
      result.judgement.at_fault = AtFault::kernel;
      result.judgement.message =
          "the inputs are valid, but the recorded launch was illegal: " + op.launch_error;
    } else if (result.judgement.at_fault == AtFault::nothing && op.unfinished) {
      skip(outcome, op,
           "it never finished in that run, although its inputs are valid and it works here. "
           "`rankscope explain` says why it stopped");
      return true;
    }
    const bool fine = result.judgement.at_fault == AtFault::nothing;
    // Its only result is a term of a weight's gradient, which is judged with the sum.
    if (fine && result.judgement.outputs.empty()) return true;
    ++outcome.replayed;
    if (!outcome.shown || outranks(result, *outcome.shown)) outcome.shown = std::move(result);
    return fine;
  });
  if (outcome.shown && outcome.shown->judgement.at_fault != AtFault::nothing) return outcome;
  // That other operations agree says nothing of the one that failed, or of what was lost.
  if (!outcome.damage.empty()) throw InputError("the trace is damaged: " + outcome.damage.front());
  if (outcome.shown && outcome.skip_weight < weight_of_failed) return outcome;
  throw InputError(outcome.skipped > 0
                       ? outcome.skip_reason
                       : "no recorded operation has that site, rank, step and phase");
}

const char* name_of(AtFault at_fault) {
  if (at_fault == AtFault::nothing) return "nothing";
  return at_fault == AtFault::inputs ? "inputs" : "kernel";
}

void print_json(const Outcome& outcome) {
  const auto& [op, judgement] = *outcome.shown;
  using Json = nlohmann::ordered_json;
  Json outputs = Json::array();
  for (const OutputErrors& output : judgement.outputs) {
    Json& entry = outputs.emplace_back(Json{{"tensor", output.name},
                                            {"kernel_error", output.kernel},
                                            {"allowed_error", output.allowed}});
    if (output.recorded)
      entry[output.by_norm ? "recorded_norm_error" : "recorded_error"] = *output.recorded;
  }
  const Json report = {{"schema", 1},
                       {"verdict", judgement.at_fault == AtFault::nothing ? "ok" : "failed"},
                       {"at_fault", name_of(judgement.at_fault)},
                       {"message", judgement.message},
                       {"replayed", outcome.replayed},
                       {"skipped", outcome.skipped},
                       {"operation", op.name},
                       {"site", op.site},
                       {"rank", op.rank},
                       {"step", op.step},
                       {"microbatch", op.microbatch},
                       {"phase", op.phase},
                       {"outputs", outputs}};
  fmt::print("{}\n", report.dump(2, ' ', true, Json::error_handler_t::replace));
}

void print_text(const Outcome& outcome) {
  const auto& [op, judgement] = *outcome.shown;
  const auto line = [](const char* label, const std::string& text) {
    fmt::print("{:<14}{}\n", label, text::printable(text));
  };
  const auto number = [](double error) {
    return std::isnan(error) ? std::string("not finite") : fmt::format("{:.1e}", error);
  };
  if (judgement.at_fault == AtFault::nothing) {
    line("ok:",
         fmt::format(
             "All that was replayed agrees with the float64 reference: {} replayed, {} skipped.",
             outcome.replayed, outcome.skipped));
    line("  furthest", describe(op));
    if (outcome.skipped > 0) line("  not judged", "For instance, " + outcome.skip_reason);
  } else {
    line("failed:", judgement.at_fault == AtFault::inputs
                        ? "The operation's inputs are at fault, not its kernel."
                        : "The kernel is at fault, not its inputs.");
    line("  operation", describe(op));
    line("  evidence", judgement.message);
  }
  for (const OutputErrors& output : judgement.outputs) {
    line("  error", fmt::format("{}: recorded {}{}, replayed {}, allowed {}", output.name,
                                output.recorded ? number(*output.recorded) : "nothing",
                                output.by_norm ? " (by its fingerprint)" : "",
                                number(output.kernel), number(output.allowed)));
  }
  if (judgement.at_fault == AtFault::inputs)
    line("  next", "`rankscope explain` follows the inputs back.");
}

int run(int argc, char** argv) {
  CLI::App app("Runs recorded operations again, alone, against a float64 reference.",
               "rankscope replay");
  app.footer(
      "Examples:\n"
      "  rankscope replay run\n"
      "  rankscope replay run --site layers.0.attn.core --rank 1 --step 2\n\n"
      "Exit codes: 0 they agree, 1 a kernel or its inputs are at fault, 2 could not judge.");
  app.set_version_flag("--version", "rankscope-replay " RANKSCOPE_VERSION);
  std::string folder;
  Selection selection;
  bool json = false;
  app.add_option("DIR", folder, "A trace of `rankscope train`")->required();
  app.add_option("--site", selection.site, "Only this site, such as layers.0.attn.core");
  app.add_option("--rank", selection.rank, "Only this rank");
  app.add_option("--step", selection.step, "Only this step");
  app.add_option("--phase", selection.phase, "Only this phase")
      ->check(CLI::IsMember({"forward", "backward", "optimizer"}));
  app.add_flag("--json", json, "Print JSON");
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  }
  const Outcome outcome = replay(folder, selection);
  (json ? print_json : print_text)(outcome);
  return outcome.shown->judgement.at_fault == AtFault::nothing ? 0 : 1;
}

}  // namespace
}  // namespace rankscope::replay

int main(int argc, char** argv) {
  try {
    return rankscope::replay::run(argc, argv);
  } catch (const std::exception& error) {
    std::fputs(("rankscope replay: " + rankscope::text::printable(error.what()) + "\n").c_str(),
               stderr);
    return 2;
  }
}
