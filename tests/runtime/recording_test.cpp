// What rankscope-train leaves in a trace, read back without the analysis.
#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/wait.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <map>
#include <set>

#include "formats/trace/reader.h"
#include "runtime/model/config.h"
#include "tests/support/temp_folder.h"

namespace rankscope::runtime {
namespace {

using testing::ElementsAre;
using trace::Record;
using Records = std::vector<Record>;

constexpr const char* everything =
    "--model tiny-moe --tie-embeddings --tp 2 --sp --cp 2 --pp 2 --ep 2 --moe-aux-loss-coeff 0.01 "
    "--use-distributed-optimizer --recompute-granularity full --target sm_90 --bf16";

struct Recording {
  int exit_code = 0;
  std::vector<trace::Process> processes;
  std::vector<Records> ranks;
};

Recording record(const std::string& flags) {
  const test::TempFolder folder;
  const std::string command = fmt::format(
      "cd '{}' && UCX_MEM_EVENTS=no '{}' --hidden-size 32 --ffn-hidden-size 48 --num-layers 2 "
      "--seq-length 30 "
      "--global-batch-size 2 --steps 2 --quiet --trace trace {} 2>errors",
      folder.path().string(), RANKSCOPE_TRAIN, flags);
  const int status = std::system(command.c_str());  // NOLINT(bugprone-command-processor)
  const trace::Reader reader(folder / "trace");
  Recording result{WEXITSTATUS(status), {reader.processes().begin(), reader.processes().end()}};
  for (size_t rank = 0; rank < result.processes.size(); ++rank) {
    Records& records = result.ranks.emplace_back();
    reader.read(rank, {}, [&](Record& each, uint32_t stream) {
      if (stream != 0) records.push_back(std::move(each));
    });
    EXPECT_THAT(result.processes[rank].lost, testing::IsEmpty());
  }
  return result;
}

const Record* find_first(const Records& records, const std::function<bool(const Record&)>& test) {
  const auto found = std::ranges::find_if(records, test);
  return found == records.end() ? nullptr : &*found;
}

const google::protobuf::RepeatedField<uint64_t>& inputs_of(const Record& each) {
  return each.has_collective() ? each.collective().inputs() : each.scope_begin().inputs();
}

std::string identity(const Record& each) {
  return fmt::format("step {} microbatch {} phase {} pass {} {}/{} reduction {}", each.step(),
                     each.microbatch(), static_cast<int>(each.phase()), each.recompute_pass(),
                     each.site(), each.tensor().name(),
                     static_cast<int>(each.tensor().reduction()));
}

// A group as one name that all its members share.
std::string group_key(const trace::Header& header, const std::string& name) {
  const auto group = std::ranges::find_if(
      header.groups(), [&](const trace::Group& each) { return each.name() == name; });
  if (group == header.groups().end()) throw std::runtime_error("undeclared group " + name);
  return fmt::format("{} of {}", name, group->ranks(0));
}

void expect_complete_dataflow(const Records& records) {
  std::map<uint64_t, const Record*> unread;
  std::set<uint64_t> tensors;
  std::set<uint64_t> open;
  for (const Record& each : records) {
    if (each.has_scope_begin() || each.has_collective()) open.insert(each.id());
    if (each.has_scope_end()) open.erase(each.id());
    for (const uint64_t input : inputs_of(each)) {
      EXPECT_TRUE(tensors.contains(input)) << identity(each);
      unread.erase(input);
    }
    if (!each.has_tensor()) continue;
    EXPECT_TRUE(open.contains(each.scope())) << identity(each);
    tensors.insert(each.id());
    const auto role = each.tensor().role();
    const bool flows = role == trace::TENSOR_ROLE_ACTIVATION_GRADIENT ||
                       role == trace::TENSOR_ROLE_PARAMETER_GRADIENT ||
                       role == trace::TENSOR_ROLE_PARAMETER ||
                       (role == trace::TENSOR_ROLE_ACTIVATION && each.recompute_pass() == 0);
    if (flows) unread[each.id()] = &each;
  }
  EXPECT_THAT(open, testing::IsEmpty());
  for (const auto& [id, each] : unread) {
    EXPECT_THAT(each->tensor().name(),
                testing::AnyOf("token_losses", "total", "margin", "aux_loss"))
        << "nothing reads " << identity(*each);
  }
}

void expect_equal_replicas(const Recording& run) {
  std::map<std::string, uint64_t> hashes;
  int compared = 0;
  for (size_t rank = 0; rank < run.ranks.size(); ++rank) {
    for (const Record& each : run.ranks[rank]) {
      for (const std::string& group : each.tensor().placement().replicated_over()) {
        const uint64_t hash = each.tensor().fingerprint().hash();
        const auto [first, added] =
            hashes.emplace(identity(each) + group_key(run.processes[rank].header, group), hash);
        compared += added ? 0 : 1;
        EXPECT_EQ(hash, first->second) << first->first << " on rank " << rank;
      }
    }
  }
  EXPECT_GT(compared, 100);
}

void expect_matching_collectives(const Recording& run) {
  std::map<std::string, std::vector<std::string>> calls;
  for (size_t rank = 0; rank < run.ranks.size(); ++rank) {
    for (const Record& each : run.ranks[rank]) {
      if (!each.has_collective()) continue;
      const trace::Collective& call = each.collective();
      std::string key = fmt::format("{} #{}", group_key(run.processes[rank].header, call.group()),
                                    call.sequence());
      std::string what = identity(each);
      if (call.kind() == trace::COLLECTIVE_KIND_SEND) {
        key += fmt::format(" from {} to {}", rank, call.peer());
        what += std::to_string(call.send_count());
      } else if (call.kind() == trace::COLLECTIVE_KIND_RECEIVE) {
        key += fmt::format(" from {} to {}", call.peer(), rank);
        what += std::to_string(call.receive_count());
      }
      calls[key].push_back(what);
    }
  }
  EXPECT_FALSE(calls.empty());
  for (const auto& [key, members] : calls) {
    EXPECT_GE(members.size(), 2) << key;
    EXPECT_THAT(members, testing::Each(members.front())) << key;
  }
}

TEST(Recording, IsCompleteAndConsistentAcrossRanks) {
  for (const char* flags : {everything, "--add-qkv-bias --tp 2 --cp 2 --cp-comm-type a2a"}) {
    SCOPED_TRACE(flags);
    const Recording run = record(flags);
    ASSERT_EQ(run.exit_code, 0);
    for (size_t rank = 0; rank < run.ranks.size(); ++rank) {
      EXPECT_EQ(run.processes[rank].header.run_id(), run.processes[0].header.run_id());
      EXPECT_TRUE(run.processes[rank].close.has_value());
      expect_complete_dataflow(run.ranks[rank]);
    }
    expect_equal_replicas(run);
    expect_matching_collectives(run);
  }
}

TEST(Recording, HoldsDecisionsAndLaunchPlans) {
  const Records records = record("--kv-channels 258 --target sm_90 --level events").ranks.at(0);
  const Record* choice = find_first(records, &Record::has_decision);
  ASSERT_NE(choice, nullptr);
  EXPECT_EQ(choice->site(), "layers.0.attn.core");
  EXPECT_EQ(choice->decision().chosen(), "unfused");
  EXPECT_EQ(choice->decision().candidates(0).name(), "flash");
  EXPECT_THAT(choice->decision().candidates(0).refusals(),
              testing::Contains(testing::HasSubstr("258")));

  std::map<bool, std::set<std::string>> sites;
  for (const Record& each : records) {
    if (each.has_launch() && each.step() >= 0) sites[each.launch().planned()].insert(each.site());
  }
  EXPECT_THAT(sites[true], testing::IsSupersetOf({"embedding", "layers.1.attn.rope", "optimizer"}));
  EXPECT_EQ(sites[true], sites[false]);
}

std::vector<Site> sites_of(const char* model) {
  return list_sites(choose_model({.source = model, .layers = 1}, {}).config, {});
}

std::vector<Phase> phases_of(const Site& site) {
  if (site.name == "batch") return {Phase::data};
  if (site.name == "optimizer") return {Phase::optimizer};
  return {Phase::forward, Phase::backward};
}

// With a learning rate of 0 no step affects the next, so one run can try a fault in each.
TEST(Faults, ScaleShowsFirstAtItsSiteAndLeavesNoOtherMark) {
  for (const char* model : {"tiny-dense", "tiny-moe"}) {
    std::vector<std::pair<std::string, Phase>> planted;
    std::string faults;
    for (const Site& site : sites_of(model)) {
      for (const Phase phase : phases_of(site)) {
        if (phase == Phase::optimizer) continue;
        faults += fmt::format(" --inject scale@{},phase={},step={},rank=1,value=1.001", site.name,
                              name_of(phase), planted.size());
        planted.emplace_back(site.name, phase);
      }
    }
    const std::string flags =
        fmt::format("--model {} --num-layers 1 --lr 0 --dp 2 --steps {}", model, planted.size());
    const Recording healthy = record(flags);
    const Recording faulty = record(flags + faults);
    EXPECT_EQ(faulty.processes.at(1).header.config().size(),
              healthy.processes.at(1).header.config().size());
    ASSERT_EQ(faulty.ranks.at(1).size(), healthy.ranks.at(1).size());

    std::map<int64_t, std::pair<std::string, Phase>> first_difference;
    for (size_t i = 0; i < healthy.ranks[1].size(); ++i) {
      const Record& before = healthy.ranks[1][i];
      const Record& after = faulty.ranks[1][i];
      ASSERT_EQ(after.body_case(), before.body_case());
      ASSERT_EQ(identity(after), identity(before));
      if (after.tensor().fingerprint().hash() != before.tensor().fingerprint().hash() &&
          after.tensor().role() != trace::TENSOR_ROLE_UPDATE) {
        first_difference.try_emplace(after.step(), after.site(), static_cast<Phase>(after.phase()));
      }
    }
    for (int64_t step = 0; step < std::ssize(planted); ++step) {
      EXPECT_EQ(first_difference[step], planted[step]);
    }
  }
}

TEST(Faults, NanLandsOnARealElementOfAnySiteAndFailsTheRun) {
  std::set<std::string> tried;
  for (const char* model : {"tiny-dense", "tiny-moe"}) {
    for (const Site& site : sites_of(model)) {
      if (!tried.insert(site.name).second) continue;
      for (const Phase phase : phases_of(site)) {
        // The vocabulary is mostly padding.
        const std::string flags = fmt::format(
            "--model {} --num-layers 1 --make-vocab-size-divisible-by 1024 --steps 3 "
            "--inject nan@{},phase={},step=1",
            model, site.name, name_of(phase));
        SCOPED_TRACE(flags);
        const Recording run = record(flags);
        EXPECT_EQ(run.exit_code, 1);
        EXPECT_EQ(run.processes.at(0).close->exit_code(), 1);
        const Record* first = find_first(run.ranks.at(0), [](const Record& each) {
          return each.tensor().fingerprint().nan_count() > 0;
        });
        ASSERT_NE(first, nullptr);
        EXPECT_EQ(std::tuple(first->site(), first->step(), static_cast<Phase>(first->phase())),
                  std::tuple(site.name, 1, phase));
        EXPECT_EQ(first->tensor().fingerprint().nan_count(), 1);
      }
    }
  }
}

TEST(Faults, TheFirstNonFiniteOperationHasItsInputsCaptured) {
  const Recording run = record("--inject inf@layers.1.mlp.fc1");
  std::vector<std::string> captured;
  for (const Record& each : run.ranks.at(0)) {
    if (!each.tensor().name().starts_with("captured.")) continue;
    EXPECT_GT(each.tensor().value_bytes(), 0);
    captured.push_back(each.site() + "/" + each.tensor().name());
  }
  EXPECT_THAT(captured, ElementsAre("layers.1.mlp.fc1/captured.0", "layers.1.mlp.fc1/captured.1"));
}

TEST(Checks, AnIdInTheVocabularysPaddingFailsItsRanksAndTheOthersGiveUp) {
  const test::TempFolder folder;
  std::ofstream data(folder / "data.jsonl");
  for (int line = 0; line < 2; ++line) {
    data << R"({"input_ids": [1)";
    for (int i = 1; i < 30; ++i) data << (line == 1 && (i == 4 || i == 9) ? ", 257" : ", 1");
    data << "]}\n";
  }
  data.close();
  const Recording run =
      record(fmt::format("--vocab-size 257 --tp 2 --dp 2 --level events --data-path {}",
                         (folder / "data.jsonl").string()));
  EXPECT_EQ(run.exit_code, 1);
  ASSERT_EQ(run.ranks.size(), 4);
  for (size_t rank = 0; rank < 4; ++rank) {
    const Record* check = find_first(run.ranks[rank], &Record::has_failed_check);
    const Record* death = find_first(run.ranks[rank], &Record::has_death);
    ASSERT_NE(death, nullptr);
    ASSERT_EQ(check != nullptr, rank >= 2);
    EXPECT_EQ(death->death().kind(),
              rank >= 2 ? trace::DEATH_KIND_EXCEPTION : trace::DEATH_KIND_PEER_FAILURE);
    if (check == nullptr) continue;
    EXPECT_EQ(check->site(), "embedding");
    EXPECT_EQ(check->failed_check().rule(), "index-range");
    std::map<std::string, int64_t> evidence;
    for (const trace::Attribute& each : check->failed_check().evidence()) {
      evidence[each.key()] = each.integer();
    }
    const std::map<std::string, int64_t> expected = {
        {"id", 257},         {"sample", 1},   {"position", 4},
        {"vocab_size", 257}, {"count", 2},    {"offset", 4},
        {"largest_id", 257}, {"sequence", 1}, {"padded_vocab_size", 258}};
    EXPECT_EQ(evidence, expected);
  }
}

}  // namespace
}  // namespace rankscope::runtime
