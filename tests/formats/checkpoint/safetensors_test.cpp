#include <bit>
#include <cmath>
#include <numeric>

#include "formats/checkpoint/safetensors.h"
#include "formats/checkpoint/weights.h"
#include "tests/formats/base/file_helpers.h"
#include "tests/support/temp_folder.h"

namespace rankscope::checkpoint {
namespace {

namespace fs = std::filesystem;
using test::bytes_of;
using test::write_file;
using testing::HasSubstr;
using Floats = std::vector<float>;
using Specs = std::vector<TensorSpec>;

template <typename Source>
Floats read(const Source& source, std::string_view name, const Slice& slice, size_t count) {
  Floats values(count);
  source.read(name, slice, values);
  return values;
}

// Every tensor counts up from `first`.
void write_counting(const fs::path& path, const Specs& specs, float first = 0) {
  SafetensorsWriter writer(path, specs);
  for (const TensorSpec& spec : specs) {
    Floats values(std::reduce(spec.shape.begin(), spec.shape.end(), 1L, std::multiplies()));
    std::iota(values.begin(), values.end(), first);
    writer.append(spec.name, values);
  }
  writer.finish();
}

TEST(StoredDtype, SixteenBitValuesRoundTripAndTiesGoToEven) {
  for (const auto& [name, infinity] : {std::pair{"F16", 0x7c00}, {"BF16", 0x7f80}}) {
    const StoredDtype& dtype = *find_stored_dtype(name);
    const auto widen = [&](int bits) {
      float value = 0;
      dtype.widen(bytes_of(static_cast<uint16_t>(bits)).data(), {&value, 1});
      return value;
    };
    const auto narrow = [&](float value) {
      uint16_t bits = 0;
      dtype.narrow({&value, 1}, reinterpret_cast<char*>(&bits));
      return int{bits};
    };
    for (int bits = 0; bits + 1 < infinity; ++bits) {
      ASSERT_EQ(narrow(widen(bits)), bits);
      ASSERT_EQ(narrow(-widen(bits)), bits | 0x8000);
      ASSERT_EQ(widen(bits | 0x8000), -widen(bits));
      const float tie = widen(bits) + (widen(bits + 1) - widen(bits)) / 2;
      ASSERT_EQ(narrow(tie), bits + bits % 2);
      ASSERT_EQ(narrow(std::nextafter(tie, 0.0F)), bits);
      ASSERT_EQ(narrow(std::nextafter(tie, INFINITY)), bits + 1);
    }
    EXPECT_EQ(widen(infinity), INFINITY);
    EXPECT_EQ(narrow(3.4e38F), infinity);
    EXPECT_TRUE(std::isnan(widen(narrow(std::bit_cast<float>(0x7f800001)))));
  }
}

class SafetensorsTest : public testing::Test {
 protected:
  static std::string encode(const std::string& header, const std::string& data) {
    return bytes_of(uint64_t{header.size()}) + header + data;
  }
  std::string problem(const std::string& bytes) {
    return test::refusal([&] { return SafetensorsReader(write_file(path, bytes)); });
  }
  test::TempFolder folder;
  const fs::path path = folder / "model.safetensors";
};

TEST_F(SafetensorsTest, ReadsUnalignedValuesOfEveryFloatType) {
  const std::string header = R"({"__metadata__":{"k":"v"},
      "i":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},
      "h":{"dtype":"F16","shape":[2],"data_offsets":[1,5]},
      "b":{"dtype":"BF16","shape":[],"data_offsets":[5,7]},
      "none":{"dtype":"F32","shape":[0,3],"data_offsets":[7,7]},
      "d":{"dtype":"F64","shape":[1,1],"data_offsets":[7,15]}})";
  const std::string data = "x" + bytes_of(0x0001c100) + "\xc0\x3f" + bytes_of(0.25);
  const SafetensorsReader reader(write_file(path, encode(header, data)));
  EXPECT_EQ(read(reader, "h", {}, 2), (Floats{-2.5F, 0x1p-24F}));
  EXPECT_EQ(read(reader, "b", {}, 1), Floats{1.5F});
  EXPECT_EQ(read(reader, "d", {}, 1), Floats{0.25F});
  EXPECT_EQ(read(reader, "none", {}, 0), Floats{});
  EXPECT_EQ(reader.metadata().at("k"), "v");
  EXPECT_THAT(test::refusal([&] { read(reader, "i", {}, 1); }), HasSubstr("tensor i is U8"));
  EXPECT_THAT(test::refusal([&] { read(reader, "z", {}, 1); }), HasSubstr("no tensor z"));
}

