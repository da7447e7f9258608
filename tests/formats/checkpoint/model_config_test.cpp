#include "formats/checkpoint/model_config.h"

#include "tests/formats/base/file_helpers.h"
#include "tests/support/temp_folder.h"

namespace rankscope::checkpoint {
namespace {

using testing::AllOf;
using testing::HasSubstr;

constexpr const char* experts =
    R"("num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8)";
constexpr const char* llama3 = R"("rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1,
    "high_freq_factor": 4, "original_max_position_embeddings": 64)";

std::string text_of(const std::string& type, const std::string& more = "") {
  return R"({"model_type": ")" + type + R"(", "vocab_size": 100, "hidden_size": 512,
      "intermediate_size": 48, "num_hidden_layers": 4, "num_attention_heads": 64)" +
         (more.empty() ? "" : ", " + more) + "}";
}
ModelConfig parse(const std::string& type, const std::string& more = "") {
  return parse_model_config(text_of(type, more), "config.json");
}
std::string problem(const std::string& type, const std::string& more = "") {
  return test::refusal([&] { parse(type, more); });
}
std::string problem_in(const std::string& text) {
  return test::refusal([&] { parse_model_config(text, "config.json"); });
}

TEST(ModelConfig, TakesEachFamilysDefaults) {
  const ModelConfig llama = parse("llama");
  EXPECT_EQ(llama, (ModelConfig{Family::llama, 100, 512, 48, 4, 64, 64, 8}));
  const ModelConfig qwen2 = parse("qwen2");
  EXPECT_TRUE(qwen2.qkv_bias && !qwen2.proj_bias && !qwen2.has_qk_norm());
  EXPECT_EQ(qwen2.num_query_groups, 32);
  EXPECT_EQ(parse("qwen2", R"("num_key_value_heads": null)").num_query_groups, 64);
  EXPECT_EQ(parse("qwen3").head_dim, 128);
  const ModelConfig moe = parse("qwen3_moe", experts);
  EXPECT_TRUE(moe.has_qk_norm() && !moe.norm_topk_prob && !moe.add_aux_loss);
  EXPECT_EQ(moe.head_dim, 8);
  EXPECT_EQ(moe.aux_loss_coefficient, 0.001);
}

TEST(ModelConfig, ReadsOldAndNewSpellingsAlike) {
  const std::string scaling = llama3;
  const ModelConfig old =
      parse("llama",
            R"("torch_dtype": "bfloat16", "rope_theta": 5e5, "rope_scaling": {)" + scaling + "}");
  EXPECT_EQ(old.rope_theta, 500000);
  EXPECT_EQ(old.rope_scaling, (RopeScaling{RopeScaling::Kind::llama3, 8, 1, 4, 64}));
  EXPECT_EQ(old.dtype, "bfloat16");
  EXPECT_EQ(old, parse("llama", R"("dtype": "bfloat16", "rope_scaling": null,
                                   "rope_parameters": {"rope_theta": 500000, )" +
                                    scaling + "}"));
  EXPECT_EQ(parse("llama", R"("rope_scaling": {"type": "linear", "factor": 2})").rope_scaling,
            (RopeScaling{RopeScaling::Kind::linear, 2}));
  EXPECT_EQ(parse("qwen3_moe", experts), parse("qwen3_moe", R"("num_local_experts": 4,
      "num_experts_per_tok": 2, "moe_intermediate_size": 8)"));
  EXPECT_EQ(parse("llama", R"("pad_token_id": -1)").pad_token_id, 99);
}

TEST(ModelConfig, KnowsWhichLayersHaveExperts) {
  const ModelConfig config = parse(
      "qwen3_moe", experts + std::string(R"(, "decoder_sparse_step": 2, "mlp_only_layers": [1])"));
  for (int layer = 0; layer < 4; ++layer) EXPECT_EQ(config.is_moe_layer(layer), layer == 3);
}

TEST(ModelConfig, SurvivesBeingWritten) {
  const std::string common = R"("eos_token_id": [2, 3], "pad_token_id": 0, "head_dim": 16,
      "rms_norm_eps": 1e-5, "tie_word_embeddings": true, "num_key_value_heads": 2, )";
  for (const ModelConfig& config : {
           parse("llama", common + R"("attention_bias": true, "mlp_bias": true,
                                      "rope_scaling": {)" +
                              llama3 + "}"),
           parse("qwen2", common + R"("rope_scaling": {"type": "linear", "factor": 2.5})"),
           parse("qwen3", common + R"("initializer_range": 0.1, "rope_theta": 1e6)"),
           parse("qwen3_moe", common + experts + R"(, "norm_topk_prob": true,
                 "output_router_logits": true, "mlp_only_layers": [0], "decoder_sparse_step": 2)"),
       }) {
    EXPECT_EQ(parse_model_config(to_json(config), "saved"), config) << to_json(config);
    EXPECT_EQ(config.other_keys, R"({"eos_token_id":[2,3]})");
  }
  ModelConfig impossible = parse("llama");
  impossible.num_experts = 4;
  EXPECT_THAT(test::refusal([&] { to_json(impossible); }), HasSubstr("cannot describe experts"));
}

