#include "viewer/diff/align/unknown_layout.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/support/temp_folder.h"
#include "tests/viewer/fake_rank.h"

namespace rankscope::analysis {
namespace {

void record_weight(test::FakeRank& job, const std::string& site, float value) {
  const RankscopeAxis axis{sizeof(RankscopeAxis), RANKSCOPE_AXIS_COLUMN, 1, 1};
  auto tensor = sized<RankscopeTensor>();
  tensor.flags = RANKSCOPE_TENSOR_PLACEMENT_UNKNOWN;
  tensor.name = "weight";
  tensor.data = &value;
  tensor.dtype = RANKSCOPE_DTYPE_F32;
  tensor.role = RANKSCOPE_ROLE_PARAMETER;
  tensor.axes = &axis;
  tensor.axis_count = 1;
  const RankscopeWhere where = job.at(site.c_str());
  rankscope_tensor(job.recorder().get(), &where, &tensor, nullptr);
}

// Each of two ranks calls its own expert number 0, and they disagree about a weight that both hold.
TEST(UnknownLayout, WeightsThatRanksNumberLocallyAreNoReplicasWhateverTheirName) {
  for (const std::string name : {"experts.", "ffn"}) {
    const test::TempFolder folder;
    {
      test::FakeRank whole(folder / "a", 0, 1);
      for (const std::string& site : {name + "0", name + "1", std::string("shared_expert")})
        record_weight(whole, site, 1);
    }
    for (int rank = 0; rank < 2; ++rank) {
      test::FakeRank job(folder / "b", rank, 2);
      for (const std::string& site : {name + "0", std::string("shared_expert")})
        record_weight(job, site, static_cast<float>(rank));
    }
    const trace::Reader a(folder / "a");
    const trace::Reader b(folder / "b");
    const analysis::Run run_a(a, 0);
    const analysis::Run run_b(b, 0);
    EXPECT_EQ(find_whole_weights(StepView(run_b, 0), StepView(run_a, 0).assembly, true),
              (Weights{{"shared_expert", "weight"}}))
        << name;
  }
}

}  // namespace
}  // namespace rankscope::analysis
