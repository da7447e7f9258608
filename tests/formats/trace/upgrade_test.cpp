#include "formats/trace/upgrade.h"

#include <gtest/gtest.h>

#include "formats/trace/origin.h"

namespace rankscope::trace {
namespace {

Record operation(const char* site, const char* name) {
  Record record;
  record.set_site(site);
  record.mutable_scope_begin()->set_kind(SCOPE_KIND_OPERATION);
  record.mutable_scope_begin()->set_name(name);
  return record;
}

OperationClass upgraded_class(Record record) {
  upgrade(record);
  return record.scope_begin().operation_class();
}

TEST(Upgrade, AnUnstatedClassIsGuessedFromTheNames) {
  EXPECT_EQ(upgraded_class(operation("h.0.attn", "GPT2Attention")), OPERATION_CLASS_ATTENTION);
  EXPECT_EQ(upgraded_class(operation("h.0.post_attention_norm", "RMSNorm")), OPERATION_CLASS_OTHER);
  EXPECT_EQ(upgraded_class(operation("h.0.attn.c_attn", "Conv1D")), OPERATION_CLASS_KEY_PROJECTION);
  EXPECT_EQ(upgraded_class(operation("loss", "cross_entropy")), OPERATION_CLASS_SOFTMAX);
}

TEST(Upgrade, AStatedClassHoldsWhateverTheNames) {
  Record record = operation("router.loss", "attention");
  record.mutable_scope_begin()->set_operation_class(OPERATION_CLASS_OTHER);
  EXPECT_EQ(upgraded_class(record), OPERATION_CLASS_OTHER);
}

TEST(Upgrade, OldAttributesBecomeFields) {
  Record record = operation("norm", "LayerNorm");
  for (const auto& [key, value] : {std::pair{"inferred_inputs", 1}, {"unrecorded_inputs", 2}}) {
    Attribute& attribute = *record.mutable_scope_begin()->add_attributes();
    attribute.set_key(key);
    attribute.set_integer(value);
  }
  upgrade(record);
  EXPECT_TRUE(record.scope_begin().inputs_inferred());
  EXPECT_EQ(record.scope_begin().unrecorded_inputs(), 2);
}

TEST(Upgrade, AHeaderIsUpgradedOnce) {
  Header header;
  add_text(*header.mutable_layout(), "sample_order", "local");
  add_text(*header.mutable_hardware(), "left_out.0", "sparse tensors");
  upgrade(header);
  upgrade(header);
  EXPECT_EQ(header.recorded_by(), RECORDED_BY_HOOKS);
  ASSERT_EQ(header.omissions_size(), 1);
  EXPECT_EQ(header.omissions(0).what(), "sparse tensors");
}

}  // namespace
}  // namespace rankscope::trace