TEST(ModelConfig, RefusesEachMissingFeatureByName) {
  const std::pair<const char*, const char*> cases[] = {
      {R"("hidden_act": "gelu")", R"(hidden_act is "gelu")"},
      {R"("rope_scaling": {"type": "yarn", "factor": 4})", R"(rope_type is "yarn")"},
      {R"("rope_parameters": {"rope_type": "dynamic"})", "dynamic"},
      {R"("rope_parameters": {"mrope_section": [1, 2]})", "mrope_section"},
      {R"("rope_parameters": {"factor": 4})", "factor is 4"},
      {R"("rope_parameters": {"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
      {R"("partial_rotary_factor": 0.5)", "partial RoPE"},
      {R"("attention_dropout": 0.1)", "dropout (attention_dropout is 0.1)"},
      {R"("quantization_config": {"bits": 4})", "quantisation"},
      {R"("auto_map": {"AutoModel": "x.Y"})", "custom model code"},
      {R"("architectures": ["Qwen3ForSequenceClassification"])", "SequenceClassification"},
      {R"("use_sliding_window": true, "max_window_layers": 3)", "sliding_window is 4096"},
      {R"("layer_types": ["full_attention", "sliding_attention"])", "sliding_attention"},
      {R"("mlp_bias": true)", "mlp_bias"},
      {R"("num_experts": 8)", "experts in a dense"},
      {R"("is_causal": false)", "bidirectional"},
  };
  for (const auto& [more, expected] : cases) {
    EXPECT_THAT(problem("qwen3", more),
                AllOf(HasSubstr("config.json: not implemented"), HasSubstr(expected)));
  }
  EXPECT_THAT(problem("gemma2"), HasSubstr(R"(model_type is "gemma2")"));
  EXPECT_THAT(problem("llama", R"("sliding_window": 8, "hidden_act": "relu", "resid_pdrop": 0.5)"),
              AllOf(HasSubstr("sliding"), HasSubstr("relu"), HasSubstr("resid_pdrop")));
}

TEST(ModelConfig, AcceptsFeaturesThatAreSwitchedOff) {
  for (const char* more : {R"("sliding_window": 32768, "use_sliding_window": false)",
                           R"("use_sliding_window": true, "max_window_layers": 4)",
                           R"("use_sliding_window": true, "sliding_window": null)",
                           R"("attention_dropout": 0.0, "rope_interleaved": false)",
                           R"("pruned_heads": {}, "partial_rotary_factor": 1.0)"}) {
    EXPECT_EQ(problem("qwen2", more), "accepted");
  }
}

TEST(ModelConfig, NamesABadKeyAndItsValue) {
  EXPECT_THAT(problem_in(R"({"model_type": "llama"})"), HasSubstr("vocab_size is missing"));
  EXPECT_THAT(problem("llama", R"("head_dim": "8")"), HasSubstr(R"(head_dim is "8")"));
  EXPECT_THAT(problem("llama", R"("head_dim": 7)"), HasSubstr("even"));
  EXPECT_THAT(problem("llama", R"("head_dim": 1e30)"), HasSubstr("from 1 to"));
  EXPECT_THAT(problem("llama", R"("num_key_value_heads": 5)"), HasSubstr("a divisor"));
  EXPECT_THAT(problem("llama", R"("mlp_bias": "no")"), HasSubstr("true or false"));
  EXPECT_THAT(problem("llama", R"("ropeTheta": 5)"), HasSubstr(R"(spelt "rope_theta")"));
  EXPECT_THAT(problem("llama", R"("vocab_size": 5)"), HasSubstr("appears twice"));
  EXPECT_THAT(problem("llama", R"("rope_scaling": {"type": "linear"})"),
              HasSubstr("rope_scaling.factor is missing"));
  EXPECT_THAT(problem("llama", R"("rope_theta": 5, "rope_parameters": {"rope_theta": 6})"),
              HasSubstr("rope_theta is 5, but 6"));
  EXPECT_THAT(problem("qwen3_moe", R"("num_experts": 2, "num_experts_per_tok": 3)"),
              HasSubstr("num_experts_per_tok is 3"));
  EXPECT_THAT(problem_in("{\n\"a\": 1,\n}"), HasSubstr("line 3"));
  EXPECT_THAT(problem_in("[]"), HasSubstr("expected a JSON object"));
  EXPECT_THAT(problem_in(std::string(100000, '[')), HasSubstr("nested"));
  EXPECT_THAT(problem_in(" \n"), HasSubstr("empty"));
}

TEST(ModelConfig, KeepsPythonsNonFiniteNumbersInKeysThatItDoesNotUse) {
  const ModelConfig config =
      parse("llama", R"("limits": [-Infinity, Infinity,NaN], "note": "a \" NaN")");
  const std::string saved = to_json(config);
  EXPECT_THAT(saved, HasSubstr("[\n    -Infinity,\n    Infinity,\n    NaN\n  ]"));
  EXPECT_THAT(saved, HasSubstr(R"("a \" NaN")"));
  EXPECT_EQ(parse_model_config(saved, "config.json"), config);
  EXPECT_THAT(problem("llama", R"("rope_theta": Infinity)"), HasSubstr("rope_theta is Infinity,"));
}

TEST(ModelConfig, ReadsAFolderOrAFileSavedOnWindows) {
  const test::TempFolder folder;
  EXPECT_THAT(test::refusal([&] { read_model_config(folder.path()); }),
              HasSubstr("config.json: No such file"));
  const std::string text = text_of("llama") + "\r\n";
  test::write_file(folder / "config.json",
                   test::utf16(u"\ufeff" + std::u16string(text.begin(), text.end())));
  EXPECT_EQ(read_model_config(folder.path()), parse("llama"));
  EXPECT_EQ(read_model_config(folder / "config.json"), parse("llama"));
}

TEST(ModelConfig, ScalesRopeFrequencies) {
  const auto frequencies = [](const std::string& rope) {
    return rope_inverse_frequencies(parse("llama", R"("rope_scaling": {)" + rope + "}"));
  };
  const auto near = [](const std::vector<float>& expected) {
    return testing::Pointwise(testing::FloatEq(), expected);
  };
  EXPECT_THAT(frequencies(""), near({1, 0.1F, 0.01F, 0.001F}));
  EXPECT_THAT(frequencies(R"("type": "linear", "factor": 4)"),
              near({0.25F, 0.025F, 0.0025F, 0.00025F}));
  // From transformers. The second wave turns 1.02 times in 64 positions, so it is blended.
  EXPECT_THAT(frequencies(llama3), near({1, 0.0130422562F, 0.00125F, 0.000125F}));
}

}  // namespace
}  // namespace rankscope::checkpoint
