// The files of a model folder. An input's first letter says which.
#include <functional>
#include <numeric>

#include "formats/checkpoint/folder.h"
#include "formats/checkpoint/weights.h"
#include "tests/fuzz/target.h"
#include "tests/support/files.h"

namespace rankscope::fuzz {
namespace {

namespace fs = std::filesystem;
using namespace checkpoint;

void read_tensors(const fs::path& folder) {
  for (const SafetensorsReader& shard : open_shards(folder)) {
    for (const TensorSpec& tensor : shard.tensors()) {
      std::vector<float> values(
          std::accumulate(tensor.shape.begin(), tensor.shape.end(), size_t{1}, std::multiplies()));
      shard.read(tensor.name, {}, values);
    }
  }
}

void read_config(const fs::path& folder) {
  const ModelConfig config = read_model_config(folder);
  require(std::ssize(rope_inverse_frequencies(config)) == config.head_dim / 2,
          "each pair of channels has an angle");
  to_json(config);
}

// The header's length is put in front, so that mutations may change it.
std::string safetensors(std::string_view header, std::string_view data) {
  return test::bytes_of(uint64_t{header.size()}).append(header).append(data);
}

void read(std::string_view input, const fs::path& folder) {
  if (input.empty()) return;
  Inputs files = split_files(input.substr(1));
  files.resize(3);
  switch (input[0]) {
    case 'c':
      test::write_file(folder / config_file, files[0]);
      return read_config(folder);
    case 't':
      test::write_file(folder / state_file, files[0]);
      read_trainer_state(folder);
      return;
    case 'i':
      test::write_file(folder / "model.safetensors.index.json", files[0]);
      test::write_file(folder / "shard", safetensors(files[1], files[2]));
      break;
    case 'h':
      test::write_file(folder / weights_file, safetensors(files[0], files[1]));
      break;
    default:
      test::write_file(folder / weights_file, input.substr(1));
  }
  read_tensors(folder);
}

Inputs make_seeds(const fs::path& folder) {
  {
    CheckpointWriter saved(folder / "saved");
    SafetensorsWriter weights(saved.staging() / weights_file, {{"a", {2, 1}}, {"b", {2}, "F16"}});
    for (const char* name : {"a", "b"}) weights.append(name, std::array{1.0F, -2.0F});
    weights.finish();
    saved.commit({}, {.step = 3, .seq_length = 8, .global_batch_size = 2, .data_path = "data"});
  }
  return {'s' + test::read_file(folder / "saved" / weights_file),
          't' + test::read_file(folder / "saved" / state_file)};
}

}  // namespace

const Target checkpoint_target{"checkpoint", read, make_seeds};

}  // namespace rankscope::fuzz