TEST_F(SafetensorsTest, ReadsSlicesOfWhatItWrote) {
  const Specs specs = {{"a \"\\\n", {3}, "F16"}, {"b", {2, 2, 4}, "BF16"}, {"c", {600, 500}}};
  write_counting(path, specs);
  const SafetensorsReader reader(path);
  EXPECT_EQ(reader.tensors(), specs);
  EXPECT_EQ(read(reader, specs[0].name, {.first_column = 1}, 2), (Floats{1, 2}));
  EXPECT_EQ(read(reader, "b", {1, 2, 2, 2}, 4), (Floats{6, 7, 10, 11}));
  EXPECT_EQ(read(reader, "c", {598, -1, 499}, 2), (Floats{299499, 299999}));
  EXPECT_THROW(read(reader, "b", {3, 2}, 8), std::out_of_range);
  EXPECT_THROW(read(reader, "b", {}, 15), std::invalid_argument);
}

TEST_F(SafetensorsTest, WritesInPiecesAndLeavesNoIncompleteFile) {
  {
    SafetensorsWriter writer(path, {{"a", {2}}});
    writer.append("a", Floats{1});
    EXPECT_THROW(writer.append("a", Floats{2, 3}), std::invalid_argument);
    EXPECT_THROW(writer.finish(), std::logic_error);
  }
  EXPECT_FALSE(fs::exists(path));
  SafetensorsWriter writer(path, {{"a", {2}}, {"b", {1}}});
  writer.append("a", Floats{1});
  writer.append("b", Floats{3});
  writer.append("a", Floats{2});
  writer.finish();
  EXPECT_EQ(read(SafetensorsReader(path), "a", {}, 2), (Floats{1, 2}));
}

TEST_F(SafetensorsTest, RefusesAFileCutAtAnyByte) {
  write_counting(path, {{"a", {3}}, {"b", {2, 2}}});
  const std::string whole = test::read_file(path);
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THAT(problem(whole.substr(0, size)), HasSubstr("model.safetensors: truncated")) << size;
  }
  EXPECT_THAT(problem(whole + "x"), HasSubstr("take 28 bytes, but 29 follow"));
}

TEST_F(SafetensorsTest, NamesEachKindOfDamage) {
  const auto with = [&](const std::string& second) {
    return problem(encode(R"({"a":{"dtype":"U8","shape":[4],"data_offsets":[0,4]},)" + second + "}",
                          "12345678"));
  };
  EXPECT_EQ(with(R"("b":{"dtype":"F32","shape":[1],"data_offsets":[4,8]})"), "accepted");
  EXPECT_THAT(with(R"("a":{"dtype":"F32","shape":[1],"data_offsets":[4,8]})"), HasSubstr("twice"));
  EXPECT_THAT(with(R"("b":{"dtype":"F32","shape":[1],"data_offsets":[3,7]})"),
              HasSubstr("b starts at byte 3"));
  EXPECT_THAT(with(R"("b":{"dtype":"F32","shape":[2],"data_offsets":[4,8]})"),
              HasSubstr("b is F32 [2], which does not fit"));
  // Four times this size overflows to 4.
  EXPECT_THAT(with(R"("b":{"dtype":"F32","shape":[4611686018427387905],"data_offsets":[4,8]})"),
              HasSubstr("does not fit"));
  EXPECT_THAT(with(R"("b":{"dtype":"F32","shape":[-1,-1],"data_offsets":[4,8]})"),
              HasSubstr("b needs a dtype"));
  EXPECT_THAT(with(R"("b":{"dtype":"F4","shape":[8],"data_offsets":[4,8]})"), HasSubstr("F4"));
  EXPECT_THAT(with(R"("b":7)"), HasSubstr("but has 7"));
  EXPECT_THAT(with(R"("__metadata__":{"k":1})"), HasSubstr("metadata k"));
  EXPECT_THAT(with("oops"), HasSubstr("invalid JSON"));
  EXPECT_THAT(problem(bytes_of(uint64_t{100} << 30) + "{}"), HasSubstr("107374182400 bytes"));
  EXPECT_THAT(problem("PK\x03\x04........"), HasSubstr("zip archive"));
  EXPECT_THAT(problem("<!DOCTYPE html>"), HasSubstr("starts with `<!DOCTYPE"));
  EXPECT_THAT(problem(std::string(test::lfs_pointer)), HasSubstr("Git LFS pointer"));
}

class WeightsTest : public SafetensorsTest {
 protected:
  [[nodiscard]] Specs without(std::string_view part) const {
    Specs specs = list_parameters(config);
    std::erase_if(specs,
                  [&](const auto& spec) { return spec.name.find(part) != std::string::npos; });
    return specs;
  }
  std::string load_problem() {
    return test::refusal([&] { return ModelWeights(folder.path(), config); });
  }
  std::string problem_with(Specs specs, const TensorSpec& more) {
    specs.push_back(more);
    write_counting(path, specs);
    return load_problem();
  }
  void write_index(const std::string& entries) {
    write_file(folder / "model.safetensors.index.json", R"({"weight_map": {)" + entries + "}}");
  }

