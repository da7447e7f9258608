// Tolerances follow the classes that a writer states, and never its names.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

#include "tests/support/temp_folder.h"
#include "tests/viewer/fake_rank.h"
#include "viewer/diff/diff.h"

namespace rankscope::analysis {
namespace {

using test::FakeRank;

std::vector<float> normal_values(uint32_t seed, float size, float error = 0) {
  std::mt19937 engine(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(FakeRank::positions * 16);
  for (float& value : values) value = normal(engine) * size + normal(engine) * size * error;
  return values;
}

struct Module {
  const char* site = "block.m";
  const char* name = "Module";
  int32_t operation_class = RANKSCOPE_CLASS_OTHER;
  const char* gradient = "weight.grad";  // null for none
  int32_t recorded_by = RANKSCOPE_RECORDED_BY_PROGRAM;
};

// The module makes a small output of large scores, and its weight's gradient is summed elsewhere.
void record(const std::filesystem::path& folder, const Module& module, float error) {
  FakeRank job(folder, 0, 1, 0, module.recorded_by);
  const RankscopeId scores = job.operation("first", {}, {.values = normal_values(1, 10, error)});
  const RankscopeId output = job.operation(module.site, {scores}, {.values = normal_values(2, 1)},
                                           {module.name, module.operation_class});
  if (module.gradient == nullptr) return;
  job.where().phase = RANKSCOPE_PHASE_BACKWARD;
  job.operation(module.site, {scores, output},
                {.values = normal_values(3, 1), .role = RANKSCOPE_ROLE_PARAMETER_GRADIENT},
                {"accumulate", RANKSCOPE_CLASS_OTHER, module.gradient});
}

Report compare_runs(const Module& a, const Module& b) {
  const test::TempFolder folder;
  record(folder / "a", a, 0);
  record(folder / "b", b, 1e-6);
  return diff(trace::Reader(folder / "a"), trace::Reader(folder / "b"), {});
}

// Of the module's output, and of its weight's gradient.
std::pair<double, double> tolerances(const Module& module) {
  const Report report = compare_runs(module, module);
  EXPECT_EQ(report.verdict, Verdict::ok);
  return {report.agreement->tensors.at(1).allowed, report.agreement->tensors.at(2).allowed};
}

TEST(OperationClasses, RenamingAModuleChangesNoTolerance) {
  for (const int32_t stated :
       {RANKSCOPE_CLASS_OTHER, RANKSCOPE_CLASS_SOFTMAX, RANKSCOPE_CLASS_RELU}) {
    const auto neutral = tolerances({.operation_class = stated});
    for (const char* name :
         {"attention", "router", "loss", "relu", "gelu", "softmax_norm", "Dropout"})
      EXPECT_EQ(tolerances({name, name, stated}), neutral) << name << " of class " << stated;
  }
}

TEST(OperationClasses, TheClassDecidesForTheOutputAndForTheWeightsGradient) {
  const auto [output, gradient] = tolerances({});
  const auto softmax = tolerances({.operation_class = RANKSCOPE_CLASS_SOFTMAX});
  EXPECT_GT(softmax.first, 4 * output);
  EXPECT_DOUBLE_EQ(softmax.second, 8 * gradient);
  const auto relu = tolerances({.operation_class = RANKSCOPE_CLASS_RELU});
  EXPECT_GT(relu.first, 2 * output);
  EXPECT_EQ(relu.second, gradient);
}

TEST(OperationClasses, AnUnstatedClassIsGuessedFromTheName) {
  EXPECT_EQ(tolerances({"block.router", "Module", RANKSCOPE_CLASS_UNSTATED}),
            tolerances({.operation_class = RANKSCOPE_CLASS_SOFTMAX}));
}

TEST(IncidentalTensors, AWeightsMissingGradientCountsWhateverItsName) {
  for (const char* name : {"weight.grad", "input_scale.grad", "grad_mix.grad", "query_norm"}) {
    const Report report =
        compare_runs({.gradient = name, .recorded_by = RANKSCOPE_RECORDED_BY_HOOKS},
                     {.gradient = nullptr, .recorded_by = RANKSCOPE_RECORDED_BY_HOOKS});
    EXPECT_EQ(report.verdict, Verdict::inconclusive) << name;
    EXPECT_EQ(report.agreement->unmatched, 1) << name;
  }
}

}  // namespace
}  // namespace rankscope::analysis
