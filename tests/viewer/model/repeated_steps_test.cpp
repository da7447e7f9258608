// A step that repeats the one before is only partly decoded and examined. Nothing may hide there.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <set>

#include "formats/trace/record_shape.h"
#include "formats/trace/writer.h"
#include "tests/support/temp_folder.h"
#include "viewer/diff/diff.h"
#include "viewer/explain/explain.h"
#include "viewer/model/step_view.h"

namespace rankscope::analysis {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using testing::ElementsAre;

// ---- Every field of the schema is a number, a detail or structure ----

using Path = std::vector<const FieldDescriptor*>;

void list_fields(const google::protobuf::Descriptor& type, Path path, std::vector<Path>& paths) {
  path.push_back(nullptr);
  for (int i = 0; i < type.field_count(); ++i) {
    path.back() = type.field(i);
    if (path.back()->message_type() != nullptr) {
      list_fields(*path.back()->message_type(), path, paths);
    } else {
      paths.push_back(path);
    }
  }
}

Record with_field(const Path& path, int value) {
  Record record;
  Message* message = &record;
  for (const FieldDescriptor* field : path) {
    const auto* access = message->GetReflection();
    const bool many = field->is_repeated();
#define SET(KIND, Name, VALUE)                                                                  \
  case FieldDescriptor::CPPTYPE_##KIND:                                                         \
    many ? access->Add##Name(message, field, VALUE) : access->Set##Name(message, field, VALUE); \
    break
    switch (field->cpp_type()) {
      SET(INT32, Int32, value);
      SET(INT64, Int64, value);
      SET(UINT32, UInt32, value);
      SET(UINT64, UInt64, value);
      SET(FLOAT, Float, static_cast<float>(value));
      SET(DOUBLE, Double, value);
      SET(BOOL, Bool, value != 0);
      SET(ENUM, EnumValue, value);
      SET(STRING, String, std::string(value, 'x'));
      case FieldDescriptor::CPPTYPE_MESSAGE:
        message =
            many ? access->AddMessage(message, field) : access->MutableMessage(message, field);
    }
#undef SET
  }
  return record;
}

trace::RecordHead head_of(const std::string& bytes) {
  return trace::RecordHead({reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()});
}

TEST(RecordShapes, AFieldThatLeavesTheShapeAloneIsCopied) {
  std::vector<Path> paths;
  list_fields(*Record::descriptor(), {}, paths);
  // Ids within the step are part of the shape, and those from before it are not.
  for (const uint64_t first_id : {0, 100}) {
    const trace::StepIds ids{first_id, [](uint64_t) { return 0; }};
    std::set<std::string> numbers;
    std::set<std::string> details;
    for (const Path& path : paths) {
      for (const auto& [before, after] : {std::pair(0, 1), {1, 0}}) {
        Record record = with_field(path, before);
        const std::string old_bytes = record.SerializeAsString();
        const std::string bytes = with_field(path, after).SerializeAsString();
        const trace::RecordShape old_shape = shape_of(head_of(old_bytes), ids);
        const trace::RecordShape shape = shape_of(head_of(bytes), ids);
        if (shape.structure != old_shape.structure) continue;
        if (shape != old_shape) {
          details.emplace(path[0]->name() == "launch" ? "launch" : path[1]->name());
          continue;
        }
        numbers.emplace(path.back()->name());
        ASSERT_NE(copy_numbers(head_of(bytes), record, true), record.has_tensor_result());
        if (record.has_tensor_result()) continue;
        EXPECT_EQ(record.SerializeAsString(), bytes) << path.back()->full_name();
      }
    }
    std::set<std::string> expected = {
        "time_ns",  "step",   "sequence",    "value",          "device_start_ns", "device_end_ns",
        "min",      "max",    "sum",         "sum_of_squares", "zero_count",      "hash",
        "exponent", "sketch", "row_profile", "column_profile", "row_projections"};
    if (first_id > 0) expected.insert({"id", "scope", "inputs"});
    EXPECT_EQ(numbers, expected);
    EXPECT_THAT(details, ElementsAre("attributes", "launch", "reduction_length"));
  }
}

// ---- Jobs ----

constexpr int ranks = 3;
constexpr int steps = 6;
constexpr int late_step = 4;
constexpr int odd_rank = 1;

// The records of one rank in one step.
enum Part { operation, launch, term, end, call, sum, call_end, loss, parts };
using Edit = std::function<void(std::vector<Record>&)>;

trace::Tensor tensor_of(float value, trace::Reduction reduction) {
  trace::Tensor tensor;
  tensor.set_name("output");
  tensor.set_dtype(trace::DTYPE_F32);
  tensor.set_reduction(reduction);
  trace::Placement& placement = *tensor.mutable_placement();
  placement.add_axes()->set_size(4);
  reduction == trace::REDUCTION_BEFORE ? placement.add_partial_over("world")
                                       : placement.add_replicated_over("world");
  trace::Fingerprint& print = *tensor.mutable_fingerprint();
  print.set_count(4);
  print.set_max(value);
  print.set_sum_of_squares(value * value);
  print.set_hash(std::lround(value));
  print.add_sketch(value);
  print.add_row_profile(value);
  return tensor;
}

// Each step reads the sum of the step before, makes a term, and adds the ranks' terms.
std::vector<Record> step_of(int rank, int step) {
  const auto id = [&](int part) { return 1 + step * parts + part; };
  std::vector<Record> records(parts);
  for (int part = 0; part < parts; ++part) {
    records[part].set_id(id(part));
    records[part].set_time_ns(id(part));
    records[part].set_step(step);
    records[part].set_microbatch(-1);
    records[part].set_phase(trace::PHASE_FORWARD);
    records[part].set_site("proj");
  }
  records[operation].mutable_scope_begin()->set_kind(trace::SCOPE_KIND_OPERATION);
  records[operation].mutable_scope_begin()->set_reduction_length(100 + step);
  records[launch].mutable_launch()->add_grid(1 + step);
  if (step > 0) records[operation].mutable_scope_begin()->add_inputs(id(sum) - parts);
  records[launch].mutable_launch()->set_kernel("gemm");
  *records[term].mutable_tensor() =
      tensor_of(static_cast<float>(10 + step + rank), trace::REDUCTION_BEFORE);
  records[term].set_scope(id(operation));
  records[end].mutable_scope_end();
  records[end].set_id(id(operation));
  trace::Collective& reduce = *records[call].mutable_collective();
  reduce.set_kind(trace::COLLECTIVE_KIND_ALL_REDUCE);
  reduce.set_reduce_op(trace::REDUCE_OP_SUM);
  reduce.set_group("world");
  reduce.set_sequence(step);
  reduce.set_send_count(4);
  reduce.add_inputs(id(term));
  *records[sum].mutable_tensor() =
      tensor_of(static_cast<float>(ranks * (11 + step)), trace::REDUCTION_AFTER);
  records[sum].set_scope(id(call));
  records[call_end].mutable_scope_end();
  records[call_end].set_id(id(call));
  records[loss].mutable_metric()->set_name("loss");
  records[loss].mutable_metric()->set_value(9 - step);
  return records;
}

class RepeatedSteps : public testing::Test {
 protected:
  // `late` changes one step of one rank, and `always` every step of every rank.
  trace::Reader write(const char* name, const Edit& late = {}, const Edit& always = {}) const {
    for (int rank = 0; rank < ranks; ++rank) {
      trace::Header header;
      header.set_rank(rank);
      header.set_world_size(ranks);
      header.set_run_id(name);
      header.add_layout()->set_key("deterministic");
      header.mutable_layout(0)->set_integer(1);
      trace::Group& group = *header.add_groups();
      group.set_name("world");
      for (int member = 0; member < ranks; ++member) group.add_ranks(member);
      trace::Writer writer(folder / name, header);
      for (int step = 0; step < steps; ++step) {
        std::vector<Record> records = step_of(rank, step);
        if (always) always(records);
        if (late && rank == odd_rank && step == late_step) late(records);
        for (const Record& record : records) writer.add(record);
      }
      writer.close();
    }
    return trace::Reader(folder / name);
  }