  ModelConfig config = parse_model_config(R"({"model_type": "qwen3_moe", "vocab_size": 5,
      "hidden_size": 4, "intermediate_size": 6, "num_hidden_layers": 2, "num_attention_heads": 2,
      "num_key_value_heads": 1, "num_experts": 2, "num_experts_per_tok": 1,
      "moe_intermediate_size": 3, "mlp_only_layers": [1]})",
                                          "test");
};

TEST_F(WeightsTest, ReadsFusedExpertsUnderTheirOwnNames) {
  const std::string experts = "model.layers.0.mlp.experts.";
  Specs specs = without("experts");
  specs.push_back({experts + "gate_up_proj", {2, 6, 4}});
  specs.push_back({experts + "down_proj", {2, 4, 3}});
  write_counting(path, specs);
  const ModelWeights weights(folder.path(), config);
  EXPECT_EQ(read(weights, experts + "0.up_proj.weight", {0, -1, 0, 1}, 3), (Floats{12, 16, 20}));
  EXPECT_EQ(read(weights, experts + "1.gate_proj.weight", {2}, 4), (Floats{32, 33, 34, 35}));
  EXPECT_EQ(read(weights, experts + "1.down_proj.weight", {1, 1}, 3), (Floats{15, 16, 17}));
  EXPECT_THROW(read(weights, experts + "0.gate_proj.weight", {3, 1}, 4), std::out_of_range);
}

TEST_F(WeightsTest, ReadsShardsAndChecksTheirIndex) {
  EXPECT_THAT(load_problem(), HasSubstr("neither model.safetensors nor"));
  write_counting(folder / "1.safetensors", without("lm_head"));
  const std::string first = R"("model.norm.weight": "1.safetensors", )";
  write_index(first + R"("lm_head.weight": "2.safetensors")");
  EXPECT_THAT(load_problem(), HasSubstr("2.safetensors: No such file"));
  write_counting(folder / "2.safetensors", {{"lm_head.weight", {5, 4}}}, 100);
  EXPECT_EQ(read(ModelWeights(folder.path(), config), "lm_head.weight", {4, 1, 3}, 1), Floats{119});

  write_counting(folder / "2.safetensors",
                 {{"lm_head.weight", {5, 4}}, {"model.norm.weight", {4}}});
  EXPECT_THAT(load_problem(), HasSubstr("model.norm.weight is also in 1.safetensors"));
  write_index(first + R"("lm_head.weight": "1.safetensors")");
  EXPECT_THAT(load_problem(), HasSubstr("which has no such tensor"));
  write_index(first + R"("lm_head.weight": "../2.safetensors")");
  EXPECT_THAT(load_problem(), HasSubstr("no file of this folder"));
  write_index(first);
  EXPECT_THAT(load_problem(), HasSubstr("cannot read its weight_map"));
}

TEST_F(WeightsTest, RefusesWeightsThatDoNotFitTheConfiguration) {
  const Specs all = list_parameters(config);
  EXPECT_THAT(problem_with(without("lm_head"), {"x", {1}}), HasSubstr("lack lm_head.weight"));
  EXPECT_THAT(problem_with(without("lm_head"), {"lm_head.weight", {4, 5}}),
              HasSubstr("shape [4, 5], but the model's configuration needs [5, 4]"));
  EXPECT_THAT(problem_with(all, {"lm_head.bias", {5}}),
              HasSubstr("no use for tensor lm_head.bias"));
  EXPECT_EQ(problem_with(all, {"model.layers.0.self_attn.rotary_emb.inv_freq", {1}}), "accepted");
}

TEST_F(WeightsTest, LeavesLayersOutOnlyWhenAskedTo) {
  write_counting(path, list_parameters(config));
  write_file(folder / "config.json", to_json(config));
  config.num_layers = 1;
  EXPECT_EQ(load_problem(), "accepted");
  write_file(folder / "config.json", to_json(config));
  EXPECT_THAT(load_problem(), HasSubstr("no use for tensor model.layers.1."));
}

TEST_F(WeightsTest, TakesTiedEmbeddingsFromEitherEndButNotFromTwoThatDiffer) {
  config.tied_embeddings = true;
  const TensorSpec head = {"lm_head.weight", {5, 4}};
  EXPECT_EQ(problem_with(list_parameters(config), head), "accepted");
  EXPECT_EQ(problem_with(without("embed_tokens"), head), "accepted");
  fs::remove(path);
  write_counting(folder / "1", list_parameters(config));
  write_counting(folder / "2", {head}, 1);
  write_index(R"("model.norm.weight": "1", "lm_head.weight": "2")");
  EXPECT_THAT(load_problem(), HasSubstr("lm_head.weight differs"));
}

}  // namespace
}  // namespace rankscope::checkpoint
