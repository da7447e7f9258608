/* One rank of a two-rank job, written against the header of release 0.1. It calls every function.
 * usage: program FOLDER RANK healthy|scaled|killed|bounded */
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "rankscope.h"

#define SIZED(type, ...) (&(type){.struct_size = sizeof(type), __VA_ARGS__})

static RankscopeRecorder* recorder;
static int rank;
static const char* mode;

static int is_mode(const char* name) { return strcmp(mode, name) == 0; }

static void require(int condition, const char* what) {
  if (condition) return;
  fprintf(stderr, "%s: %s\n", what, rankscope_last_error());
  exit(3);
}

static void open_recorder(const char* folder) {
  require(rankscope_abi_version() >= RANKSCOPE_ABI_VERSION, "version");
  require(
      rankscope_open(SIZED(RankscopeOptions, .directory = folder, .run_id = mode, .rank = rank,
                           .world_size = 2, .level = RANKSCOPE_LEVEL_FULL, .ring_bytes = 64 << 10,
                           .max_bytes = is_mode("bounded") ? 8 << 20 : 0),
                     &recorder) == RANKSCOPE_OK,
      "open");
  const RankscopeAttribute config[] = {
      *SIZED(RankscopeAttribute, .type = RANKSCOPE_VALUE_REAL, .key = "lr", .real = 0.5),
      *SIZED(RankscopeAttribute, .type = RANKSCOPE_VALUE_TEXT, .key = "dtype", .text = "fp32")};
  const int32_t members[] = {0, 1};
  require(rankscope_describe(recorder, RANKSCOPE_SECTION_CONFIG, config, 2) == RANKSCOPE_OK &&
              rankscope_describe(recorder, RANKSCOPE_SECTION_LAYOUT,
                                 SIZED(RankscopeAttribute, .key = "tp", .integer = 2),
                                 1) == RANKSCOPE_OK &&
              rankscope_declare_group(recorder, "tp", members, 2) == RANKSCOPE_OK,
          "describe");
  require(!rankscope_traces_kernels(recorder), "kernels");
}

static const RankscopeRange two_tokens = {RANKSCOPE_TOKEN_KEY(0, 0, 0), 2};

static RankscopeId record_tokens(RankscopeWhere where) {
  const int64_t ids[] = {7, 9 + where.step};
  where.phase = RANKSCOPE_PHASE_DATA;
  where.site = "batch";
  return rankscope_tensor(
      recorder, &where,
      SIZED(RankscopeTensor, .name = "tokens", .data = ids, .dtype = RANKSCOPE_DTYPE_I64,
            .role = RANKSCOPE_ROLE_DATA, .replicated_over = "tp", .axis_count = 1,
            .axes = SIZED(RankscopeAxis, .role = RANKSCOPE_AXIS_TOKEN, .size = 2, .stride = 1,
                          .extent = 2, .ranges = &two_tokens, .range_count = 1)),
      NULL);
}

/* Two tokens by three columns: `factor` times 1 to 6. */
static RankscopeId record_output(const RankscopeWhere* where, int32_t reduction, float factor) {
  float values[6];
  for (int i = 0; i < 6; ++i) values[i] = factor * (float)(i + 1);
  const RankscopeAxis axes[] = {
      *SIZED(RankscopeAxis, .role = RANKSCOPE_AXIS_TOKEN, .size = 2, .stride = 3, .extent = 2,
             .ranges = &two_tokens, .range_count = 1),
      *SIZED(RankscopeAxis, .role = RANKSCOPE_AXIS_COLUMN, .size = 3, .stride = 1)};
  const int before = reduction == RANKSCOPE_REDUCTION_BEFORE;
  uint32_t saw = 0;
  require(rankscope_wants_tensors(recorder, where) == RANKSCOPE_LEVEL_FULL, "level");
  const RankscopeId id = rankscope_tensor(
      recorder, where,
      SIZED(RankscopeTensor, .flags = RANKSCOPE_TENSOR_ROW_PROJECTIONS, .name = "output",
            .data = values, .dtype = RANKSCOPE_DTYPE_F32, .reduction = reduction, .axis_count = 2,
            .axes = axes, .partial_over = before ? "tp" : NULL,
            .replicated_over = before ? NULL : "tp"),
      &saw);
  require((saw == RANKSCOPE_SAW_NON_FINITE) == (isnan(factor) != 0), "saw");
  return id;
}

static void record_kernel(const RankscopeWhere* where) {
  const char* refusals[] = {"needs 16 bits"};
  const RankscopeCandidate candidates[] = {
      *SIZED(RankscopeCandidate, .name = "tensor-cores", .refusals = refusals, .refusal_count = 1),
      *SIZED(RankscopeCandidate, .name = "plain")};
  rankscope_decision(recorder, where,
                     SIZED(RankscopeDecision, .subject = "product", .chosen = "plain",
                           .candidates = candidates, .candidate_count = 2));
  const RankscopeId launch = rankscope_launch(
      recorder, where,
      SIZED(RankscopeLaunch, .kernel = "product", .target = "sm_90",
            .device_kind = RANKSCOPE_DEVICE_CUDA, .grid = {2, 1, 1}, .block = {32, 1, 1}));
  rankscope_complete(
      recorder, where, launch,
      SIZED(RankscopeCompletion, .device_start_ns = 100, .device_end_ns = 300, .registers = 24));
}

