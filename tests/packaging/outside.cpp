// A user's program, built against the archive. Its one operation makes a NaN.
#include <array>
#include <cmath>
#include <rankscope/rankscope.hpp>

int main() {
  auto options = rankscope::sized<RankscopeOptions>();
  options.directory = "trace";
  const rankscope::Recorder recorder(options);
  recorder.describe(RANKSCOPE_SECTION_CONFIG, {rankscope::attribute("hidden_size", 2)});

  RankscopeWhere where = rankscope::nowhere();
  where.step = 0;
  where.phase = RANKSCOPE_PHASE_FORWARD;
  where.site = "layers.0.norm";
  const rankscope::Scope scope(recorder, where, "sqrt", RANKSCOPE_SCOPE_OPERATION);

  const std::array values{std::sqrt(4.0F), std::sqrt(-4.0F)};
  auto axis = rankscope::sized<RankscopeAxis>();
  axis.size = values.size();
  axis.stride = 1;
  auto tensor = rankscope::sized<RankscopeTensor>();
  tensor.name = "output";
  tensor.data = values.data();
  tensor.dtype = RANKSCOPE_DTYPE_F32;
  tensor.axes = &axis;
  tensor.axis_count = 1;
  rankscope_tensor(recorder.get(), &scope.inside(), &tensor, nullptr);
}
