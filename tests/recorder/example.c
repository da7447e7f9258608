#include <rankscope/rankscope.h>
#include <stdio.h>

int main(int argc, char** argv) {
  RankscopeOptions options = {.struct_size = sizeof options,
                              .flags = RANKSCOPE_OPEN_CATCH_SIGNALS,
                              .directory = argc > 1 ? argv[1] : "trace",
                              .run_id = "example",
                              .rank = 1,
                              .world_size = 2};
  RankscopeRecorder* recorder = NULL;
  if (rankscope_open(&options, &recorder) != RANKSCOPE_OK) {
    fprintf(stderr, "not recording: %s\n", rankscope_last_error());
  }
  const int32_t members[] = {0, 1};
  rankscope_declare_group(recorder, "tp", members, 2);

  RankscopeWhere where = {.struct_size = sizeof where,
                          .phase = RANKSCOPE_PHASE_FORWARD,
                          .step = 0,
                          .microbatch = 0,
                          .site = "layers.0.mlp.fc1"};
  RankscopeScope scope = {
      .struct_size = sizeof scope, .kind = RANKSCOPE_SCOPE_OPERATION, .name = "linear"};
  where.scope = rankscope_begin_scope(recorder, &where, &scope);

  /* This rank holds both tokens of sample 5, and columns 3 to 5 of 6. */
  const float output[2][3] = {{1, 2, 3}, {4, 5, 6}};
  const RankscopeRange tokens = {RANKSCOPE_TOKEN_KEY(0, 5, 0), 2};
  const RankscopeRange columns = {3, 3};
  const RankscopeAxis axes[] = {{sizeof(RankscopeAxis), RANKSCOPE_AXIS_TOKEN, .size = 2,
                                 .stride = 3, .extent = 2, .ranges = &tokens, .range_count = 1},
                                {sizeof(RankscopeAxis), RANKSCOPE_AXIS_COLUMN, .size = 3,
                                 .stride = 1, .extent = 6, .ranges = &columns, .range_count = 1}};
  RankscopeTensor tensor = {.struct_size = sizeof tensor,
                            .name = "output",
                            .data = output,
                            .dtype = RANKSCOPE_DTYPE_F32,
                            .axis_count = 2,
                            .axes = axes};
  rankscope_tensor(recorder, &where, &tensor, NULL);

  rankscope_end(recorder, &where, where.scope, RANKSCOPE_OUTCOME_DONE, NULL);
  return rankscope_close(recorder, 0, 0);
}