  // The steps that begin a pattern. Also checks that each reads as it does when loaded by itself.
  static std::vector<int64_t> patterns_of(const trace::Reader& reader) {
    const analysis::Run run(reader, 0);
    StepView view(run);
    std::vector<int64_t> patterns;
    for (const int64_t step : run.steps()) {
      const uint64_t before = view.pattern();
      view.move_to(step);
      if (view.pattern() != before) patterns.push_back(step);
      const Step alone = load_step(run, step);
      for (int rank = 0; rank < ranks; ++rank) {
        EXPECT_TRUE(std::ranges::equal(view.step.rank_steps[rank].records(),
                                       alone.rank_steps[rank].records(), {},
                                       &Record::SerializeAsString, &Record::SerializeAsString))
            << "step " << step << ", rank " << rank;
      }
    }
    return patterns;
  }

  Finding cause_of(const Edit& late, const Edit& always = {}) {
    const trace::Reader reader = write(("run" + std::to_string(++runs_)).c_str(), late, always);
    patterns_of(reader);
    const Report report = explain(reader);
    EXPECT_NE(report.verdict, Verdict::ok);
    return report.findings.empty() ? Finding() : report.findings.front();
  }

  void expect_error(Kind kind, const Edit& late) {
    const Finding cause = cause_of(late);
    EXPECT_EQ(cause.kind, kind) << cause.message;
    EXPECT_EQ(cause.severity, Severity::error);
    EXPECT_EQ(cause.place.step, late_step);
  }

