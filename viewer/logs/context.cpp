// What the job's settings and other lines add to a known message.
#include <absl/strings/str_join.h>
#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <map>

#include "viewer/findings/phrases.h"
#include "viewer/logs/suspects.h"

namespace rankscope::logs {
namespace {

using namespace analysis;

// PyTorch's "1.50 GiB"; 0 if it is missing.
double bytes_of(std::string_view text) {
  double scale = 1;
  for (const std::string_view unit : {"bytes", "KiB", "MiB", "GiB", "TiB"}) {
    if (text.ends_with(unit)) return std::strtod(std::string(text).c_str(), nullptr) * scale;
    scale *= 1024;
  }
  return 0;
}

void explain_memory(const LoggedJob&, Suspect& suspect) {
  const Sighting& sighting = **std::ranges::max_element(
      suspect.sightings, {}, [](const Sighting* s) { return s->fields.size(); });
  const auto size = [&](std::string_view name) { return bytes_of(sighting.field(name)); };
  const double capacity = size("capacity");
  if (capacity == 0) return;
  const double unused = std::max(size("unused"), size("reserved") - size("allocated"));
  const double foreign =
      capacity - size("free") - std::max(size("in_use"), size("allocated") + unused);
  Finding& finding = suspect.finding;
  std::string reading = "full";
  if (size("wanted") > capacity) {
    reading = "oversized";
    finding.details.emplace_back(
        "That one tensor is larger than the device. Look for attention scores of length x length, "
        "or logits over the whole vocabulary.");
  } else if (unused >= size("wanted") && unused > capacity / 20) {
    reading = "fragmented";
    finding.details.push_back(fmt::format(
        "Memory is fragmented, not full: {} is reserved but unused.", bytes_text(unused)));
    finding.advice = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.";
  } else if (size("allocated") > 0 && !sighting.field("free").empty() && foreign > capacity / 4) {
    reading = "shared";
    finding.details.push_back(fmt::format(
        "About {} of the device is held outside this process's tensors.", bytes_text(foreign)));
    finding.advice =
        "See in nvidia-smi who else uses the device: another job, an inference engine, or ranks "
        "that all chose device 0.";
  } else if (size("allocated") > 0) {
    finding.details.push_back(
        fmt::format("The device is full: tensors hold {}.", bytes_text(size("allocated"))));
  } else {
    return;
  }
  add_evidence(suspect, "memory", reading);
}

void explain_kill(const LoggedJob& job, Suspect& suspect) {
  Sightings killed = killed_processes(job);
  if (!killed.empty()) add_quote(job, suspect, killed.front()->quote);
  suspect.finding.ranks = job.ranks_of(killed);
  suspect.sightings.insert(suspect.sightings.end(), killed.begin(), killed.end());
}

// Kernels print without a rank's prefix, but the ranks whose kernels failed raise soon after.
void explain_assertion(const LoggedJob& job, Suspect& suspect) {
  Ranks ranks = job.ranks_of(job.of("device-assert"));
  for (const int64_t rank : job.ranks_of(job.of("cublas"))) add_rank(ranks, rank);
  if (!ranks.empty()) suspect.finding.ranks = ranks;
}

void explain_index(const LoggedJob& job, Suspect& suspect) {
  explain_assertion(job, suspect);
  Finding& finding = suspect.finding;
  if (const auto size = job.vocabulary()) {
    add_evidence(suspect, "vocab_size", *size);
    const int64_t padded =
        job.saw("vocabulary") ? job.of("vocabulary").front()->number("padded").value_or(0) : 0;
    const std::string tokenizer = job.text_setting("tokenizer_type");
    finding.details.push_back(fmt::format(
        "The vocabulary has {}{}{}. Data made with another tokenizer would exceed it.",
        counted(*size, "token"), padded > *size ? ", padded to " + with_commas(padded) : "",
        tokenizer.empty() ? "" : " (" + tokenizer + ")"));
  }
  finding.details.emplace_back("Tensor parallelism would hide such ids, not cure them.");
}

void explain_launch(const LoggedJob& job, Suspect& suspect) {
  const Sighting& sighting = *suspect.sightings.front();
  Finding& finding = suspect.finding;
  const std::string where = suspect.quote.text + sighting.stack.innermost + sighting.stack.own;
  if (!StrContains(where, "rope") && !StrContains(where, "rotary")) return;
  const auto cp = job.setting("context_parallel_size");
  finding.details.emplace_back(
      "Fused RoPE on packed input launches one row of blocks for each sequence in cu_seqlens, so a "
      "cu_seqlens with a single entry makes grid.y 0.");
  if (job.saw("one-boundary")) add_quote(job, suspect, job.of("one-boundary").front()->quote);
  if (cp != 1) {
    finding.details.push_back(fmt::format(
        "{}, that happens when cu_seqlens is built from the position ids after the CP split: a "
        "shard without position 0 has no sequence, and the others get wrong boundaries silently.",
        cp ? fmt::format("With CP {}", *cp) : "Under context parallelism"));
    finding.advice = "Build cu_seqlens from the whole pack, before the CP split. " + finding.advice;
  }
  suspect.unknown =
      "The grid and cu_seqlens themselves. Over 65,535 sequences fail in the same way.";
}

void explain_shape(const LoggedJob& job, Suspect& suspect) {
  const Sighting& sighting = *suspect.sightings.front();
  const auto [small, large] =
      std::minmax({sighting.number("a").value_or(0), sighting.number("b").value_or(0)});
  if (small == 0 || large % small != 0) return;
  std::vector<std::string_view> groups;
  for (const auto& [name, key] : {std::pair{"TP", "tensor_model_parallel_size"},
                                  {"CP", "context_parallel_size"},
                                  {"the sequence-parallel size", "sequence_parallel_size"},
                                  {"the sequence-parallel size", "ulysses_sequence_parallel_size"},
                                  {"EP", "expert_model_parallel_size"}}) {
    if (job.setting(key) == large / small) groups.emplace_back(name);
  }
  add_evidence(suspect, "ratio", large / small);
  suspect.finding.details.push_back(
      groups.empty()
          ? fmt::format("One is {} times the other. If that is TP or CP, one was split and the "
                        "other was not.",
                        large / small)
          : fmt::format("One is {} times the other, which equals {}: one was split and the other "
                        "was not.",
                        large / small, absl::StrJoin(groups, " and ")));
}

void explain_nan(const LoggedJob& job, Suspect& suspect) {
  Finding& finding = suspect.finding;
  const std::string_view tensor = suspect.sightings.front()->field("tensor");
  if (!tensor.empty())
    finding.place.phase = StrContains(tensor, "loss") ? Phase::forward : Phase::backward;
  finding.place.site.clear();
  if (StrContains(tensor, "loss") && job.setting("pipeline_model_parallel_size") != 1)
    finding.details.emplace_back(
        "Only the last pipeline stage checks the loss, so any stage may have made it.");
  if (finding.ranks.size() > 1 &&
      (std::ssize(finding.ranks) == job.world_size() || !job.world_size())) {
    add_candidates(suspect.finding, finding.ranks);
    finding.ranks.clear();
  }
  if (job.saw("megatron-rerun")) {
    const Sighting& rerun = *job.of("megatron-rerun").front();
    finding.details.push_back(job.fill(rerun.rule->message, &rerun) + ".");
    finding.advice = job.fill(rerun.rule->advice);
  } else if (const auto cp = job.setting("context_parallel_size"); cp > 1) {
    finding.details.push_back(
        fmt::format("With CP {}, a shard that holds only padding or prompt has no counted token, "
                    "and dividing by its own count gives 0/0.",
                    *cp));
    finding.advice += job.fill(". Without a rerun, list the empty shards: {check}");
  }
}

void explain_network(const LoggedJob& job, Suspect& suspect) {
  if (job.several_nodes()) suspect.finding.severity = Severity::warning;
}

void explain_exception(const LoggedJob&, Suspect& suspect) {
  const std::string_view type = suspect.sightings.front()->field("type");
  if (type == "ModuleNotFoundError" || type == "ImportError") {
    suspect.finding.advice =
        "Check the package and its version with the job's own interpreter, on that node.";
  } else if (type == "FileNotFoundError" || type == "PermissionError") {
    suspect.finding.advice = "Check that every node can reach the path.";
  }
}

void drop_type(const LoggedJob&, Suspect& suspect) {
  std::string& message = suspect.finding.message;
  if (const size_t at = message.find("Error: "); at != std::string::npos) message.erase(at, 7);
}

}  // namespace

void explain_further(const LoggedJob& job, Suspect& suspect) {
  static const std::map<std::string_view, void (*)(const LoggedJob&, Suspect&)> further = {
      {"out-of-memory", explain_memory},
      {"oom-killer", explain_kill},
      {"embedding-index", explain_index},
      {"embedding-index-cpu", explain_index},
      {"label-index", explain_assertion},
      {"kernel-index", explain_assertion},
      {"kernel-assertion", explain_assertion},
      {"launch", explain_launch},
      {"shape", explain_shape},
      {"megatron-nan", explain_nan},
      {"megatron-result", explain_nan},
      {"socket-fallback", explain_network},
      {"no-backend", explain_attention},
      {"unfused", explain_attention},
      {"mismatch", explain_mismatch},
      {"divisibility", drop_type},
      {"exception", explain_exception}};
  const auto found = further.find(suspect.sightings.front()->rule->name);
  if (found != further.end()) found->second(job, suspect);
}

}  // namespace rankscope::logs
