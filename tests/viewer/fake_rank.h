// Records one rank of a made-up job through the C ABI, as a program other than our trainer would.
#pragma once

#include <filesystem>
#include <numeric>
#include <string>
#include <vector>

#include "rankscope/rankscope.hpp"

namespace rankscope::test {

// A batch-first [samples, positions, columns] piece of a tensor of 4 positions a sample.
struct Piece {
  std::vector<float> values;
  int64_t first_sample = 0;
  int64_t columns = 16;
  uint32_t flags = 0;
  int32_t role = RANKSCOPE_ROLE_ACTIVATION;
  int32_t reduction = RANKSCOPE_REDUCTION_NONE;
  int32_t device = RANKSCOPE_DEVICE_CPU;
  const char* replicated_over = nullptr;
  const char* partial_over = nullptr;
  double scale = 0;
};

struct OperationNames {
  const char* name = "module";
  int32_t operation_class = RANKSCOPE_CLASS_UNSTATED;
  const char* output = "output";
};

class FakeRank {
 public:
  static constexpr int64_t positions = 4;

  FakeRank(const std::filesystem::path& folder, int32_t rank, int32_t world, int32_t attempt = 0,
           int32_t recorded_by = RANKSCOPE_RECORDED_BY_UNSTATED) {
    auto options = sized<RankscopeOptions>();
    options.directory = folder.c_str();
    options.run_id = "run";
    options.rank = rank;
    options.world_size = world;
    options.attempt = attempt;
    options.recorded_by = recorded_by;
    options.ring_bytes = 1 << 20;
    recorder_ = Recorder(options);
    std::vector<int32_t> everyone(world);
    std::iota(everyone.begin(), everyone.end(), 0);
    recorder_.declare_group("world", everyone);
    where_.step = 0;
    where_.microbatch = 0;
    where_.phase = RANKSCOPE_PHASE_FORWARD;
  }

  [[nodiscard]] Recorder& recorder() { return recorder_; }
  [[nodiscard]] RankscopeWhere& where() { return where_; }

  RankscopeId tensor(const char* site, const char* name, const Piece& piece,
                     RankscopeId scope = 0) {
    const int64_t samples = std::ssize(piece.values) / (positions * piece.columns);
    const RankscopeRange range{piece.first_sample, samples};
    RankscopeAxis axes[] = {
        {sizeof(RankscopeAxis), RANKSCOPE_AXIS_SAMPLE, samples, positions * piece.columns, 0,
         &range, 1},
        {sizeof(RankscopeAxis), RANKSCOPE_AXIS_POSITION, positions, piece.columns},
        {sizeof(RankscopeAxis), RANKSCOPE_AXIS_COLUMN, piece.columns, 1}};
    auto tensor = sized<RankscopeTensor>();
    tensor.flags = piece.flags;
    tensor.name = name;
    tensor.data = piece.values.data();
    tensor.dtype = RANKSCOPE_DTYPE_F32;
    tensor.role = piece.role;
    tensor.reduction = piece.reduction;
    tensor.device_kind = piece.device;
    tensor.axes = axes;
    tensor.axis_count = 3;
    tensor.replicated_over = piece.replicated_over;
    tensor.partial_over = piece.partial_over;
    tensor.scale = piece.scale;
    RankscopeWhere where = at(site);
    where.scope = scope;
    return rankscope_tensor(recorder_.get(), &where, &tensor, nullptr);
  }

  RankscopeId operation(const char* site, const std::vector<RankscopeId>& inputs,
                        const Piece& output, const OperationNames& names = {}) {
    auto operation = sized<RankscopeScope>();
    operation.kind = RANKSCOPE_SCOPE_OPERATION;
    operation.name = names.name;
    operation.operation_class = names.operation_class;
    operation.inputs = inputs.data();
    operation.input_count = inputs.size();
    const Scope scope(recorder_, at(site), operation);
    return tensor(site, names.output, output, scope.inside().scope);
  }

  Scope all_reduce(const char* site, RankscopeId input, uint64_t count) {
    auto call = sized<RankscopeCollective>();
    call.kind = RANKSCOPE_COLLECTIVE_ALL_REDUCE;
    call.reduce_op = RANKSCOPE_REDUCE_SUM;
    call.group = "world";
    call.sequence = sequence_++;
    call.peer = -1;
    call.dtype = RANKSCOPE_DTYPE_F32;
    call.send_count = call.receive_count = count;
    call.inputs = &input;
    call.input_count = 1;
    return {recorder_, at(site), call};
  }

  [[nodiscard]] RankscopeWhere at(const char* site) const {
    RankscopeWhere where = where_;
    where.site = site;
    return where;
  }

 private:
  Recorder recorder_;
  RankscopeWhere where_ = nowhere();
  uint64_t sequence_ = 0;
};

}  // namespace rankscope::test