  test::TempFolder folder;

 private:
  int runs_ = 0;
};

TEST_F(RepeatedSteps, HealthyStepsShareAPatternAndKeepTheirEarlierInputs) {
  const trace::Reader reader = write("run");
  EXPECT_THAT(patterns_of(reader), ElementsAre(0, 1));
  EXPECT_EQ(explain(reader).verdict, Verdict::ok);
  const analysis::Run run(reader, 0);
  StepView view(run);
  for (const int64_t step : run.steps()) view.move_to(step);
  const RankStep& rank_step = view.step.rank_steps[0];
  const TensorKey* input = rank_step.find_earlier(inputs_of(rank_step.records()[operation])[0]);
  ASSERT_NE(input, nullptr);
  EXPECT_EQ(input->reduction, trace::REDUCTION_AFTER);
}

TEST_F(RepeatedSteps, WrongNumbersShowInAStepOfTheSameShape) {
  const auto print = [](Record& record) { return record.mutable_tensor()->mutable_fingerprint(); };
  expect_error(Kind::collective_mismatch, [&](auto& step) { print(step[term])->set_sketch(0, 1); });
  expect_error(Kind::replica_mismatch, [&](auto& step) { print(step[sum])->set_hash(1); });
  expect_error(Kind::non_finite, [](auto& step) { step[loss].mutable_metric()->set_value(NAN); });
  expect_error(Kind::collective_mismatch,
               [](auto& step) { step[call].mutable_collective()->set_sequence(99); });
}

TEST_F(RepeatedSteps, AnotherShapeIsExaminedInFull) {
  expect_error(Kind::non_finite, [](auto& step) {
    step[term].mutable_tensor()->mutable_fingerprint()->set_nan_count(1);
  });
  expect_error(Kind::collective_mismatch,
               [](auto& step) { step[call].mutable_collective()->set_send_count(8); });
  expect_error(Kind::launch_config,
               [](auto& step) { step[launch].mutable_launch()->set_error("no such grid"); });
  expect_error(Kind::collective_mismatch,
               [](auto& step) { step.erase(step.begin() + call, step.begin() + loss); });
}

TEST_F(RepeatedSteps, AFingerprintThatNeverArrivesIsNotTakenFromTheStepBefore) {
  const Edit deliver_late = [](std::vector<Record>& step) {
    Record result = step[loss];
    result.set_id(step[sum].id());
    result.mutable_tensor_result()->set_allocated_fingerprint(
        step[sum].mutable_tensor()->release_fingerprint());
    step[sum].mutable_tensor()->set_pending(true);
    step.push_back(result);
  };
  EXPECT_THAT(patterns_of(write("whole", {}, deliver_late)), ElementsAre(0, 1));
  EXPECT_THAT(cause_of([](auto& step) { step.pop_back(); }, deliver_late).message,
              testing::HasSubstr("never arrived"));
}

TEST_F(RepeatedSteps, DiffSeesAnotherKernelInOneLateStep) {
  const Report report =
      diff(write("a"),
           write("b", [](auto& step) { step[launch].mutable_launch()->set_kernel("slow"); }), {});
  ASSERT_EQ(report.verdict, Verdict::diverged);
  EXPECT_EQ(report.findings[0].place.step, late_step);
  EXPECT_THAT(report.findings[0].ranks, ElementsAre(odd_rank));
}

}  // namespace
}  // namespace rankscope::analysis
