#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "formats/base/terminal.h"
#include "viewer/check/rules.h"

namespace rankscope::check {

std::optional<SmallRun> plan_small_run(const PlannedJob& job, const Layout& layout,
                                       const std::vector<DataSummary>& data) {
  constexpr int64_t comfortable_world = 16;
  constexpr int64_t largest_world = 1024;
  constexpr int64_t largest_vocabulary = 1 << 24;
  const int64_t tp = layout.size("tp");
  const int64_t cp = layout.size("cp");
  const int64_t pp = layout.size("pp");
  const int64_t ep = layout.size("ep");
  int64_t dp = layout.size("dp");
  // Two DP replicas are enough, unless EP needs more ranks.
  if (layout.world > comfortable_world)
    dp = std::min(dp, std::max<int64_t>(ep / std::gcd(ep, tp * cp), 2));
  if (tp * cp * pp * dp > largest_world) return {};

  const bool has_experts = job.experts.value || ep > 1;
  const bool a2a = job.ulysses && cp > 1;
  std::string command =
      fmt::format("rankscope train --model {}", has_experts ? "tiny-moe" : "tiny-dense");
  const auto add = [&](std::string_view flag, int64_t value, int64_t preset) {
    if (value != preset) command += fmt::format(" --{} {}", flag, value);
  };
  add("tp", tp, 1);
  if (job.sequence_parallel) command += " --sp";
  add("cp", cp, 1);
  if (a2a) command += " --cp-comm-type a2a";
  add("pp", pp, 1);
  add("dp", dp, 1);
  add("ep", ep, 1);

  const auto fitted = [](int64_t preset, int64_t parts) {
    return preset % parts == 0 ? preset : parts;
  };
  const int64_t groups = fitted(4, a2a ? tp * cp : tp);
  add("num-layers", fitted(4, pp), 4);
  add("num-attention-heads", 2 * groups, 8);
  add("num-query-groups", groups, 4);
  if (groups != 4) command += " --kv-channels 16";
  if (has_experts) add("num-experts", fitted(8, ep), 8);
  if (!has_experts && 384 % tp != 0) add("ffn-hidden-size", 32 * tp, 0);
  add("seq-length", std::lcm<int64_t>(64, 2 * cp * tp), 0);
  add("global-batch-size", dp * std::max<int64_t>(pp, 2), 0);
  if (job.flags.on("bf16") != job.flags.on("fp16"))
    command += job.flags.on("bf16") ? " --bf16" : " --fp16";
  if (job.flags.on("use-distributed-optimizer")) command += " --use-distributed-optimizer";
  if (job.flags.text("recompute-granularity") == "full") command += " --recompute-granularity full";
  if (const auto vocabulary = job.vocabulary.size.value;
      !data.empty() && vocabulary && *vocabulary <= largest_vocabulary) {
    const auto faulty = std::ranges::find_if(data, &DataSummary::has_bad_ids);
    command += fmt::format(" --vocab-size {} --data-path {}", *vocabulary,
                           text::shell_word((faulty == data.end() ? data[0] : *faulty).path));
  }

  Words differences;
  if (dp != layout.size("dp"))
    differences.push_back(fmt::format("DP {} for {}", dp, layout.size("dp")));
  if (layout.size("etp") > 1)
    differences.push_back(fmt::format("expert TP 1 for {}", layout.size("etp")));
  if (layout.virtual_stages > 1) differences.emplace_back("no virtual stages");
  return SmallRun{command + " --steps 2 --trace small-run", shell::join(differences, ", ")};
}

}  // namespace rankscope::check