/* A tensor on a device, whose fingerprint comes later. */
static void record_late_result(const RankscopeWhere* where) {
  static const double zeros[256];
  const RankscopeId id = rankscope_tensor(
      recorder, where,
      SIZED(RankscopeTensor, .name = "scratch", .data = zeros, .dtype = RANKSCOPE_DTYPE_F32,
            .role = RANKSCOPE_ROLE_LOCAL, .device_kind = RANKSCOPE_DEVICE_CUDA),
      NULL);
  rankscope_tensor_result(
      recorder, where, id,
      SIZED(RankscopeFingerprint, .sketch_version = 1, .count = 1, .zero_count = 1, .hash = 42,
            .sketch = zeros, .sketch_count = 256, .row_profile = zeros, .row_profile_count = 128,
            .column_profile = zeros, .column_profile_count = 64));
}

/* Fills the size limit. Noise that repeats only from chunk to chunk is small once archived. */
static void record_ballast(RankscopeWhere where) {
  static uint8_t noise[12 << 10];
  uint32_t state = 1;
  for (size_t i = 0; i < sizeof noise; ++i) {
    state = state * 1664525 + 1013904223;
    noise[i] = (uint8_t)(state >> 24);
  }
  for (where.call = 0; where.call < 16; ++where.call) {
    rankscope_tensor(
        recorder, &where,
        SIZED(RankscopeTensor, .name = "noise", .data = noise, .dtype = RANKSCOPE_DTYPE_U8,
              .role = RANKSCOPE_ROLE_LOCAL, .axis_count = 1,
              .axes = SIZED(RankscopeAxis, .size = sizeof noise, .stride = 1)),
        NULL);
    rankscope_flush(recorder);
  }
}

/* Rank 1 dies with records still in its ring, and rank 0 gives up waiting for it. */
static void fail(const RankscopeWhere* where, RankscopeId collective) {
  if (rank == 1) {
    rankscope_failed_check(
        recorder, where,
        SIZED(RankscopeFailedCheck, .rule = "finite", .tensor = "output", .message = "not finite",
              .evidence = SIZED(RankscopeAttribute, .key = "count", .integer = 6),
              .evidence_count = 1));
    raise(SIGKILL);
  }
  rankscope_count_lost(recorder, 3);
  require(rankscope_lost_records(recorder) == 3, "lost");
  rankscope_end(recorder, where, collective, RANKSCOPE_OUTCOME_TIMED_OUT, "no answer");
  rankscope_death(
      recorder, where,
      SIZED(RankscopeDeath, .kind = RANKSCOPE_DEATH_PEER_FAILURE, .message = "gave up",
            .frames = SIZED(RankscopeFrame, .function = "main", .file = "program.c", .line = 1),
            .frame_count = 1));
  rankscope_close(recorder, 1, 0);
  exit(1);
}

static void run_step(int64_t step) {
  RankscopeWhere where = *SIZED(RankscopeWhere, .step = step, .microbatch = -1);
  const RankscopeId whole = rankscope_begin_scope(
      recorder, &where, SIZED(RankscopeScope, .kind = RANKSCOPE_SCOPE_STEP, .name = "step"));
  where.scope = whole;
  where.microbatch = 0;
  const RankscopeId tokens = record_tokens(where);

  where.phase = RANKSCOPE_PHASE_FORWARD;
  where.site = "layers.0.mlp.fc2";
  where.scope = rankscope_begin_scope(recorder, &where,
                                      SIZED(RankscopeScope, .kind = RANKSCOPE_SCOPE_OPERATION,
                                            .name = "linear", .inputs = &tokens, .input_count = 1));
  RankscopeWhere place = {.struct_size = sizeof place};
  require(rankscope_current_place(recorder, &place) && strcmp(place.site, where.site) == 0,
          "place");
  record_kernel(&where);
  const int failing = step == 1 && is_mode("killed");
  float terms[] = {1, step == 1 && is_mode("scaled") ? 3 : 2};
  if (failing) terms[1] = NAN;
  if (failing) record_late_result(&where);
  const RankscopeId term = record_output(&where, RANKSCOPE_REDUCTION_BEFORE, terms[rank]);
  rankscope_end(recorder, &where, where.scope, RANKSCOPE_OUTCOME_DONE, NULL);

  where.scope = whole;
  where.scope = rankscope_begin_collective(
      recorder, &where,
      SIZED(RankscopeCollective, .kind = RANKSCOPE_COLLECTIVE_ALL_REDUCE, .group = "tp",
            .sequence = (uint64_t)step, .peer = -1, .dtype = RANKSCOPE_DTYPE_F32,
            .reduce_op = RANKSCOPE_REDUCE_SUM, .send_count = 6, .receive_count = 6, .inputs = &term,
            .input_count = 1));
  if (failing) fail(&where, where.scope);
  record_output(&where, RANKSCOPE_REDUCTION_AFTER, terms[0] + terms[1]);
  rankscope_end(recorder, &where, where.scope, RANKSCOPE_OUTCOME_DONE, NULL);

  where.scope = whole;
  if (is_mode("bounded")) record_ballast(where);
  rankscope_metric(recorder, &where, "loss", 4.0 / (double)(step + 1));
  rankscope_end(recorder, &where, whole, RANKSCOPE_OUTCOME_DONE, NULL);
}

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  rank = argv[2][0] - '0';
  mode = argv[3];
  open_recorder(argv[1]);
  run_step(0);
  require(rankscope_flush(recorder) == RANKSCOPE_OK, "flush");
  for (int step = 1; step < (is_mode("bounded") ? 24 : 2); ++step) run_step(step);
  return rankscope_close(recorder, 0, 0);
}
