#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "formats/trace/upgrade.h"
#include "formats/trace/writer.h"
#include "tests/support/temp_folder.h"
#include "viewer/export/exports.h"
#include "viewer/import/open.h"
#include "viewer/report/json.h"
#include "viewer/report/text.h"

namespace rankscope::exports {
namespace {

trace::Header header_of_hooks() {
  trace::Header header;
  header.set_world_size(1);
  header.set_host("gpu-17");
  header.set_recorded_by(trace::RECORDED_BY_HOOKS);
  return header;
}

class Bundle : public testing::Test {
 protected:
  imports::OpenTrace bundled(const trace::Header& header, const trace::ScopeBegin& scope = {}) {
    trace::Writer writer(folder_ / "run", header);
    trace::Record record;
    record.set_id(1);
    *record.mutable_scope_begin() = scope;
    record.mutable_scope_begin()->set_kind(trace::SCOPE_KIND_OPERATION);
    writer.add(record);
    record.mutable_scope_end();
    writer.add(record);
    writer.close();
    write_bundle(trace::Reader(folder_ / "run"), folder_ / "run.tar.gz");
    return imports::OpenTrace(folder_ / "run.tar.gz");
  }

  trace::ScopeBegin bundled(const trace::ScopeBegin& scope) {
    trace::ScopeBegin found;
    bundled(header_of_hooks(), scope).reader().read(0, {}, [&](trace::Record& record, uint32_t) {
      if (record.has_scope_begin()) found = record.scope_begin();
    });
    return found;
  }

 private:
  test::TempFolder folder_;
};

TEST_F(Bundle, KeepsOmissionsWithoutHostsAndPathsAndInfoShowsThem) {
  trace::Header header = header_of_hooks();
  trace::Omission& omission = *header.add_omissions();
  omission.set_what("collectives on gpu-17");
  omission.set_why("cannot load /home/me/hooks.py");
  const imports::OpenTrace trace = bundled(header);
  EXPECT_EQ(trace.reader().processes().front().header.recorded_by(), trace::RECORDED_BY_HOOKS);
  const analysis::Summary summary = analysis::summarize(trace.reader());
  EXPECT_EQ(report::Json::parse(report::to_json(summary))["omissions"].dump(),
            R"x([{"what":"collectives on host-0","why":"cannot load (path removed)"}])x");
  EXPECT_THAT(report::to_text(summary, {}), testing::HasSubstr("collectives on host-0 (cannot"));
}

TEST_F(Bundle, InfoHasNoKeyForOmissionsIfThereAreNone) {
  const std::string json =
      report::to_json(analysis::summarize(bundled(header_of_hooks()).reader()));
  EXPECT_FALSE(report::Json::parse(json).contains("omissions"));
}

TEST_F(Bundle, KeepsWhatAnOperationStates) {
  trace::ScopeBegin scope;
  scope.set_operation_class(trace::OPERATION_CLASS_GATE);
  scope.set_inputs_inferred(true);
  scope.set_unrecorded_inputs(2);
  const trace::ScopeBegin kept = bundled(scope);
  EXPECT_EQ(kept.operation_class(), trace::OPERATION_CLASS_GATE);
  EXPECT_TRUE(kept.inputs_inferred());
  EXPECT_EQ(kept.unrecorded_inputs(), 2U);
}

TEST_F(Bundle, KeepsWhatTheFirstFormatSaidInAnAttribute) {
  trace::ScopeBegin scope;
  trace::Attribute& inferred = *scope.add_attributes();
  inferred.set_key(trace::inferred_inputs_key);
  inferred.set_integer(1);
  EXPECT_TRUE(bundled(scope).inputs_inferred());
}

}  // namespace
}  // namespace rankscope::exports
